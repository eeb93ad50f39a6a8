import torch

from tests.consistency.known import aten, xfail

ROWS = [
    xfail(
        aten.special_bessel_j0.default,
        aten.special_bessel_j1.default,
        aten.special_bessel_y0.default,
        aten.special_bessel_y1.default,
        dtypes=[torch.float64],
        when=lambda call: bool((call["self"].abs() > 5).any()),
        failure="wrong",
        pytorch="<2.16",
        reason="Beyond 5, PyTorch's float64 result is off by up to 1e-6; ours agrees with SciPy",
    ),
    xfail(
        aten.special_airy_ai.default,
        dtypes=[torch.float64],
        when=lambda call: bool(((call["x"] > -3.2) & (call["x"] < -2.09)).any()),
        failure="wrong",
        pytorch="<2.16",
        reason="From -3.2 to -2.09, PyTorch's result is off by up to 3e-6; ours agrees with SciPy",
    ),
]
