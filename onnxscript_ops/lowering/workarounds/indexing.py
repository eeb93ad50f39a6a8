"""Scatters with a reduction, where the kernel races or lacks the type."""

from __future__ import annotations

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Tensor, op, take, take_along
from onnxscript_ops.lowering.legalization import is_restricted, kernel, workaround
from onnxscript_ops.numerics.gathering import (
    element_numbers,
    is_below,
    linear_index,
    true_positions,
)
from onnxscript_ops.numerics.scattering import reduces_natively

# What the steps below cost, in units of the time to copy one element. Only speed depends on them.
_SAVED_PER_ELEMENT = 24  # by ScatterND, against ScatterElements
_COST_PER_PENDING_ROW = 100
_COST_PER_ROUND = 150_000
#: Narrower rows save too little to pay for telling them apart.
_NARROWEST_ROW_IN_ROUNDS = 32


@workaround("ScatterElements", torch.float16, torch.bfloat16)
def scatter_halves(
    x: Tensor, index: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if reduction == "none":
        return kernel("ScatterElements", x, index, updates, axis=axis)
    x32, updates = x.to(torch.float32), updates.to(torch.float32)
    return op.ScatterElements(x32, index, updates, axis=axis, reduction=reduction).to(x.dtype)


@workaround("ScatterND")
def scatter_rows(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """ScatterND with a reduction. The kernel's threads collide where an index repeats."""
    if reduction == "none":
        return kernel("ScatterND", x, indices, updates)
    depth = int(indices.shape[-1])
    index = g.flatten(linear_index([indices[..., axis] for axis in range(depth)], x.shape[:depth]))
    width = g.product(x.shape[depth:])
    rows = g.reshape(x, [g.product(x.shape[:depth]), width])
    updates = g.reshape(updates, [index.numel, width])
    worth_rounds = not is_below(width, _NARROWEST_ROW_IN_ROUNDS) and not is_below(
        updates.numel * _SAVED_PER_ELEMENT, _COST_PER_ROUND
    )
    has_kernel = reduces_natively(reduction) and x.dtype not in (*g.HALVES, torch.bool)
    if worth_rounds and has_kernel and not is_restricted("ScatterND", x, reduction=reduction):
        rows, pending = _in_rounds(rows, index, updates, reduction)
        index, updates = take_along(index, pending, 0), _rows_at(updates, pending)
    flat = op.ScatterElements(
        g.flatten(rows), element_numbers(index, width), g.flatten(updates), reduction=reduction
    )
    return g.reshape(flat, x.shape)


def _rows_at(x: Tensor, index: Tensor) -> Tensor:
    """The rows of `x` at an index. If `x` was itself gathered, they are taken from its source."""
    operands = x.made_by("Gather")
    if operands and operands[1].ndim == 1 and not x.attribute("axis"):
        return take(operands[0], take_along(operands[1], index, 0), 0)
    return take(x, index, 0)


def _in_rounds(x: Tensor, index: Tensor, updates: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Scatter in rounds, each with at most one update to a row, so that threads cannot collide.

    Rounds stop once they serve too few rows to pay. Returns the numbers of the updates then left.
    """
    count, width = x.shape

    def pays(_: Tensor, pending: Tensor, served: Tensor) -> Tensor:
        left = pending.shape[0]
        cost = left * _COST_PER_PENDING_ROW + x.numel + _COST_PER_ROUND
        return op.Min(served, left) * (width * _SAVED_PER_ELEMENT) > cost

    def one_round(_: Tensor, rows: Tensor, pending: Tensor, served: Tensor) -> list[Tensor]:
        targets = take_along(index, pending, 0)
        # Of the updates that claim a row, one is left standing; it does not matter which.
        claims = op.ScatterElements(g.full([count], 0, torch.int64), targets, pending)
        won = take_along(claims, targets, 0) == pending
        chosen = take_along(pending, true_positions(won), 0)
        places = g.unsqueeze(take_along(index, chosen, 0), 1)
        rows = kernel("ScatterND", rows, places, _rows_at(updates, chosen), reduction=reduction)
        return [rows, take_along(pending, true_positions(~won), 0), g.constant(chosen.shape[0])]

    state = [x, g.arange(index.numel), g.constant(count)]
    rows, pending, _ = g.loop(None, one_round, state, proceed=pays, resizes=True)
    rows.refine(x.shape)
    return rows, pending
