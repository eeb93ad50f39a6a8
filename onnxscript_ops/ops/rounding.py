"""Rounding, signs, and the mantissa and exponent of a float."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import Tensor, isnan, op, where, wide
from onnxscript_ops.numerics import elementary
from onnxscript_ops.registry import RESULT, WIDE, aten, call, implements


@implements(aten.floor.default, compute=RESULT)
def floor(x: Tensor) -> Tensor:
    return op.Floor(x) if x.is_float else x


@implements(aten.ceil.default, compute=RESULT)
def ceil(x: Tensor) -> Tensor:
    return op.Ceil(x) if x.is_float else x


@implements(aten.trunc.default, aten.fix.default, compute=WIDE)
def trunc(x: Tensor) -> Tensor:
    return elementary.trunc(x) if x.is_float else x


@implements(aten.frac.default, compute=WIDE)
def frac(x: Tensor) -> Tensor:
    return x - op.Min(op.Ceil(x), op.Relu(op.Floor(x)))  # half the passes of trunc


@implements(aten.round.default, aten.round.decimals, aten.special_round.default, compute=WIDE)
def round_half_to_even(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.is_float:
        return x
    if decimals == 0:
        return op.Round(x)
    scale = 10.0 ** abs(decimals)
    return op.Round(x * scale) / scale if decimals > 0 else op.Round(x / scale) * scale


@implements(aten.abs.default, aten.absolute.default, compute=RESULT)
def absolute(x: Tensor) -> Tensor:
    return abs(x)


@implements(aten.sign.default, aten.sgn.default, compute=RESULT)
def sign(x: Tensor) -> Tensor:
    if x.is_float:  # PyTorch's sign of NaN is 0
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return x if x.dtype == torch.bool else op.Sign(x)


implements(aten.copysign.Tensor, aten.copysign.Scalar, compute=WIDE)(elementary.copysign)


@implements(aten.frexp.Tensor, compute=WIDE)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    return elementary.frexp(x)


@implements(aten.ldexp.Tensor, compute=WIDE)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if call().fake_arguments["other"].is_floating_point():
        return x * 2.0**exponent
    # The result may be in range although the power of two is not. A third of that always is.
    limit = 3 * (math.frexp(torch.finfo(x.dtype).max)[1] - 2)
    exponent = op.Clip(exponent, -limit, limit)
    third = op.Round(exponent / 3)
    return x * 2.0**third * 2.0**third * 2.0 ** (exponent - 2 * third)


@implements(aten.nextafter.default, compute=RESULT)
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    info = torch.finfo(x.dtype)
    x, toward = x.to(wide(x.dtype)), toward.to(wide(x.dtype))
    direction = elementary.minus_one_if(toward < x, x.dtype)
    mantissa, exponent = elementary.frexp(x)
    # Just below a power of two, floats are twice as dense as just above it.
    exponent = exponent - 1 - (mantissa * direction == -0.5).to(x.dtype)
    gap = op.Max(2.0**exponent * info.eps * (x != 0).to(x.dtype), info.tiny * info.eps)
    moved = where(abs(x) == math.inf, info.max, x + direction * gap)
    moved = where(isnan(toward), math.nan, where(x == toward, toward, moved))
    return elementary.copysign(moved, where(x != 0, x, toward))
