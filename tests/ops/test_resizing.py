import pytest
import torch
import torch.nn.functional as F

from tests.support import DYNAMIC, EXACT, check, op_types

IMAGE = [{0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC}]
SIZES = [(2, 3, 13, 11), (1, 3, 2, 4), (1, 3, 26, 10), (1, 3, 70, 45)]
CLOSE = {"rtol": 5e-5, "atol": 5e-5}


def check_sizes(model, dtype=torch.float32, **options):
    scale = 255 if dtype == torch.uint8 else 1
    first, *others = ((scale * torch.rand(size, dtype=torch.float64)).to(dtype) for size in SIZES)
    return check(model, first, replay=[(x,) for x in others], dynamic=IMAGE, **options)


def several_ways(**options):
    targets = [{"size": (22, 7)}, {"scale_factor": (0.6, 2.05)}, {"scale_factor": (1.1, 0.5)}]
    return lambda x: [F.interpolate(x, **target, **options) for target in targets]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_picks_the_same_pixels(mode, dtype):
    check_sizes(several_ways(mode=mode), dtype, **EXACT)


def test_nearest_with_channels_last():
    x = torch.randn(1, 4, 120, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.interpolate(x, scale_factor=1.1), x, **EXACT)


def test_a_whole_factor_that_float32_does_not_repeat():
    check(lambda x: F.interpolate(x, scale_factor=41.0), torch.randn(1, 1, 5), **EXACT)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(
    ("mode", "dtype", "tolerance"),
    [
        ("bilinear", torch.float32, CLOSE),
        ("bicubic", torch.float64, {"rtol": 1e-12, "atol": 1e-12}),
        ("bicubic", torch.uint8, EXACT),
    ],
)
def test_sizes_and_factors_at_any_size(mode, antialias, dtype, tolerance):
    model = several_ways(mode=mode, antialias=antialias, align_corners=dtype == torch.float64)
    check_sizes(model, dtype, **tolerance)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_whole_factor_is_one_node(mode):
    program = check_sizes(lambda x: F.interpolate(x, scale_factor=3, mode=mode), **CLOSE)
    assert op_types(program) == {"Resize": 1}


def test_a_table_is_resized_to_the_size_of_another_input():
    def model(table, x):
        return F.interpolate(table, (x.shape[0] // 2, x.shape[1] // 2), mode="bicubic")

    table = torch.randn(1, 3, 5, 5)
    replay = [(table, torch.empty(size)) for size in [(2, 3), (10, 10), (10, 31)]]
    dynamic = [None, {0: DYNAMIC, 1: DYNAMIC}]
    program = check(model, table, torch.empty(8, 14), replay=replay, dynamic=dynamic, **CLOSE)
    assert "Resize" not in op_types(program)  # ONNX Runtime's cubic kernel is slow
    options = {"replay": replay, "dynamic": dynamic, "target": "onnx"}
    assert op_types(check(model, table, torch.empty(8, 14), **options, **CLOSE))["Resize"] == 1


@pytest.mark.parametrize("options", [{"mode": "bicubic"}, {"mode": "bilinear", "antialias": True}])
def test_nan_stays_local(options):
    x = torch.randn(1, 2, 20, 20)
    x[0, 0, 7, 9] = torch.nan
    check(lambda x: F.interpolate(x, scale_factor=0.63, **options), x, **CLOSE)


def test_nan_stays_in_its_channel_of_a_sequence():
    x = torch.randn(2, 3, 5)
    x[1, 1] = torch.nan
    check(lambda x: F.interpolate(x, 9, mode="linear"), x)
