"""Counting and reducing elements by the bin or the segment that they fall in."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Scalar,
    Tensor,
    arange,
    constant,
    expand,
    flatten,
    full,
    item,
    narrow,
    op,
    pad,
    product,
    reduce_all,
    reduce_max,
    reduce_min,
    reduce_sum,
    replaced,
    reshape,
    size_max,
    where,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.indices import from_zero, provided, within
from onnxscript_ops.numerics.scattering import scatter
from onnxscript_ops.ops.searching import searchsorted
from onnxscript_ops.registry import RESULT, WIDE, AsIs, Index, aten, implements


def _tally(bins: Tensor, weights: Tensor | None, length: Dim) -> Tensor:
    """Counts as int64, or sums of weights as float64, neither of which drifts."""
    terms = full(bins.shape, 1, torch.int64) if weights is None else weights.to(torch.float64)
    return scatter(full([length], 0, terms.dtype), bins, reshape(terms, bins.shape), 0, "add")


def _tally_inside(bins: Tensor, inside: Tensor, weights: Tensor | None, length: Dim) -> Tensor:
    """`_tally` of the elements that are inside. The others go to one more bin, which is dropped."""
    return narrow(_tally(where(inside, bins, length), weights, length + 1), 0, 0, length)


@implements(aten.bincount.default)
def bincount(x: Index, weights: AsIs, minlength: Dim) -> Tensor:
    x = x.to(torch.int64)
    highest = item(reduce_max(pad(x, {0: (0, 1)}, -1)))
    length = size_max(highest + 1, minlength)
    totals = _tally(from_zero(x, length), weights, length)
    single = weights is not None and weights.dtype == torch.float32
    return totals.to(torch.float32) if single else totals


def _outer_edges(x: Tensor, given: Sequence[Scalar] | None, margin: float) -> list[Tensor]:
    """The given range or else the data's, in float64, and widened if it is a single point."""
    if given is None:
        empty = constant(x.numel) == 0
        low, high = where(empty, 0, reduce_min(x)), where(empty, 1, reduce_max(x))
        given = [low, high]
    low, high = (constant(edge, torch.float64) for edge in given)
    spread = (low == high).to(torch.float64) * margin
    return [low - spread, high + spread]


@implements(aten.histc.default, compute=RESULT)
def histc(x: Tensor, bins: int, min: Scalar, max: Scalar) -> Tensor:
    x = flatten(x if x.is_float else x.to(torch.float64))
    from_data = constant(min, torch.float64) == constant(max, torch.float64)
    if isinstance(min, int | float) and isinstance(max, int | float):
        from_data = min == max
    low, high = (
        where(from_data, found, constant(given, torch.float64)).to(x.dtype)
        for found, given in zip(_outer_edges(x, None, 1.0), (min, max))
    )
    # Each step is rounded to the data's dtype, as in PyTorch: that decides the bin near an edge.
    place = (x - low) * bins / (high - low)
    inside = (x >= low) & (x <= high)
    return _tally_inside(op.Min(op.Min(place, bins).to(torch.int64), bins - 1), inside, None, bins)


