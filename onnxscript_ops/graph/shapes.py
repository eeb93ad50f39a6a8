"""Changes of shape and order. Each serves complex tensors too, and records nothing needless."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnxscript_ops.graph.inference import broadcast_shape
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.parts import Numeric, partwise
from onnxscript_ops.graph.size import Dim, Size, is_static


def axis_of(dim: int, rank: int) -> int:
    """A non-negative axis. Like PyTorch, it lets a tensor of rank 0 have the axes 0 and -1."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """Sorted non-negative axes. None and [] mean all of them; rank 0 has none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))


def product(sizes: Sequence[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[arg-type]


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> list[Any]:
    """`shape` with `sizes` in the place of one axis."""
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


@partwise
def reshape(x: Numeric, shape: Sequence[Dim]) -> Numeric:
    """`x` in another shape. One size may be -1, provided that no other is 0."""
    sizes = list(shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.numel // product([size for size in sizes if size != -1])
    if tuple(sizes) == x.shape:
        return x
    while source := x.made_by("Reshape") or x.made_by("Unsqueeze") or x.made_by("Squeeze"):
        if not source[0].has_shape:
            break
        x = source[0]
        if tuple(sizes) == x.shape:
            return x
    dynamic = [axis for axis, size in enumerate(sizes) if isinstance(size, Size)]
    if 0 not in sizes:
        # Two spellings need no size arithmetic: 0 copies an input size, and -1 takes what is left.
        if all(axis < x.ndim and x.shape[axis] == sizes[axis] for axis in dynamic):
            return op.Reshape(x, [n if is_static(n) else 0 for n in sizes], shape=sizes)
        if len(dynamic) == 1:
            return op.Reshape(x, replaced(sizes, dynamic[0], -1), shape=sizes)
    if (axes := _inserted_ones(x.shape, sizes)) is not None:
        return op.Unsqueeze(x, axes, shape=sizes)
    if (axes := _inserted_ones(sizes, x.shape)) is not None:
        return op.Squeeze(x, axes, shape=sizes)
    return op.Reshape(x, sizes, allowzero=1, shape=sizes)


def _inserted_ones(short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """The axes at which sizes of 1 turn `short` into `long`, if that is all that differs."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        kept = axis - len(axes)
        if kept >= len(short) or short[kept] != size:
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


def unsqueeze(x: Numeric, *axes: int) -> Numeric:
    """Insert axes of size 1, at these positions of the result."""
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = {axis % rank for axis in axes}
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Numeric, *axes: int) -> Numeric:
    """Drop the given axes, whose size is 1."""
    gone = {axis_of(axis, x.ndim) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def flatten(x: Numeric, start: int = 0, end: int = -1) -> Numeric:
    start, end = axis_of(start, x.ndim), axis_of(end, x.ndim) + 1
    return reshape(x, [*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]])


@partwise
def permute(x: Numeric, order: Sequence[int]) -> Numeric:
    order = [axis % x.ndim for axis in order]
    if (source := x.made_by("Transpose")) and (first := x.attribute("perm")):
        x, order = source[0], [first[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, [x.shape[axis] for axis in order])
    return op.Transpose(x, perm=order)


def transpose(x: Numeric, a: int, b: int) -> Numeric:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(x, order)


def move_axis(x: Numeric, source: int, destination: int) -> Numeric:
    order = list(range(x.ndim))
    if order:
        order.insert(destination % x.ndim, order.pop(source))
    return permute(x, order)


@partwise
def expand(x: Numeric, shape: Sequence[Dim]) -> Numeric:
    """Broadcast to exactly `shape`."""
    present = (1,) * (len(shape) - x.ndim) + x.shape
    if present == tuple(shape):
        return reshape(x, shape)
    growth = [1 if have == want else want for have, want in zip(present, shape, strict=True)]
    return op.Expand(x, growth, shape=shape)


def broadcast(*tensors: Numeric) -> list[Numeric]:
    shape = broadcast_shape(*(x.shape for x in tensors))
    return [expand(x, shape) for x in tensors]
