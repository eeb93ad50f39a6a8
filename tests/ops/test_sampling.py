import pytest
import torch
import torch.nn.functional as F

from tests.support import DYNAMIC, check, export, run

CLOSE = {"rtol": 3e-5, "atol": 3e-5}


def every_way(modes, paddings=("zeros", "border", "reflection")):
    return lambda x, grid: [
        F.grid_sample(x, grid, mode, padding, align_corners)
        for mode in modes
        for padding in paddings
        for align_corners in ((False, True) if padding == "reflection" else [padding == "zeros"])
    ]


def eighths(*size):
    """Coordinates inside and outside, many of them halfway between two pixels."""
    return torch.randint(-24, 24, size) / 8


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.slow
def test_images_of_any_size(opset):
    check(
        every_way(["bilinear", "nearest", "bicubic"]),
        *(torch.randn(2, 3, 4, 8), eighths(2, 6, 5, 2)),
        replay=[(torch.randn(1, 3, 1, 2), eighths(1, 1, 9, 2))],
        dynamic=[dict.fromkeys((0, 2, 3), DYNAMIC), dict.fromkeys((0, 1, 2), DYNAMIC)],
        opset_version=opset,
        **CLOSE,
    )


def test_volumes_before_the_opset_that_samples_them():
    x, grid = torch.randn(2, 2, 3, 4, 5), eighths(2, 2, 3, 4, 3)
    check(every_way(["bilinear"]), x, grid, opset_version=18, **CLOSE)


def test_huge_coordinates_lie_outside():
    x, grid = 1 + torch.rand(1, 1, 3, 3), torch.tensor([[[[1e20, 0], [0, -1e20], [3e9, 3e9]]]])
    model = every_way(["bilinear", "nearest"], ["zeros", "border"])
    check(model, x, grid)
    unguarded = run(export(model, x, grid, target="onnx"), x, grid)
    assert not all(map(torch.allclose, unguarded, model(x, grid))), "the workaround can go"


@pytest.mark.parametrize("align_corners", [False, True])
def test_an_affine_grid_for_any_batch(align_corners):
    def model(flat, solid):
        return (
            F.affine_grid(flat, [flat.shape[0], 3, 4, 5], align_corners),
            F.affine_grid(solid, [solid.shape[0], 3, 2, 1, 6], align_corners),
        )

    check(
        model,
        *(torch.randn(2, 2, 3), torch.randn(2, 3, 4)),
        replay=[(torch.randn(1, 2, 3), torch.randn(5, 3, 4))],
        dynamic=[{0: DYNAMIC}] * 2,
    )
