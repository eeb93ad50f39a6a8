"""Extremes and sorting in PyTorch's order, where NaN wins. ONNX leaves NaN's place open."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import (
    Axes,
    Dim,
    Numeric,
    Tensor,
    axes_of,
    axis_of,
    composite,
    full,
    isnan,
    narrow,
    op,
    partwise,
    reduce_max,
    reduce_min,
    replaced,
    rough_sum,
    squeeze,
    take_along,
    where,
    wide,
)
from onnxscript_ops.numerics.facts import may_hold_nan


def is_number(x: Tensor) -> Tensor:
    """Where `x` is not NaN.

    The OpenVINO provider fails to split a graph around IsNaN and TopK, so this uses Equal.
    """
    return x == x


def holds_nan(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether there is a NaN along the axes, by a sum of magnitudes: that is quicker than flags."""
    return isnan(rough_sum(abs(x.to(wide(x.dtype))), axes, keepdim))


def amax(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _unless_nan(reduce_max(x, axes, keepdim), x, axes, keepdim)


def amin(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _unless_nan(reduce_min(x, axes, keepdim), x, axes, keepdim)


def _unless_nan(found: Tensor, x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    if not may_hold_nan(x) or all(x.shape[axis] == 1 for axis in axes_of(axes, x.ndim)):
        return found
    return where(holds_nan(x, axes, keepdim), torch.nan, found)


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
            numbers = is_number(x).to(torch.float32)
            first_nan = op.ArgMin(numbers, axis=axis, keepdims=1, shape=shape)
            found = where(take_along(numbers, first_nan, axis) > 0, found, first_nan)
    return found if keepdim else squeeze(found, axis)


def _extreme_and_position(x: Tensor, *, axis: int, largest: bool) -> Any:
    return _values_and_positions(x, count=1, axis=axis, descending=largest)


@composite("Extreme", _extreme_and_position)
def extreme(x: Tensor, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The maximum or minimum along an axis, which is kept, and its position."""
    position = (argmax if largest else argmin)(x, axis, True)
    return take_along(x, position, axis), position


def _orderable(x: Tensor) -> Tensor:
    return x.to(torch.float32) if x.dtype == torch.bool else x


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
    return ranking(x, count=count, axis=axis, descending=descending)


def _values_and_positions(x: Tensor, *, count: Dim, axis: int, descending: bool) -> Any:
    return [(dtype, replaced(x.shape, axis, count)) for dtype in (x.dtype, torch.int64)]


@composite("Ranking", _values_and_positions)
def ranking(x: Tensor, *, count: Dim, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """`top` of floats that may hold NaN, which ranks above infinity.

    No number can stand for it there, so the two tie, and a second ranking parts them. They take the
    same places in both rankings, since both put them above everything else.
    """
    if not may_hold_nan(x):
        return top_of_numbers(x, count, axis, descending)
    numbers = where(is_number(x), x, torch.inf)
    kinds = (numbers == torch.inf).to(torch.float32) - is_number(x).to(torch.float32)
    _, by_value = top_of_numbers(numbers, count, axis, descending)
    kind, by_kind = top_of_numbers(kinds, count, axis, descending)
    order = where(kind > -1, by_kind, by_value)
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
