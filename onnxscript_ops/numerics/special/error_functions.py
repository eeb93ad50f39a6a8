"""The error function, its complement and their inverses."""

from __future__ import annotations

import math

from onnxscript_ops.graph import Tensor, op, where
from onnxscript_ops.numerics.elementary import copysign, log1p
from onnxscript_ops.numerics.special.fits import fitted


def _exp_of_square(size: Tensor, sign: int) -> Tensor:
    """exp(±x²). Exp would magnify the rounding of x², so x is split to make most of it exact."""
    size = op.Min(size, 30.0)
    head = op.Round(size * 64) / 64
    return op.Exp(head * head * sign) * op.Exp((size - head) * (size + head) * sign)


def _scaled_tail(size: Tensor) -> Tensor:
    return fitted("erfcx", 4 / (size + 4)) / (size + 0.5)


def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(abs(x))
    return where(x < 0, 2 * _exp_of_square(abs(x), 1) - tail, tail)


def _tail(size: Tensor) -> Tensor:
    return _scaled_tail(size) * _exp_of_square(size, -1)


def erf(x: Tensor) -> Tensor:
    return where(abs(x) > 1, copysign(1 - _tail(abs(x)), x), x * fitted("erf", x * x))


def erfc(x: Tensor) -> Tensor:
    tail = _tail(abs(x))
    return where(x == 0, 1.0, where(x < 0, 2 - tail, tail))


def log_ndtr(x: Tensor) -> Tensor:
    size = abs(x) * math.sqrt(0.5)
    return where(x < 0, op.Log(_scaled_tail(size) * 0.5) - size * size, log1p(_tail(size) * -0.5))


def _inverse(x: Tensor, one_minus_square: Tensor) -> Tensor:
    """erfinv, in the variables of Giles, "Approximating the erfinv function" (2011)."""
    w = -op.Log(one_minus_square)
    tail = op.Sqrt(w) * fitted("erfinv_tail", op.Log(op.Min(w, 800.0)))
    outer = where(w < 16, fitted("erfinv_flank", op.Sqrt(w)), tail)
    return x * where(w < 5, fitted("erfinv_centre", w), outer)


def erfinv(x: Tensor) -> Tensor:
    return _inverse(x, (1 - x) * (1 + x))


def ndtri(p: Tensor) -> Tensor:
    return _inverse(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)
