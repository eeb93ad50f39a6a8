"""`x[mask] = colour` for many masks, as one look-up of the colour that each place has last."""

from __future__ import annotations

import functools

import onnx_ir as ir
import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Tensor, op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering.inequalities import typical
from onnxscript_ops.lowering.liveness import live_nodes
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering
from onnxscript_ops.numerics.gathering import gather_slices, unexpanded

#: The fewest masks and elements that are worth a look-up. Below them, a Where for each mask is as
#: quick.
_FEWEST_MASKS, _FEWEST_ELEMENTS = 4, 4096


def paint_at_once(lowering: Lowering) -> None:
    builder = lowering.builder
    wheres = (node for node in lowering.graph.all_nodes() if node.op_type == "Where")
    ranks = {node: rank for node in wheres if (rank := _masked_axes(node, builder)) is not None}
    if len(ranks) < _FEWEST_MASKS:
        return
    live, chains = live_nodes(lowering.graph), dict[ir.Node, list[ir.Node]]()
    for node in (node for node in ranks if node in live):
        below = builder.operands(node)[2].ir
        earlier = below.producer()
        goes_on = (
            earlier in chains and ranks[earlier] == ranks[node] and earlier.graph is node.graph
        )
        is_alone = (
            not below.is_graph_output() and sum(use.node in live for use in below.uses()) == 1
        )
        chains[node] = chains.pop(earlier) if goes_on and is_alone else []
        chains[node].append(node)
    # The walk may replace a node by its equal, but a tensor follows its replacement.
    strokes = {
        last: [builder.operands(node) for node in chain]
        for last, chain in chains.items()
        if len(chain) >= _FEWEST_MASKS
    }

    def rule(node: ir.Node, request: Request) -> Tensor | None:
        return _painted(strokes[node], ranks[node]) if node in strokes else None

    if strokes:
        rewrite(lowering.graph, builder, rule)


def _masked_axes(node: ir.Node, builder: Builder) -> int | None:
    """How many leading axes the mask varies along, if the colour varies only along the others."""
    operands = builder.operands(node)
    if node not in builder.requests or not all(x.has_shape for x in operands):
        return None
    mask, colour, x = operands
    if max(mask.ndim, colour.ndim) > x.ndim or typical(x.numel) < _FEWEST_ELEMENTS:
        return None
    masked, coloured = ((1,) * (x.ndim - y.ndim) + y.shape for y in (mask, colour))
    rank = max((axis + 1 for axis, size in enumerate(masked) if size != 1), default=0)
    fits = all(size in (1, whole) for size, whole in zip(coloured[rank:], x.shape[rank:]))
    return rank if fits and g.product(coloured[:rank]) == 1 else None


def _painted(strokes: list[tuple[Tensor, ...]], rank: int) -> Tensor:
    base = strokes[0][2]
    shape = g.broadcast_shape(base.shape, *(mask.shape for mask, _, _ in strokes))
    ground = unexpanded(base)
    is_plain = g.product(ground.shape[:rank]) == 1

    def whole(x: Tensor) -> list[g.Dim]:
        return [*[1] * (base.ndim - x.ndim), *x.shape]

    # In float32, which every target multiplies and compares quickly.
    masks = (g.reshape(mask, whole(mask)[:rank]).to(torch.float32) for mask, _, _ in strokes)
    last = functools.reduce(op.Max, (mask * number for number, mask in enumerate(masks, 1)))
    colours = [ground if is_plain else strokes[0][1], *(colour for _, colour, _ in strokes)]
    rows = [g.expand(g.reshape(x, whole(x)[rank:]), shape[rank:]) for x in colours]
    picked = gather_slices(g.stack(rows, 0), last.to(torch.int64), 0)
    if is_plain:
        return g.expand(picked, shape)
    return g.where(g.unsqueeze(last > 0, *range(rank, base.ndim)), picked, base)
