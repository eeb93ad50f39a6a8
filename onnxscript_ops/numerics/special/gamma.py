"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import torch

from onnxscript_ops.graph import Tensor, cond, constant, op, reduce_any, where
from onnxscript_ops.numerics.elementary import is_odd, minus_one_if
from onnxscript_ops.numerics.integers import repeated_product
from onnxscript_ops.numerics.special.fits import fitted

STIRLING_FROM = 12.0
_DIRECT_TERMS, _CORRECTIONS = 10, 12


def is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == op.Floor(x))


def stirling_remainder(x: Tensor) -> Tensor:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2π) / 2, from STIRLING_FROM on."""
    inverse = op.Reciprocal(x)
    return fitted("stirling", inverse * inverse) * inverse


def lgamma_of_successor(x: Tensor) -> Tensor:
    """lgamma(1 + x) for x from 0 to 11. Its zeros are factored out, so it is precise near them."""
    return x * (x - 1) * fitted("lgamma", op.Log(1 + x))


def lgamma_of_positive(x: Tensor) -> Tensor:
    small = lgamma_of_successor(x - (x >= 1).to(x.dtype)) - op.Min(op.Log(x), 0.0)
    large = (x - 0.5) * (op.Log(x) - 1) + (stirling_remainder(x) + (math.log(2 * math.pi) - 1) / 2)
    return where(x < STIRLING_FROM, small, large)


def _angle_past_integer(x: Tensor) -> Tensor:
    """π x less its multiples of π, which are taken off exactly."""
    return (x - op.Round(x)) * math.pi


def lgamma(x: Tensor) -> Tensor:
    size, direct = abs(x), lgamma_of_positive(abs(x))
    reflected = -op.Log(abs(op.Sin(_angle_past_integer(x))) / math.pi) - op.Log(size) - direct
    return where(is_pole(x), math.inf, where(x < 0, reflected, direct))


def digamma(x: Tensor) -> Tensor:
    y = where(x < 0, 1 - x, x)
    inverse = op.Reciprocal(y + 3)  # three steps of ψ(y) = ψ(y + 1) - 1 / y
    steps = op.Reciprocal(y + 2) + op.Reciprocal(y + 1) + op.Reciprocal(y)
    direct = op.Log(y + 3) + inverse * fitted("digamma", inverse) - steps
    angle = _angle_past_integer(x)
    reflected = where(angle == 0, math.nan, direct - math.pi * op.Cos(angle) / op.Sin(angle))
    return where(x < 0, reflected, direct)


@functools.cache
def _bernoulli_over_factorial(n: int) -> Fraction:
    earlier = (_bernoulli_over_factorial(k) / math.factorial(n + 1 - k) for k in range(n))
    return -sum(earlier, Fraction(0)) if n else Fraction(1)


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """Zeta for q > 0: the first terms, and Euler and Maclaurin's formula (DLMF 25.11.43)."""

    def term(x: Tensor) -> Tensor:
        if s.literal in range(2, 17):
            return repeated_product(op.Reciprocal(x), int(s.literal))
        return x**-s

    w = q + _DIRECT_TERMS
    inverse_square = op.Reciprocal(w * w)
    series = constant(1.0)
    for k in range(2 * _CORRECTIONS - 2, 0, -2):
        ratio = float(_bernoulli_over_factorial(k + 2) / _bernoulli_over_factorial(k))
        series = 1 + (s + (k - 1)) * (s + k) * ratio * inverse_square * series
    leading = w ** (1 - s)
    total = leading * (1 / (s - 1) + 0.5 / w + s / 12 * inverse_square * series)
    total = where(leading == 0, 0.0, total)  # the series may have overflowed
    for k in reversed(range(_DIRECT_TERMS)):
        total = total + term(q + k)
    return total


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s over k ≥ 0, for s > 1 and, if q < 0, whole. Computed in float64."""
    dtype, s, q = q.dtype, s.to(torch.float64), q.to(torch.float64)
    right = _zeta_of_positive(s, where(q < 0, q - op.Floor(q), q))

    def with_terms_left_of_zero() -> Tensor:
        left = _zeta_of_positive(s, op.Ceil(q) - q) - _zeta_of_positive(s, 1 - q)
        return right + where(q < 0, left * minus_one_if(is_odd(s), q.dtype), 0.0)

    total = cond(reduce_any(q < 0), with_terms_left_of_zero, lambda: right)
    return where(is_pole(q), math.inf, total).to(dtype)


def trigamma(x: Tensor) -> Tensor:
    """Trigamma.

    As in PyTorch, π x is rounded, so a negative integer gives a huge number and not inf.
    """
    y = where(x < 0.5, 1 - x, x).to(torch.float64)
    direct = _zeta_of_positive(constant(2.0), y).to(x.dtype)
    sine = op.Sin(x * math.pi)
    return where(x < 0.5, math.pi**2 / (sine * sine) - direct, direct)
