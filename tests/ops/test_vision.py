import pytest
import torch

from tests.support import DYNAMIC, EXACT, check, op_types

ops = pytest.importorskip("torchvision.ops")

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
FEATURES_AND_REGIONS = [dict.fromkeys((0, 2, 3), DYNAMIC), {0: DYNAMIC}]


def boxes(count, dtype):
    """On a coarse lattice, for ties. Some are empty or inverted, and some leave the image."""
    corner = torch.randint(-4, 16, (count, 2))
    return torch.cat([corner, corner + torch.randint(-2, 14, (count, 2))], 1).to(dtype)


def regions(batch, height, width, count, dtype):
    rois = torch.cat([torch.randint(batch, (count, 1)), boxes(count, dtype)], 1)
    return torch.randn(batch, 3, height, width, dtype=dtype).round(decimals=1), rois


@FLOATS
@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.5, 1 / 3])
def test_nms(dtype, threshold):
    def feed(count):
        return boxes(count, dtype), torch.randint(-9, 9, (count,)).to(dtype)

    program = check(
        lambda boxes, scores: ops.nms(boxes, scores, threshold),
        *feed(20),
        replay=[feed(count) for count in (0, 1, 300)],
        dynamic=[{0: DYNAMIC}] * 2,
    )
    assert ("NonMaxSuppression" in op_types(program)) == (dtype == torch.float32)


@FLOATS
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("opset", [14, 20, 22])
def test_roi_align(dtype, aligned, opset):
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    check(
        lambda x, rois: [ops.roi_align(x, rois, (2, 3), 0.7, n, aligned) for n in (-1, 2)],
        *regions(2, 9, 8, 40, dtype),
        replay=[regions(1, 1, 5, 1, dtype), regions(1, 4, 4, 0, dtype)],
        dynamic=FEATURES_AND_REGIONS,
        opset_version=opset,
        rtol=tolerance,
        atol=tolerance,
    )


@FLOATS
def test_roi_pool_and_its_indices(dtype):
    check(
        lambda x, rois: torch.ops.torchvision.roi_pool(x, rois, 0.5, 2, 3),
        *regions(2, 9, 8, 40, dtype),
        replay=[regions(1, 1, 5, 1, dtype), regions(1, 4, 4, 0, dtype)],
        dynamic=FEATURES_AND_REGIONS,
        **EXACT,
    )


def test_roi_pool_alone_is_one_node():
    program = check(lambda x, rois: ops.roi_pool(x, rois, 2), *regions(2, 9, 8, 5, torch.float32))
    assert op_types(program) == {"MaxRoiPool": 1}


@FLOATS
@pytest.mark.parametrize("opset", [18, 20])
def test_deform_conv2d(dtype, opset):
    def feed(batch):
        sizes = [(batch, 6, 5, 6), (batch, 36, 3, 4), (batch, 18, 3, 4), (4, 3, 3, 2), (4,)]
        return [2 * torch.randn(size, dtype=dtype) for size in sizes]

    def model(x, offset, mask, weight, bias):
        settings = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return (
            ops.deform_conv2d(x, offset, weight, bias, mask=mask, **settings),
            ops.deform_conv2d(x, offset, weight, **settings),
        )

    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    check(
        model,
        *feed(2),
        replay=[feed(1)],
        dynamic=[{0: DYNAMIC}] * 3 + [None] * 2,
        opset_version=opset,
        rtol=tolerance,
        atol=tolerance,
    )
