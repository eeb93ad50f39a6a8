"""Taking parts of a tensor, joining tensors, and padding one with a constant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.parts import Numeric, partwise
from onnxscript_ops.graph.shapes import replaced, reshape, unsqueeze
from onnxscript_ops.graph.size import Dim, Size, ceil_div, non_negative, size_max, size_min
from onnxscript_ops.graph.tensor import Tensor

_END = torch.iinfo(torch.int64).max


@partwise
def narrow(x: Numeric, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Numeric:
    """`length` elements from `start` on, which the caller knows to lie inside the axis."""
    if start == 0 and step == 1 and length == x.shape[axis]:
        return x
    stop = start + length * step
    stop = _END if non_negative(stop - x.shape[axis]) else stop
    return _slice(x, axis, start, stop, step, length)


@partwise
def sliced(
    x: Numeric, axis: int, start: Dim | None = None, stop: Dim | None = None, step: Dim = 1
) -> Numeric:
    """Python's `x[start:stop:step]` along an axis, for a positive step."""
    size, start = x.shape[axis], 0 if start is None else start
    if (length := slice_length(size, start, stop, step)) == size:
        return x
    stop = _END if stop is None or _is_the_end(stop, size) else stop
    return _slice(x, axis, start, stop, step, length)


def slice_length(size: Dim, start: Dim, stop: Dim | None, step: Dim = 1) -> Dim:
    """The length of the slice `start:stop:step` of an axis of this size."""
    last = size if stop is None or _is_the_end(stop, size) else clamped(stop, size)
    return ceil_div(size_max(last - clamped(start, size), 0), step)


def _is_the_end(stop: Dim, size: Dim) -> bool:
    return (isinstance(stop, int) and stop >= 1 << 62) or stop == size


def from_start(position: Dim, size: Dim) -> Dim:
    """A position counted from the start. A negative one is taken to count from the end."""
    if non_negative(position):
        return position
    return position + size * size_min(size_max(-position, 0), 1)


def clamped(position: Dim, size: Dim) -> Dim:
    """Where a slice with this bound begins or ends."""
    if non_negative(position):
        return size_min(position, size)
    return (
        size_max(size_min(from_start(position, size), size), 0)
        if isinstance(position, Size)
        else size_max(size + position, 0)
    )


def _slice(x: Tensor, axis: int, start: Dim, stop: Dim, step: Dim, length: Dim | None) -> Tensor:
    steps = None if step == 1 else [step]
    shape = replaced(x.shape, axis, length)
    return op.Slice(x, [start], [stop], [axis % x.ndim], steps, shape=shape)


@partwise
def flip(x: Numeric, axes: Sequence[int]) -> Numeric:
    axes = [axis % x.ndim for axis in axes if x.ndim and x.shape[axis] not in (0, 1)]
    if not axes:
        return x
    count = len(axes)
    return op.Slice(x, [-1] * count, [-_END] * count, axes, [-1] * count, shape=x.shape)


@partwise
def take(x: Numeric, index: Any, axis: int) -> Numeric:
    """Whole slices along an axis; the index's shape takes the axis's place."""
    if x.shape[axis] == 1 and isinstance(index, int):
        return reshape(x, replaced(x.shape, axis))
    return op.Gather(x, index, axis=axis % x.ndim)


@partwise
def take_along(x: Numeric, index: Tensor, axis: int) -> Numeric:
    """`torch.gather`: one element for each element of the index."""
    return op.GatherElements(x, index, axis=axis % x.ndim)


def pad(x: Numeric, widths: dict[int, tuple[Dim, Dim]], value: Any = 0) -> Numeric:
    """Add `(before, after)` elements of a constant along each given axis. No width is negative."""
    if isinstance(x, Complex):
        real, imag = (
            (value.real, value.imag) if isinstance(value, complex | Complex) else (value, 0)
        )
        return Complex(pad(x.real, widths, real), pad(x.imag, widths, imag))
    by_axis = {axis % x.ndim: width for axis, width in widths.items() if tuple(width) != (0, 0)}
    if not by_axis:
        return x
    before, after = zip(*(by_axis.get(axis, (0, 0)) for axis in range(x.ndim)))
    shape = [left + size + right for left, size, right in zip(before, x.shape, after)]
    return op.Pad(x, [*before, *after], value, shape=shape)


def concat(parts: Sequence[Numeric], axis: int) -> Numeric:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if dtype := next((part.dtype for part in parts if isinstance(part, Complex)), None):
        pairs = [Complex.of(part, dtype) for part in parts]
        return Complex(concat([z.real for z in pairs], axis), concat([z.imag for z in pairs], axis))
    return op.Concat(*parts, axis=axis % parts[0].ndim)


def stack(parts: Sequence[Numeric], axis: int) -> Numeric:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]` with integers, Sizes, rank-0 tensors, slices, None and an ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    consumed = sum(item is not None and item is not Ellipsis for item in items)
    axis = 0
    for item in items:
        if item is Ellipsis:
            axis += len(x.shape) - axis - consumed
        elif item is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(item, slice):
            x = sliced(x, axis, item.start, item.stop, 1 if item.step is None else item.step)
            axis, consumed = axis + 1, consumed - 1
        elif isinstance(item, int | Size) or item.ndim == 0:
            x, consumed = take(x, item, axis), consumed - 1
        else:
            raise TypeError("index with a tensor through take or take_along")
    return x
