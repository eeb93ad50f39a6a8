import pytest
import torch

from tests.support import DYNAMIC, check, op_types

fft = torch.fft
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-10}


def transforms(x, dim):
    spectrum = fft.rfft(x, dim=dim, norm="ortho")
    z = torch.complex(x, x.flip(dim))
    return (
        spectrum,
        fft.irfft(spectrum, x.shape[dim], dim, norm="ortho"),
        fft.fft(z, dim=dim, norm="ortho"),
        fft.ifft(z, dim=dim, norm="ortho"),
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("shape", "dim", "kernels"),
    [((2, 512), 1, 0), ((1000, 3), 0, 0), ((2, 1024, 2), 1, 0), ((10007,), 0, 4), ((1042,), 0, 4)],
)
def test_long_static_lengths(shape, dim, kernels, dtype):
    x, tolerance = torch.randn(shape, dtype=dtype), TOLERANCE[dtype]
    program = check(lambda x: transforms(x, dim), x, rtol=tolerance, atol=tolerance, threads=4)
    assert op_types(program)["DFT"] == kernels


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("opset", [14, 17, 20])
def test_dynamic_lengths(opset, dtype):
    sizes = [(1, 1), (3, 2), (2, 7), (1, 1000)]
    check(
        lambda x: (*transforms(x, 1), fft.fftshift(x), fft.ifftshift(x), fft.fft(x, 5)),
        torch.randn(2, 6, dtype=dtype),
        replay=[(torch.randn(size, dtype=dtype),) for size in sizes],
        dynamic=[{0: DYNAMIC, 1: DYNAMIC}],
        opset_version=opset,
        rtol=10 * TOLERANCE[dtype],
        atol=10 * TOLERANCE[dtype],
    )


def test_real_bins_have_an_exact_phase():
    check(lambda x: fft.rfft(x)[:, ::4].angle(), torch.randn(20, 8), rtol=1e-6, atol=0.0)
