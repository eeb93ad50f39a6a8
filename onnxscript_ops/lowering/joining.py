"""Records a patchwork as slices and nested Concats, along the axes that copy least."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Tensor, op, replaced
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.inequalities import Order, typical
from onnxscript_ops.lowering.patchwork import Interleaved, Layer, Piece, Pieced, Span, Unproven
from onnxscript_ops.numerics.gathering import LONG_RUN
from onnxscript_ops.numerics.writing import Window, read

# The costs are in units of the time to copy one element. Only speed depends on them.
_COST_PER_RUN = 64
_COST_PER_PIECE = 8000
#: A part with more elements has left the cache by the time that it is read.
_CACHED = 1 << 18


class _Slab(NamedTuple):
    """A stretch of one axis, and the pieces that reach across all of it."""

    span: Span
    pieces: list[Piece]


def joined(x: Pieced, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Interleaved):
        return _woven([joined(phase, dtype) for phase in x.phases], x.axis, x.shape)
    box = [Span(0, size) for size in x.shape]
    return _joined(x.pieces, box, set(range(len(box))), x.order, dtype)


def _woven(phases: list[Tensor], axis: int, shape: Sequence[g.Dim]) -> Tensor:
    longest = phases[0].shape[axis]
    phases = [g.pad(phase, {axis: (0, longest - phase.shape[axis])}) for phase in phases]
    return g.narrow(g.flatten(g.stack(phases, axis + 1), axis, axis + 1), axis, 0, shape[axis])


def _joined(
    pieces: list[Piece], box: list[Span], axes: set[int], order: Order, dtype: torch.dtype
) -> Tensor:
    """The tensor that the pieces make inside a box. `axes` are those that are not yet divided."""
    if not pieces:
        return g.full([span.stop - span.start for span in box], 0, dtype)
    if _is_uniform(pieces):
        return _slice_of(pieces[0].layer, box)
    ways = {axis: slabs for axis in sorted(axes) if (slabs := _slabs(pieces, axis, order))}
    if not ways:
        raise Unproven
    axis = min(ways, key=lambda axis: _cost(box, axis, ways[axis]))
    parts = [
        _joined(slab.pieces, replaced(box, axis, slab.span), axes - {axis}, order, dtype)
        for slab in ways[axis]
    ]
    return g.concat(_with_short_runs_merged(parts, axis), axis)


def _with_short_runs_merged(parts: list[Tensor], axis: int) -> list[Tensor]:
    """The parts, with neighbours that share a cache line joined.

    Concat passes over its result once for each part.
    """
    runs = [typical(g.product(part.shape[axis:])) for part in parts]
    if max(runs) < _COST_PER_RUN or typical(g.product(parts[0].shape[:axis])) * sum(runs) < _CACHED:
        return parts
    groups = itertools.groupby(zip(parts, runs), lambda pair: pair[1] < LONG_RUN)
    listed = ((is_short, [part for part, _ in group]) for is_short, group in groups)
    return [
        x for is_short, group in listed for x in ([g.concat(group, axis)] if is_short else group)
    ]


def _is_uniform(pieces: list[Piece]) -> bool:
    return all(piece.layer == pieces[0].layer for piece in pieces)


def _slabs(pieces: list[Piece], axis: int, order: Order) -> list[_Slab]:
    """An axis divided wherever a piece begins or ends. Empty if the order of those is unproven."""
    ends = dict.fromkeys(end for piece in pieces for end in piece.box[axis])

    def compare(a: g.Dim, b: g.Dim) -> int:
        return -1 if order.at_most(a, b) else 1

    first, *others = sorted(ends, key=functools.cmp_to_key(compare))
    bounds, places = [first], {first: 0}
    for end in others:
        if not order.at_most(bounds[-1], end):
            return []
        bounds += [] if order.at_most(end, bounds[-1]) else [end]
        places[end] = len(bounds) - 1
    slabs = [_Slab(Span(*pair), []) for pair in itertools.pairwise(bounds)]
    for piece in pieces:
        for slab in slabs[places[piece.box[axis].start] : places[piece.box[axis].stop]]:
            slab.pieces.append(piece)

    def look(slab: _Slab) -> object:
        if slab.pieces and _is_uniform(slab.pieces):
            return slab.pieces[0].layer
        return {(piece.layer, *replaced(piece.box, axis)) for piece in slab.pieces}

    runs = (list(alike) for _, alike in itertools.groupby(slabs, look))
    return [_Slab(Span(run[0].span.start, run[-1].span.stop), run[0].pieces) for run in runs]


def _cost(box: list[Span], axis: int, slabs: list[_Slab]) -> float:
    if len(slabs) == 1:
        return 0
    sizes = [typical(span.stop - span.start) for span in box]
    runs, row, cost = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :]), 0.0
    for slab in slabs:
        elements = runs * row * typical(slab.span.stop - slab.span.start)
        cost += runs * _COST_PER_RUN + _COST_PER_PIECE
        if not _is_uniform(slab.pieces):
            cost += elements * (1 + (elements > _CACHED)) + len(slab.pieces) * _COST_PER_PIECE
    return cost


def _slice_of(layer: Layer, box: list[Span]) -> Tensor:
    x, shape = current().tensors[layer.source], [span.stop - span.start for span in box]
    starts, lengths, steps = list(layer.origin), list[g.Dim]([1] * x.ndim), [1] * x.ndim
    for walk, span, length in zip(layer.walks, box, shape):
        if walk is not None:
            starts[walk.axis] += span.start * walk.step
            lengths[walk.axis], steps[walk.axis] = length, walk.step
    axes = [a for a in range(x.ndim) if (starts[a], lengths[a]) != (0, x.shape[a]) or steps[a] > 1]
    if axes == [x.ndim - 1] and lengths[-1] == 1:
        x = read(x, Window.row(x.ndim - 1, starts[-1]))
    elif axes:
        stops = [start + length * step for start, length, step in zip(starts, lengths, steps)]
        strides = [steps[a] for a in axes] if max(steps) > 1 else None
        x = op.Slice(
            x, [starts[a] for a in axes], [stops[a] for a in axes], axes, strides, shape=lengths
        )
    x = g.reshape(x, [1 if walk is None else size for walk, size in zip(layer.walks, shape)])
    return g.expand(x, shape)
