"""Embeddings, and bags of them."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric, Tensor, op
from onnxscript_ops.numerics.facts import as_range, may_hold_nan
from onnxscript_ops.numerics.indices import from_zero, provided
from onnxscript_ops.numerics.norms import vector_norm
from onnxscript_ops.numerics.ordering import amax
from onnxscript_ops.numerics.scattering import scatter, scatter_slices
from onnxscript_ops.ops.joining import run_numbers
from onnxscript_ops.registry import NATIVE, RESULT, AsIs, Index, aten, call, implements

_SUM, _MEAN, _MAX = range(3)


@implements(aten.embedding.default, complex=NATIVE)
def embedding(weight: Numeric, indices: AsIs, padding_idx: Dim) -> Numeric:
    """`padding_idx` matters only to gradients."""
    if g.assumes_finite():  # tools fuse BERT's embeddings only if they read the inputs themselves
        return g.take(weight, indices, 0)
    return g.take(weight, from_zero(indices, weight.shape[0]), 0)


@implements(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Index, max_norm: float, norm_type: float) -> Tensor:
    indices = g.flatten(indices)
    rows = g.take(weight, indices, 0).to(g.wide(weight.dtype))
    norms = vector_norm(rows, norm_type, [1], True)
    scales = g.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return scatter_slices(weight, indices, (rows * scales).to(weight.dtype), 0)


@implements(
    aten.embedding_bag.default,
    aten.embedding_bag.padding_idx,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
    compute=RESULT,
)
def embedding_bag(
    weight: Tensor,
    indices: Index,
    offsets: Index,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """Returns the bags, then each index's bag, each bag's size and each maximum's row."""
    count = offsets.shape[0] - include_last_offset
    indices = from_zero(g.flatten(indices), weight.shape[0])
    length = None if include_last_offset else _common_length(offsets, indices.numel)
    if length is None:
        offsets = _checked_offsets(offsets, indices.numel)
    rows = g.take(weight, indices, 0).to(g.wide(weight.dtype))
    if per_sample_weights is not None:
        rows = rows * g.reshape(per_sample_weights, [indices.numel, 1]).to(rows.dtype)
    # Padding, and whatever follows a last offset, goes to one more bag, which is then dropped.
    owners = bags = run_numbers(offsets[1:], indices.numel)
    padding = _padding_row(padding_idx, weight.shape[0])
    if padding is not None:
        bags = g.where(indices == padding, count, bags)
    sizes = scatter(g.full([count + 1], 0, torch.int64), bags, g.constant(1), 0, "add")
    sizes = g.narrow(sizes, 0, 0, count)
    if mode == _MAX and may_hold_nan(weight):
        rows = _without_later_nans(rows, bags, count)
    if length is None:
        pooled = _pool_ragged(rows, bags, sizes, mode)
    else:
        kept = None if padding is None else g.reshape(indices != padding, [count, length, 1])
        pooled = _pool_even(g.reshape(rows, [count, length, rows.shape[1]]), kept, mode)

    if mode == _SUM and call().fake_result[0].device.type == "cpu":
        sizes = g.full([count], 0, torch.int64)
    winners = _first_maxima(rows, pooled, bags, indices) if mode == _MAX else sizes
    extras = zip((owners, sizes, winners), call().fake_result[1:])
    return [pooled, *(_fitted(extra, fake, offsets) for extra, fake in extras)]


def _checked_offsets(offsets: Tensor, total: Dim) -> Tensor:
    if 0 in offsets.shape:
        return offsets
    if offsets.value is not None and isinstance(total, int):
        edges = torch.cat([offsets.value, torch.tensor([total])])
        if edges[0] == 0 and (edges.diff() >= 0).all():
            return offsets
    following = g.concat([offsets[1:], g.constant([total])], 0)
    fails = g.reduce_any(offsets > following) | g.reduce_any(offsets[:1] != 0)
    return provided(~fails, offsets, "offsets rise from 0 to at most the number of indices")