def _even_edges(x: Tensor, count: int, given: Sequence[float] | None) -> Tensor:
    """Evenly spaced edges.

    Each half is counted from its own end, so that both outer edges are exact.
    """
    low, high = (edge.to(x.dtype) for edge in _outer_edges(x, given, 0.5))
    step, index = (high - low) / count, arange(count + 1)
    rising = low + step * index.to(x.dtype)
    return where(index < (count + 1) // 2, rising, high - step * (count - index).to(x.dtype))


def _histogram(
    coordinates: Sequence[Tensor], edges: Sequence[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    """The counts or densities. Bins hold their left edge, and the last one its right edge too."""
    shape = [along.shape[0] - 1 for along in edges]
    cell, inside = constant(0), constant(True)
    for x, along, count in zip(coordinates, edges, shape, strict=True):
        cell = cell * count + searchsorted(narrow(along, 0, 1, count - 1), x, right=True)
        inside = inside & (x >= along[0]) & (x <= along[-1])
    totals = reshape(_tally_inside(cell, inside, weight, product(shape)), shape)
    if not density:
        return totals
    totals = totals.to(torch.float64)
    widths = [
        reshape(along[1:] - along[:-1], replaced([1] * len(shape), axis, shape[axis]))
        for axis, along in enumerate(edges)
    ]
    volumes = functools.reduce(operator.mul, (width.to(torch.float64) for width in widths))
    return totals / reduce_sum(totals) / volumes


@implements(aten.histogram.bins_tensor, aten.histogram.bin_ct, compute=RESULT)
def histogram(
    x: Tensor, bins: AsIs, *, weight: Tensor | None, density: bool, range: list[float] | None = None
) -> tuple[Tensor, Tensor]:
    edges = flatten(bins) if isinstance(bins, Tensor) else _even_edges(x, bins, range)
    return _histogram([flatten(x)], [edges], weight, density), edges


def _coordinates(points: Tensor) -> list[Tensor]:
    return [flatten(points[..., axis]) for axis in range(points.shape[-1])]


@implements(aten._histogramdd_bin_edges.default, compute=RESULT)
def histogramdd_bin_edges(
    points: Tensor, bins: list[int], range: list[float] | None, weight: Tensor | None, density: bool
) -> list[Tensor]:
    return [
        _even_edges(x, bins[axis], range[2 * axis : 2 * axis + 2] if range else None)
        for axis, x in enumerate(_coordinates(points))
    ]


@implements(
    aten._histogramdd_from_bin_cts.default,
    aten._histogramdd_from_bin_tensors.default,
    compute=RESULT,
)
def histogramdd_counts(
    points: Tensor,
    bins: AsIs,
    *,
    weight: Tensor | None,
    density: bool,
    range: list[float] | None = None,
) -> Tensor:
    points = reshape(points, [*points.shape[:-1], len(bins)])
    if not isinstance(bins[0], Tensor):
        bins = histogramdd_bin_edges(points, bins, range, weight, density)
    return _histogram(_coordinates(points), bins, weight, density)


#: How segments are scattered, and the result for an empty one.
_SEGMENT_REDUCTIONS = {
    "sum": ("add", 0.0),
    "mean": ("add", 0.0),
    "prod": ("mul", 1.0),
    "max": ("max", -torch.inf),
    "amax": ("max", -torch.inf),
    "min": ("min", torch.inf),
    "amin": ("min", torch.inf),
}


def _checked_lengths(lengths: Tensor, total: Dim) -> Tensor:
    lengths = within(lengths.to(torch.int64), 0)
    is_whole = reduce_all(reduce_sum(lengths, -1) == total)
    return provided(is_whole, lengths, "the lengths of the segments add up to the axis")


@implements(aten.segment_reduce.default, compute=WIDE)
def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Index | None,
    offsets: Index | None,
    axis: int,
    unsafe: bool,
    initial: Scalar,
) -> Tensor:
    if offsets is None:
        assert lengths is not None
        lengths = lengths.to(torch.int64) if unsafe else _checked_lengths(lengths, data.shape[axis])
        offsets = pad(ordering.cumsum(lengths, -1), {-1: (1, 0)})
    axis, count = axis % data.ndim, offsets.shape[-1] - 1
    trailing = [1] * (data.ndim - axis - 1)
    # Slot 0 takes what lies before the first segment, and the last slot what lies after the last.
    rows = expand(arange(data.shape[axis]), data.shape[: axis + 1])
    slots = reshape(searchsorted(offsets, rows, right=True), [*rows.shape, *trailing])
    reduction, neutral = _SEGMENT_REDUCTIONS[reduce]
    data = data.to(torch.float64) if reduction == "add" else data
    start = full(
        replaced(data.shape, axis, count + 2), neutral if initial is None else initial, data.dtype
    )
    totals = narrow(
        scatter(start, expand(slots, data.shape), data, axis, reduction), axis, 1, count
    )
    if reduce != "mean":
        return totals
    sizes = narrow(offsets, -1, 1, count) - narrow(offsets, -1, 0, count)
    sizes = sizes if initial is None else op.Max(sizes, 1)
    return totals / reshape(sizes, [*sizes.shape, *trailing]).to(totals.dtype)
