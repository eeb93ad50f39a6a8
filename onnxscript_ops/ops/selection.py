"""Choosing, element by element: where, clamp, maximum and their kin."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import Numeric, Tensor, expand, isnan, op, reshape, where
from onnxscript_ops.numerics import elementary
from onnxscript_ops.registry import PARTWISE, RESULT, Mask, aten, implements


@implements(
    aten.where.self,
    aten.where.ScalarSelf,
    aten.where.ScalarOther,
    aten.where.Scalar,
    compute=RESULT,
    complex=PARTWISE,
)
def choose(condition: Mask, a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float or condition.literal is not None:
        return where(condition, a, b)
    return elementary.select(condition, a, b)


@implements(aten.maximum.default, aten.max.other, compute=RESULT)
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return elementary.maximum(a, b)


@implements(aten.minimum.default, aten.min.other, compute=RESULT)
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return elementary.minimum(a, b)


@implements(aten.fmax.default, compute=RESULT)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return choose((a >= b) | isnan(b), a, b) if a.is_float else maximum(a, b)


@implements(aten.fmin.default, compute=RESULT)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return choose((a <= b) | isnan(b), a, b) if a.is_float else minimum(a, b)


@implements(
    aten.clamp.default, aten.clamp.Tensor, aten.clip.default, aten.clip.Tensor, compute=RESULT
)
def clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    # Clip ignores a bound of NaN, and takes the largest finite number for one that is absent.
    least, most = (None if bound is None else bound.literal for bound in (low, high))
    if x.dtype != torch.bool and least is not None and most is not None and least <= most:
        if x.is_float:
            return elementary.passing_nan_on(x, low, high, op_type="Clip")
        return op.Clip(x, low, high)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


implements(aten.clamp_min.default, aten.clamp_min.Tensor, compute=RESULT)(maximum)
implements(aten.clamp_max.default, aten.clamp_max.Tensor, compute=RESULT)(minimum)


@implements(aten.nan_to_num.default, compute=RESULT, complex=PARTWISE)
def nan_to_num(x: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    if not x.is_float:
        return x
    largest = torch.finfo(x.dtype).max
    result = op.Clip(x, -largest, largest)
    for infinity, replacement in ((math.inf, posinf), (-math.inf, neginf)):
        if replacement is not None:
            result = where(x == infinity, replacement, result)
    return where(isnan(x), 0.0 if nan is None else nan, result)


@implements(aten.heaviside.default, compute=RESULT)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return x | values
    return where(x == 0, values, (x > 0).to(x.dtype))


@implements(aten.fill.Scalar, aten.fill.Tensor, compute=RESULT, complex=PARTWISE)
def fill(x: Numeric, value: Numeric) -> Numeric:
    return expand(reshape(value, []), x.shape)
