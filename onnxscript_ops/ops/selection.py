"""Choosing, element by element: where, clamp, maximum and their kin."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import Numeric, Tensor, expand, isnan, op, reshape, where
from onnxscript_ops.graph.context import current
from onnxscript_ops.numerics import elementary
from onnxscript_ops.registry import PARTWISE, RESULT, Mask, aten, implements


def _may_be_negative_zero(x: Tensor) -> bool:
    if x.made_by("Abs") or x.made_by("Exp") or any(t.literal for t in x.made_by("Add") or ()):
        return False
    if (cast := x.made_by("Cast")) and not cast[0].is_float:
        return False
    known = (x.made_by("Expand") or [x])[0].value
    return x.is_float and (known is None or bool((known.signbit() & (known == 0)).any()))


@implements(
    aten.where.self,
    aten.where.ScalarSelf,
    aten.where.ScalarOther,
    aten.where.Scalar,
    compute=RESULT,
    complex=PARTWISE,
)
def choose(condition: Mask, a: Tensor, b: Tensor) -> Tensor:
    """Where, with the sign of zero kept: ONNX Runtime drops it from the first of the two values.

    The kernel is not listed as faulty, since few of its other uses could ever show that.
    """
    if current().target.is_standard or not _may_be_negative_zero(a):
        return where(condition, a, b)
    if not _may_be_negative_zero(b):
        return where(condition ^ True, b, a)  # the runtime would undo a Not, and swap them back
    lost = condition & (a == 0) & (op.Reciprocal(a) < 0)
    return where(condition, a, b) * elementary.minus_one_if(lost, a.dtype)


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
    for infinity, stand_in in ((math.inf, posinf), (-math.inf, neginf)):
        if stand_in is not None:
            result = where(x == infinity, stand_in, result)
    return where(isnan(x), 0.0 if nan is None else nan, result)


@implements(aten.heaviside.default, compute=RESULT)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return x | values
    return where(x == 0, values, (x > 0).to(x.dtype))


@implements(aten.fill.Scalar, aten.fill.Tensor, compute=RESULT, complex=PARTWISE)
def fill(x: Numeric, value: Numeric) -> Numeric:
    return expand(reshape(value, []), x.shape)
