"""Extremes and sorting in PyTorch's order, where NaN wins. ONNX leaves NaN's place open."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Axes,
    Dim,
    Numeric,
    Tensor,
    axes_of,
    axis_of,
    cond,
    full,
    isnan,
    kernel,
    narrow,
    op,
    partwise,
    reduce_any,
    reduce_max,
    reduce_min,
    replaced,
    squeeze,
    take_along,
    where,
    wide,
)
from onnxscript_ops.numerics.accumulation import reduced_shape


def may_hold_nan(x: Tensor) -> bool:
    """False where the graph proves that a guard against NaN cannot fire."""
    if not x.is_float:
        return False
    if (known := x.weight if x.value is None else x.value) is not None:
        return bool(known.isnan().any())
    source = x.made_by("Cast") or x.made_by("Reshape") or x.made_by("Transpose")
    return may_hold_nan(source[0]) if source else True


def holds_nan(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """A sum of magnitudes is NaN only if one of them is, and is quicker than a sum of flags."""
    axes, shape = axes_of(axes, x.ndim), reduced_shape(x.shape, axes, keepdim)
    if not axes or 0 in x.shape:
        return reduce_any(isnan(x), axes, keepdim)
    # The bare kernel will do, since it does not matter if the sum drifts.
    sizes = abs(x.to(wide(x.dtype)))
    return isnan(kernel("ReduceSum", sizes, axes, keepdims=int(keepdim), shape=shape))


def amax(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _unless_nan(reduce_max(x, axes, keepdim), x, axes, keepdim)


def amin(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _unless_nan(reduce_min(x, axes, keepdim), x, axes, keepdim)


def _unless_nan(extreme: Tensor, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    if not may_hold_nan(x) or all(x.shape[axis] == 1 for axis in axes_of(axes, x.ndim)):
        return extreme
    return where(holds_nan(x, axes, keepdim), torch.nan, extreme)


def argmax(x: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first maximum."""
    return _position("ArgMax", x, axis, keepdim)


def argmin(x: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    """The position of the first NaN, or else of the first minimum."""
    return _position("ArgMin", x, axis, keepdim)


def _position(op_type: str, x: Tensor, axis: int, keepdim: bool) -> Tensor:
    if x.ndim == 0:
        return full([], 0, torch.int64)
    axis = axis_of(axis, x.ndim)
    shape = replaced(x.shape, axis, 1)
    if x.shape[axis] == 1 or 0 in x.shape:
        found = full(shape, 0, torch.int64)
    else:
        found = getattr(op, op_type)(_orderable(x), axis=axis, keepdims=1, shape=shape)
        if may_hold_nan(x):
            first_nan = argmax(isnan(x), axis, True)
            found = where(take_along(isnan(x), first_nan, axis), first_nan, found)
    return found if keepdim else squeeze(found, axis)


def _orderable(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


def sort(x: Tensor, axis: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Values and positions. Equal elements keep their order, and NaN is above everything."""
    return top(x, x.shape[axis] if x.ndim else 1, axis, descending)


def top(x: Tensor, count: Dim, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` of what `sort` gives."""
    if x.ndim == 0:
        return x, full([], 0, torch.int64)
    axis = axis_of(axis, x.ndim)
    shape = replaced(x.shape, axis, count)
    if 0 in shape or x.shape[axis] == 1:
        return narrow(x, axis, 0, count), full(shape, 0, torch.int64)
    if not may_hold_nan(x):
        return top_of_numbers(x, count, axis, descending)

    def with_nan() -> Tensor:
        _, by_value = top_of_numbers(where(isnan(x), 0, x), x.shape[axis], axis, descending)
        _, by_kind = top_of_numbers(take_along(isnan(x), by_value, axis), count, axis, descending)
        return take_along(by_value, by_kind, axis)

    # No number can stand for NaN above infinity, so it takes a second sort: only when one is there.
    order = cond(holds_nan(x), with_nan, lambda: top_of_numbers(x, count, axis, descending)[1])
    order.refine(shape)
    return take_along(x, order, axis), order


def top_of_numbers(x: Tensor, count: Dim, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """`top` of a tensor that has an axis and holds no NaN."""
    shape = replaced(x.shape, axis, count)
    values, order = op.TopK(
        _orderable(x), [count], axis=axis % x.ndim, largest=int(descending), outputs=2, shape=shape
    )
    order.refine(shape)
    return values.to(x.dtype), order


@partwise
def cumsum(x: Numeric, axis: int) -> Numeric:
    if x.ndim == 0 or x.shape[axis] == 1 or 0 in x.shape:
        return x
    return op.CumSum(x, axis % x.ndim)
