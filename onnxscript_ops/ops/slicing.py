"""Regular parts of a tensor: slices, pieces, diagonals and windows, read or replaced."""

from __future__ import annotations

import itertools

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric, Tensor, op, replaced, size_max, size_min
from onnxscript_ops.graph.size import is_from_data
from onnxscript_ops.graph.slicing import from_start
from onnxscript_ops.numerics.indices import provided
from onnxscript_ops.numerics.scattering import scatter_slices
from onnxscript_ops.numerics.windows import frames
from onnxscript_ops.numerics.writing import Window, read, written
from onnxscript_ops.registry import NATIVE, PARTWISE, RESULT, Index, aten, call, implements


@implements(aten.slice.Tensor, complex=NATIVE)
def slice_(x: Numeric, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Numeric:
    return read(x, Window(dim % x.ndim, 0 if start is None else start, end, step))


@implements(aten.narrow.default, aten.narrow_copy.default, complex=NATIVE)
def narrow(x: Numeric, dim: int, start: Dim, length: Dim) -> Numeric:
    size = x.shape[dim]
    start = from_start(start, size)
    if is_from_data(start) or is_from_data(length):  # Slice would clamp them
        fits = (g.constant(g.size_min(start, length)) >= 0) & (g.constant(start + length) <= size)
        start = g.item(provided(fits, g.constant(start), "narrow stays inside its axis"))
    return g.narrow(x, dim, start, length)


@implements(aten.narrow.Tensor, complex=NATIVE)
def narrow_at_tensor(x: Numeric, dim: int, start: Index, length: Dim) -> Numeric:
    return narrow(x, dim, g.item(start), length)


@implements(aten.select.int, complex=NATIVE)
def select(x: Numeric, dim: int, index: Dim) -> Numeric:
    return read(x, Window.row(dim % x.ndim, index))


@implements(aten.slice_scatter.default, compute=RESULT, complex=NATIVE)
def slice_scatter(
    x: Numeric, src: Numeric, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Numeric:
    return written(x, src, Window(dim % x.ndim, 0 if start is None else start, end, step))


@implements(aten.select_scatter.default, compute=RESULT, complex=NATIVE)
def select_scatter(x: Numeric, src: Numeric, dim: int, index: Dim) -> Numeric:
    slab = g.unsqueeze(g.expand(src, replaced(x.shape, dim)), dim % x.ndim)
    return written(x, slab, Window.row(dim % x.ndim, index))


@implements(
    aten.split_with_sizes.default,
    aten.split_with_sizes_copy.default,
    aten.unsafe_split_with_sizes.default,
    aten.split.sizes,
    complex=PARTWISE,
)
def split_with_sizes(x: Tensor, sizes: list[Dim], dim: int) -> list[Tensor]:
    if len(sizes) > 1 and g.is_static(*sizes) and 0 not in sizes:
        pieces = op.Split(x, sizes, axis=dim % x.ndim, outputs=len(sizes))
        for piece, size in zip(pieces, sizes):
            piece.refine(replaced(x.shape, dim, size))
        return pieces
    starts = itertools.accumulate([0, *sizes])
    return [g.narrow(x, dim, start, size) for start, size in zip(starts, sizes)]


@implements(aten.split.Tensor, aten.unsafe_split.Tensor, complex=PARTWISE)
def split(x: Tensor, split_size: Dim, dim: int) -> list[Tensor]:
    whole, length = len(call().fake_result) - 1, x.shape[dim]
    if split_size != 0:
        g.require_equal(size_max(g.ceil_div(length, size_max(split_size, 1)), 1), whole + 1)
    return split_with_sizes(x, [split_size] * whole + [length - whole * split_size], dim)


@implements(aten.chunk.default, aten.unsafe_chunk.default, complex=PARTWISE)
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return split(x, g.ceil_div(x.shape[dim], chunks), dim)


@implements(aten.tensor_split.sections, complex=PARTWISE)
def split_evenly(x: Tensor, sections: Dim, dim: int) -> list[Tensor]:
    count = len(call().fake_result)
    g.require_equal(sections, count)
    return split_with_sizes(x, [g.ceil_div(x.shape[dim] - i, count) for i in range(count)], dim)


@implements(aten.vsplit.int, complex=PARTWISE)
def vsplit(x: Tensor, sections: Dim) -> list[Tensor]:
    return split_evenly(x, sections, 0)


@implements(aten.hsplit.int, complex=PARTWISE)
def hsplit(x: Tensor, sections: Dim) -> list[Tensor]:
    return split_evenly(x, sections, min(x.ndim - 1, 1))


@implements(aten.dsplit.int, complex=PARTWISE)
def dsplit(x: Tensor, sections: Dim) -> list[Tensor]:
    return split_evenly(x, sections, 2)


@implements(aten.tensor_split.indices, complex=NATIVE)
def split_at(x: Numeric, indices: list[Dim], dim: int) -> list[Numeric]:
    return [g.sliced(x, dim, start, stop) for start, stop in zip([0, *indices], [*indices, None])]


@implements(aten.unbind.int, complex=NATIVE)
def unbind(x: Numeric, dim: int) -> list[Numeric]:
    g.require_equal(x.shape[dim], len(call().fake_result))
    return [select(x, dim, index) for index in range(len(call().fake_result))]


@implements(aten.unfold.default, complex=NATIVE)
def unfold(x: Numeric, dimension: int, size: int, step: int) -> Numeric:
    if x.ndim == 0:
        return g.narrow(g.flatten(x), 0, 0, size)
    return frames(x, dimension, size, step)


def _matrices_last(rank: int, dim1: int, dim2: int) -> list[int]:
    pair = [dim1 % rank, dim2 % rank]
    return [axis for axis in range(rank) if axis not in pair] + pair


def _diagonal_run(rows: Dim, columns: Dim, offset: int) -> tuple[Dim, Dim, Dim]:
    """The start, length and step of a diagonal in a flattened matrix."""
    row, column = size_max(-offset, 0), size_max(offset, 0)
    return row * columns + column, size_max(size_min(rows - row, columns - column), 0), columns + 1


@implements(aten.diagonal.default, aten.linalg_diagonal.default, complex=NATIVE)
def diagonal(x: Numeric, offset: int, dim1: int, dim2: int) -> Numeric:
    matrices = g.flatten(g.permute(x, _matrices_last(x.ndim, dim1, dim2)), -2)
    return g.narrow(matrices, -1, *_diagonal_run(x.shape[dim1], x.shape[dim2], offset))


@implements(aten.diagonal_scatter.default, compute=RESULT, complex=NATIVE)
def diagonal_scatter(x: Numeric, src: Numeric, offset: int, dim1: int, dim2: int) -> Numeric:
    order = _matrices_last(x.ndim, dim1, dim2)
    matrices = g.permute(x, order)
    start, length, step = _diagonal_run(x.shape[dim1], x.shape[dim2], offset)
    flat = scatter_slices(g.flatten(matrices, -2), g.arange(length) * step + start, src, -1)
    return g.permute(g.reshape(flat, matrices.shape), [order.index(a) for a in range(x.ndim)])


@implements(aten.diag_embed.default, complex=NATIVE)
def diag_embed(x: Numeric, offset: int, dim1: int, dim2: int) -> Numeric:
    side = x.shape[-1] + abs(offset)
    matrices = diagonal_scatter(g.full([*x.shape[:-1], side, side], 0, x.dtype), x, offset, -2, -1)
    order = _matrices_last(matrices.ndim, dim1, dim2)
    return g.permute(matrices, [order.index(axis) for axis in range(matrices.ndim)])


@implements(aten.diag.default, complex=NATIVE)
def diag(x: Numeric, offset: int) -> Numeric:
    return diag_embed(x, offset, 0, 1) if x.ndim == 1 else diagonal(x, offset, 0, 1)


@implements(aten.tril.default, complex=PARTWISE)
def tril(x: Tensor, diagonal: Dim) -> Tensor:
    return op.Trilu(x, g.constant(diagonal, torch.int64), upper=0)


@implements(aten.triu.default, complex=PARTWISE)
def triu(x: Tensor, diagonal: Dim) -> Tensor:
    return op.Trilu(x, g.constant(diagonal, torch.int64), upper=1)
