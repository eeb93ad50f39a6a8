"""Bessel functions of order 0 and 1, and Airy's function.

Near the origin each is a polynomial, plus a logarithmic term if it is singular there. Far from it
each is a wave or an exponential, times an amplitude that is a polynomial in 1 / x.
"""

from __future__ import annotations

import itertools
import math

import torch

from onnxscript_ops.graph import Complex, Tensor, isinf, op, where
from onnxscript_ops.numerics.elementary import polynomial
from onnxscript_ops.numerics.special.fits import fitted


def _wave(p: Tensor, q: Tensor, phase: Tensor) -> Complex:
    return Complex(p, q) * Complex(op.Cos(phase), op.Sin(phase))


def _hankel(order: int, x: Tensor) -> Complex:
    """J + i Y beyond 5. As in PyTorch, the phase has the absolute error of x's last place."""
    u = op.Reciprocal(x * x)
    phase = x - (2 * order + 1) * math.pi / 4
    return _wave(fitted(f"p{order}", u), fitted(f"q{order}", u) / x, phase) / op.Sqrt(x)


def _j_near(order: int, x: Tensor) -> Tensor:
    return x * fitted("j1", x * x) if order else 1 + x * x * fitted("j0", x * x)


def j(order: int, x: Tensor) -> Tensor:
    far = _hankel(order, abs(x)).real
    return where(abs(x) > 5, far * op.Sign(x) if order else far, _j_near(order, x))


def y(order: int, x: Tensor) -> Tensor:
    regular, singular = fitted(f"y{order}", x * x), op.Log(x) * _j_near(order, x)
    if order:
        regular, singular = regular * x, singular - op.Reciprocal(x)
    near = where(x == 0, -math.inf, regular + singular * (2 / math.pi))
    return where(x > 5, _hankel(order, x).imag, near)


def _i_near(order: int, x: Tensor, reach: float) -> Tensor:
    """The Taylor series (DLMF 10.25.2), with as many terms as count up to `reach`."""
    coefficients = []
    for k in itertools.count():
        coefficients.append(1 / (math.factorial(k) * math.factorial(k + order) * 2**order))
        if coefficients[-1] * (reach / 2) ** (2 * k) < torch.finfo(x.dtype).eps:
            break
    series = polynomial(x * x * 0.25, coefficients)
    return series * x if order else series


def i(order: int, x: Tensor, *, scaled: bool) -> Tensor:
    """The modified Bessel function I.

    With `scaled`, times exp(-|x|). Otherwise it is NaN at infinity, as in PyTorch.
    """
    size = abs(x)
    near, far = _i_near(order, x, 8), fitted(f"i{order}_far", op.Reciprocal(size)) / op.Sqrt(size)
    near, far = (near * op.Exp(-size), far) if scaled else (near, far * op.Exp(size))
    return where(size > 8, far * op.Sign(x) if order else far, near)


def k(order: int, x: Tensor, *, scaled: bool) -> Tensor:
    """The modified Bessel function K. With `scaled`, times exp(x)."""
    regular, singular = fitted(f"k{order}", x * x), (op.Log(x) - math.log(2)) * _i_near(order, x, 2)
    near = where(x == 0, math.inf, regular / x + singular if order else regular - singular)
    far = fitted(f"k{order}_far", op.Reciprocal(x)) / op.Sqrt(x)
    near, far = (near * op.Exp(x), far) if scaled else (near, far * op.Exp(-x))
    return where(x > 2, far, near)


def airy_ai(x: Tensor) -> Tensor:
    """Airy's function, which is NaN at both infinities, as in PyTorch."""
    size = abs(x)
    zeta, quartic_root = 2 * size * op.Sqrt(size) / 3, op.Sqrt(op.Sqrt(size))
    inverse = op.Reciprocal(zeta)
    p, q = fitted("airy_p", inverse * inverse), fitted("airy_q", inverse * inverse) * inverse
    waving = _wave(p, q, zeta + math.pi / 4).imag
    far = where(x < 0, waving, fitted("airy_decaying", inverse) * op.Exp(-zeta)) / quartic_root
    near = where(x < -1, fitted("airy_left", x), fitted("airy_right", x))
    return where(isinf(x), math.nan, where((x < -4) | (x > 2), far, near))
