"""Tensors made of the elements of others: joined, repeated, reversed or rotated."""

from __future__ import annotations

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric, Tensor, ceil_div, op, replaced
from onnxscript_ops.numerics.gathering import LONG_RUN, gather_slices, is_below
from onnxscript_ops.numerics.indices import provided, within
from onnxscript_ops.numerics.scattering import scatter
from onnxscript_ops.registry import NATIVE, PARTWISE, RESULT, Index, aten, implements

prims = torch.ops.prims

#: Concat is the fastest way to repeat short slices, and takes one input for each copy.
_MOST_COPIES_JOINED = 16


@implements(
    aten.cat.default,
    aten.concat.default,
    aten.concatenate.default,
    prims.cat.default,
    compute=RESULT,
    complex=NATIVE,
)
def cat(tensors: list[Numeric], dim: int) -> Numeric:
    # An empty vector may stand beside tensors of any rank.
    rank = max(x.ndim for x in tensors)
    parts = [x for x in tensors if x.ndim == rank and x.shape != (0,)]
    return g.concat(parts, dim) if parts else tensors[0]


@implements(aten.stack.default, compute=RESULT, complex=NATIVE)
def stack(tensors: list[Numeric], dim: int) -> Numeric:
    return g.stack(tensors, dim)


@implements(aten._chunk_cat.default, complex=NATIVE)
def chunk_cat(tensors: list[Numeric], dim: int, num_chunks: int) -> Numeric:
    """PyTorch's decomposition branches on each tensor's size, so its graph doubles with each."""
    axis = dim % tensors[0].ndim

    def chunks(x: Numeric) -> Numeric:
        missing = ceil_div(x.shape[axis], num_chunks) * num_chunks - x.shape[axis]
        return g.reshape(g.pad(x, {axis: (0, missing)}), [*x.shape[:axis], num_chunks, -1])

    return g.concat([chunks(x) for x in tensors], axis + 1)


@implements(aten.repeat.default, aten.tile.default, complex=PARTWISE)
def repeat(x: Tensor, counts: list[Dim]) -> Tensor:
    counts = [*[1] * (x.ndim - len(counts)), *counts]
    x = g.unsqueeze(x, *range(len(counts) - x.ndim))
    shape = [size * count for size, count in zip(x.shape, counts)]
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    if all(1 in pair for pair in zip(x.shape, counts)):
        return g.expand(x, shape)
    return op.Tile(x, counts, shape=shape)


@implements(aten.flip.default, prims.rev.default, complex=NATIVE)
def flip(x: Numeric, dims: list[int]) -> Numeric:
    return g.flip(x, dims)


@implements(aten.roll.default, complex=NATIVE)
def roll(x: Numeric, shifts: list[Dim], dims: list[int]) -> Numeric:
    if 0 in x.shape or x.ndim == 0:
        return x
    if not dims:
        return g.reshape(_rotated(g.flatten(x), shifts, [0]), x.shape)
    axes = [dim % x.ndim for dim in dims]
    first, last = min(axes), max(axes)
    if is_below(g.product(x.shape[last + 1 :]), LONG_RUN):
        return _rotated(x, shifts, axes)
    merged = g.flatten(x, first, last)
    numbers = g.reshape(g.arange(merged.shape[first]), x.shape[first : last + 1])
    return g.take(merged, _rotated(numbers, shifts, [axis - first for axis in axes]), first)


def _rotated(x: Numeric, shifts: list[Dim], axes: list[int]) -> Numeric:
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        cut = -shift % g.size_max(size, 1)
        x = g.concat([g.narrow(x, axis, cut, size - cut), g.narrow(x, axis, 0, cut)], axis)
    return x


@implements(aten.repeat_interleave.self_int, complex=NATIVE)
def repeat_each(x: Numeric, repeats: Dim, dim: int | None, output_size: Dim | None) -> Numeric:
    x, axis = (g.flatten(x), 0) if dim is None or x.ndim == 0 else (x, dim % x.ndim)
    size = x.shape[axis]
    if repeats == 1:
        return x
    if not is_below(g.product(x.shape[axis + 1 :]), 4 * LONG_RUN):
        return g.take(x, g.arange(size * repeats) / g.size_max(repeats, 1), axis)
    if is_below(repeats, _MOST_COPIES_JOINED) and repeats != 0:
        copies = g.stack([x] * int(repeats), axis + 1)
    else:
        copies = g.expand(g.unsqueeze(x, axis + 1), replaced(x.shape, axis, size, repeats))
    return g.flatten(copies, axis, axis + 1)


def run_numbers(ends: Tensor, total: Dim) -> Tensor:
    """For each of `total` positions, how many of the runs that stop at `ends` lie before it."""
    stops = scatter(g.full([total + 1], 0, torch.int64), ends, g.constant(1), 0, "add")
    return op.CumSum(g.narrow(stops, 0, 0, total), 0)


@implements(aten.repeat_interleave.Tensor, compute=RESULT)
def repeated_positions(repeats: Index, output_size: Dim | None) -> Tensor:
    repeats = within(repeats, 0)
    if output_size is not None:
        fits = g.reduce_sum(repeats) == output_size
        repeats = provided(fits, repeats, "the repeats add up to output_size")
    total = g.item(g.reduce_sum(repeats)) if output_size is None else output_size
    return run_numbers(op.CumSum(repeats, 0), total)


@implements(aten.repeat_interleave.self_Tensor, complex=NATIVE)
def repeat_interleave(
    x: Numeric, repeats: Index, dim: int | None, output_size: Dim | None
) -> Numeric:
    x, axis = (g.flatten(x), 0) if dim is None or x.ndim == 0 else (x, dim % x.ndim)
    counts = g.expand(repeats, [x.shape[axis]])
    return gather_slices(x, repeated_positions(counts, output_size), axis)
