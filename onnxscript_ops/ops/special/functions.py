"""Error, gamma and Bessel functions, and the logarithms of information theory."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, constant, isinf, isnan, op, reduce_sum, unsqueeze, where
from onnxscript_ops.numerics.elementary import log1p
from onnxscript_ops.numerics.special import bessel, error_functions, gamma, incomplete_gamma
from onnxscript_ops.registry import WIDE, aten, implements


def _unary(function: Callable[[Tensor], Tensor], *packets: Any) -> None:
    @implements(*(packet.default for packet in packets), compute=WIDE)
    def translation(x: Tensor) -> Tensor:
        return function(x)


_unary(error_functions.erfc, aten.erfc, aten.special_erfc)
_unary(error_functions.erfcx, aten.special_erfcx)
_unary(error_functions.erfinv, aten.erfinv, aten.special_erfinv)
_unary(error_functions.log_ndtr, aten.special_log_ndtr)
_unary(error_functions.ndtri, aten.special_ndtri)
_unary(gamma.lgamma, aten.lgamma, aten.special_gammaln)
_unary(gamma.digamma, aten.digamma, aten.special_digamma, aten.special_psi)
_unary(bessel.airy_ai, aten.special_airy_ai)
_unary(partial(bessel.j, 0), aten.special_bessel_j0)
_unary(partial(bessel.j, 1), aten.special_bessel_j1)
_unary(partial(bessel.y, 0), aten.special_bessel_y0)
_unary(partial(bessel.y, 1), aten.special_bessel_y1)
_unary(
    partial(bessel.i, 0, scaled=False), aten.i0, aten.special_i0, aten.special_modified_bessel_i0
)
_unary(partial(bessel.i, 1, scaled=False), aten.special_i1, aten.special_modified_bessel_i1)
_unary(partial(bessel.i, 0, scaled=True), aten.special_i0e)
_unary(partial(bessel.i, 1, scaled=True), aten.special_i1e)
_unary(partial(bessel.k, 0, scaled=False), aten.special_modified_bessel_k0)
_unary(partial(bessel.k, 1, scaled=False), aten.special_modified_bessel_k1)
_unary(partial(bessel.k, 0, scaled=True), aten.special_scaled_modified_bessel_k0)
_unary(partial(bessel.k, 1, scaled=True), aten.special_scaled_modified_bessel_k1)


@implements(aten.special_ndtr.default, compute=WIDE)
def ndtr(x: Tensor) -> Tensor:
    return (1 + op.Erf(x * math.sqrt(0.5))) * 0.5


@implements(aten.sinc.default, aten.special_sinc.default, compute=WIDE)
def sinc(x: Tensor) -> Tensor:
    return where(x == 0, 1.0, op.Sin(x * math.pi) / (x * math.pi))


@implements(aten.special_spherical_bessel_j0.default, compute=WIDE)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return where(isinf(x), 0.0, where(x == 0, 1.0, op.Sin(x) / x))


@implements(aten.logit.default, aten.special_logit.default, compute=WIDE)
def logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is not None and eps >= 0:
        low = constant(eps, x.dtype)
        x = where(x < low, low, op.Min(x, 1 - low))  # not Clip: the bounds may cross
    return op.Log(x / (1 - x))


@implements(aten.special_entr.default, compute=WIDE)
def entr(x: Tensor) -> Tensor:
    return where(x < 0, -math.inf, where(x == 0, 0.0, -x * op.Log(x)))


@implements(
    aten.xlogy.Tensor,
    aten.xlogy.Scalar_Self,
    aten.xlogy.Scalar_Other,
    aten.special_xlogy.default,
    aten.special_xlogy.self_scalar,
    aten.special_xlogy.other_scalar,
    compute=WIDE,
)
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return where((x == 0) & ~isnan(y), 0.0, x * op.Log(y))


@implements(
    aten.special_xlog1py.default,
    aten.special_xlog1py.self_scalar,
    aten.special_xlog1py.other_scalar,
    compute=WIDE,
)
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return where((x == 0) & ~isnan(y), 0.0, x * log1p(y))


@implements(aten.mvlgamma.default, aten.special_multigammaln.default, compute=WIDE)
def mvlgamma(x: Tensor, p: int) -> Tensor:
    shifted = unsqueeze(x, -1) - constant([k / 2 for k in range(p)], x.dtype)
    return reduce_sum(gamma.lgamma(shifted), -1) + p * (p - 1) / 4 * math.log(math.pi)


@implements(aten.polygamma.default, aten.special_polygamma.default, compute=WIDE)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 2:
        return gamma.trigamma(x) if n else gamma.digamma(x)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return zeta(constant(n + 1.0), x.to(torch.float64)) * (factorial if n % 2 else -factorial)


@implements(
    aten.special_zeta.default,
    aten.special_zeta.self_scalar,
    aten.special_zeta.other_scalar,
    compute=WIDE,
)
def zeta(s: Tensor, q: Tensor) -> Tensor:
    complex_valued = (q < 0) & ~gamma.is_pole(q) & (s != op.Floor(s))
    # Here the sum is 0, but PyTorch's series meets 0 * inf.
    lost = (q == math.inf) | ((s > 2.5e13) & (q > 1))
    total = where((s < 1) | complex_valued | lost, math.nan, gamma.zeta(s, q))
    return where(s == 1, math.inf, total)


@implements(aten.igamma.default, aten.special_gammainc.default, compute=WIDE)
def igamma(a: Tensor, x: Tensor) -> Tensor:
    return incomplete_gamma.regularized(a.to(torch.float64), x.to(torch.float64), upper=False)


@implements(aten.igammac.default, aten.special_gammaincc.default, compute=WIDE)
def igammac(a: Tensor, x: Tensor) -> Tensor:
    return incomplete_gamma.regularized(a.to(torch.float64), x.to(torch.float64), upper=True)