def _padding_row(padding_idx: int | None, rows: Dim) -> Dim | None:
    """The padding row, or None.

    The public operator counts a negative index from the end; to the others it means none.
    """
    if padding_idx is None or padding_idx >= 0:
        return padding_idx
    return rows + padding_idx if call().op is aten.embedding_bag.padding_idx else None


def _without_later_nans(rows: Tensor, bags: Tensor, count: Dim) -> Tensor:
    """The rows with NaN as -inf, except in a bag's first: PyTorch's maximum skips a later NaN."""
    total = bags.numel
    firsts = scatter(g.full([count + 1], total, torch.int64), bags, g.arange(total), 0, "min")
    later = g.unsqueeze(g.take(firsts, bags, 0) != g.arange(total), 1)
    return g.where(g.isnan(rows) & later, -torch.inf, rows)


def _common_length(offsets: Tensor, total: Dim) -> Dim | None:
    """The length of every bag, if the offsets show them equal, as they are for a 2-D input."""
    count = offsets.shape[0]
    if count == 0:
        return None
    if offsets.value is not None and isinstance(total, int) and isinstance(count, int):
        even = total % count == 0 and offsets.value.equal(torch.arange(count) * (total // count))
        return total // count if even and total else None
    if bounds := as_range(offsets):
        start, stop, step = bounds
        if start == 0 and stop == total == step * count:
            return step
    return None


def _pool_even(rows: Tensor, kept: Tensor | None, mode: int) -> Tensor:
    if kept is None:
        return {_SUM: g.reduce_sum, _MEAN: g.reduce_mean}.get(mode, amax)(rows, [1], False)
    sizes = g.reduce_sum(kept.to(rows.dtype), 1)
    if mode == _MAX:
        return g.where(sizes > 0, amax(g.where(kept, rows, -torch.inf), [1], False), 0)
    total = g.reduce_sum(g.where(kept, rows, 0), 1)
    return total / op.Max(sizes, 1) if mode == _MEAN else total


def _pool_ragged(rows: Tensor, bags: Tensor, sizes: Tensor, mode: int) -> Tensor:
    count, sizes = sizes.shape[0], g.unsqueeze(sizes, 1)
    initial, reduction = (-torch.inf, "max") if mode == _MAX else (0, "add")
    pooled = g.full([count + 1, rows.shape[1]], initial, rows.dtype)
    pooled = g.narrow(scatter_slices(pooled, bags, rows, 0, reduction), 0, 0, count)
    if mode == _MAX:
        return g.where(sizes > 0, pooled, 0)
    return pooled / op.Max(sizes, 1).to(rows.dtype) if mode == _MEAN else pooled


def _first_maxima(rows: Tensor, pooled: Tensor, bags: Tensor, indices: Tensor) -> Tensor:
    """The row of the table that gave each maximum, and 0 for an empty bag."""
    total, padded = indices.numel, g.pad(pooled, {0: (0, 1)})
    places = g.where(rows == g.take(padded, bags, 0), g.positions(rows.shape, 0), total)
    first = scatter_slices(g.full(padded.shape, total, torch.int64), bags, places, 0, "min")
    return g.take(g.pad(indices, {0: (0, 1)}), g.narrow(first, 0, 0, pooled.shape[0]), 0)


def _fitted(extra: Tensor, fake: Any, offsets: Tensor) -> Tensor:
    """A further result in PyTorch's shape: by device and mode, empty or one entry per offset."""
    length, per_offset = str(fake.shape[0]), str(call().fake_arguments["offsets"].shape[0])
    if length == "0":
        return g.full([0, *extra.shape[1:]][: fake.ndim], 0, torch.int64)
    if length == per_offset and extra.shape[0] + 1 == offsets.shape[0]:
        return g.pad(extra, {0: (0, 1)})
    return extra
