"""Sliding windows along an axis, and padding that repeats a tensor's own elements."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    arange,
    concat,
    move_axis,
    narrow,
    op,
    partwise,
    replaced,
    reshape,
    unsqueeze,
)
from onnxscript_ops.numerics.gathering import gather_slices


@partwise
def frames(x: Numeric, axis: int, size: Dim, step: Dim) -> Numeric:
    """`Tensor.unfold`: the windows are counted along `axis`, and run along a new last axis."""
    axis %= x.ndim
    count = (x.shape[axis] - size) // step + 1
    shape = replaced(x.shape, axis, count, size)
    if size == step:
        return move_axis(reshape(narrow(x, axis, 0, count * size), shape), axis + 1, -1)
    # Windows begin and end on multiples of this, so whole blocks are copied, not single elements.
    block = math.gcd(size, step) if isinstance(size, int) and isinstance(step, int) else 1
    if block > 1:
        blocks = x.shape[axis] // block
        x = reshape(narrow(x, axis, 0, blocks * block), replaced(x.shape, axis, blocks, block))
    index = unsqueeze(arange(count) * (step // block), 1) + arange(size // block)
    return move_axis(reshape(gather_slices(x, index, axis), shape), axis + 1, -1)


@partwise
def pad_edges(x: Numeric, widths: Mapping[int, tuple[Dim, Dim]], mode: str) -> Numeric:
    """Add `(before, after)` elements along each given axis. No width is negative.

    The mode is "reflect", "replicate" or "circular".
    """
    by_axis = {axis % x.ndim: width for axis, width in widths.items() if tuple(width) != (0, 0)}
    if mode == "circular":
        for axis, width in by_axis.items():
            x = _wrapped(x, axis, *width)
        return x
    if not by_axis:
        return x
    before, after = zip(*(by_axis.get(axis, (0, 0)) for axis in range(x.ndim)))
    shape = [left + size + right for left, size, right in zip(before, x.shape, after)]
    onnx_mode = {"reflect": "reflect", "replicate": "edge"}[mode]
    return op.Pad(x, [*before, *after], mode=onnx_mode, shape=shape)


def _wrapped(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    tail = narrow(x, axis, x.shape[axis] - before, before)
    return concat([tail, x, narrow(x, axis, 0, after)], axis)
