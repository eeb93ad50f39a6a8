"""Sorting, and the statistics that are read off a sorted axis."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Dim,
    Scalar,
    Tensor,
    concat,
    constant,
    expand,
    flatten,
    isnan,
    narrow,
    op,
    pad,
    positions,
    reduce_any,
    reduce_sum,
    reshape,
    size_max,
    squeeze,
    take_along,
    transpose,
    where,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.accumulation import as_rows, reduced_shape, running
from onnxscript_ops.numerics.facts import may_hold_nan
from onnxscript_ops.registry import AsIs, aten, implements

Ranked = tuple[Tensor, Tensor]  #: values, and where they stood


@implements(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> Ranked:
    return ordering.sort(x, dim, descending)


@implements(aten.argsort.default, aten.argsort.stable)
def argsort(x: Tensor, dim: int, descending: bool, stable: bool = False) -> Tensor:
    return ordering.sort(x, dim, descending)[1]


@implements(aten.msort.default)
def msort(x: Tensor) -> Tensor:
    return ordering.sort(x, 0)[0]


@implements(aten.topk.default)
def topk(x: Tensor, k: Dim, dim: int, largest: bool, sorted: bool) -> Ranked:
    return ordering.top(x, k, dim, largest)


def _at_rank(ranked: Ranked, rank: Dim | Tensor, dim: int, keepdim: bool) -> Ranked:
    """One element of each sorted row: at one rank for all of them, or at a rank for each."""
    values, order = (
        take_along(x, rank, dim) if isinstance(rank, Tensor) else narrow(x, dim, rank, 1)
        for x in ranked
    )
    return (values, order) if keepdim else (squeeze(values, dim), squeeze(order, dim))


@implements(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Dim, dim: int, keepdim: bool) -> Ranked:
    ranked = ordering.top(x, k, dim, descending=False)
    return _at_rank(ranked, k - 1, dim, keepdim) if x.ndim else ranked


def _count_numbers(x: Tensor, dim: int) -> Tensor:
    return reduce_sum((~isnan(x)).to(torch.int64), dim, True)


@implements(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool) -> Ranked:
    """The lower of two middle values, or else the first NaN."""
    if x.ndim == 0 or not may_hold_nan(x):
        return kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    length = x.shape[dim]
    # Rows with a NaN are answered apart, so it does not matter what takes its place.
    ranked = ordering.top_of_numbers(where(isnan(x), 0, x), (length + 1) // 2, dim, False)
    middle, position = _at_rank(ranked, (length + 1) // 2 - 1, dim, keepdim)
    spoilt = reduce_any(isnan(x), dim, keepdim)
    first_nan = ordering.argmax(isnan(x), dim, keepdim)
    return where(spoilt, torch.nan, middle), where(spoilt, first_nan, position)


@implements(aten.nanmedian.dim)
def nanmedian_along(x: Tensor, dim: int, keepdim: bool) -> Ranked:
    if x.ndim == 0 or not may_hold_nan(x):
        return median_along(x, dim, keepdim)
    count = _count_numbers(x, dim)
    rank = (where(count == 0, x.shape[dim], count) - 1) / 2
    return _at_rank(ordering.sort(x, dim), rank, dim, keepdim)


def _all_elements(x: Tensor) -> Tensor:
    """`x` as a vector. An empty tensor gives one NaN, which is what its median is."""
    missing = size_max(1 - x.numel, 0)
    if x.is_float:
        return pad(flatten(x), {0: (0, missing)}, torch.nan)
    # PyTorch casts that NaN, which x86 turns into the lowest int64 or int32.
    lowest = torch.iinfo(x.dtype).min if x.dtype.itemsize >= 4 else 0
    return pad(flatten(x), {0: (0, missing)}, lowest)


@implements(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(_all_elements(x), 0, False)[0]


@implements(aten.nanmedian.default)
def nanmedian(x: Tensor) -> Tensor:
    return nanmedian_along(_all_elements(x), 0, False)[0]


@implements(aten.mode.default)
def mode(x: Tensor, dim: int, keepdim: bool) -> Ranked:
    """The least of the most frequent values, at its last position."""
    values, order = ordering.sort(x, dim)
    if x.ndim == 0:
        return values, order
    length, place = x.shape[dim], positions(x.shape, dim)
    previous = concat([narrow(values, dim, 0, 1), narrow(values, dim, 0, length - 1)], dim)
    starts = where(values == previous, 0, expand(place, x.shape))
    start_of_run = running(op.Max, starts, dim)
    return _at_rank((values, order), ordering.argmax(place - start_of_run, dim, True), dim, keepdim)


def _interpolate(rows: Tensor, rank: Tensor, interpolation: str) -> Tensor:
    def at(whole_rank: Tensor) -> Tensor:
        return take_along(rows, whole_rank.to(torch.int64), 1)

    rounding = {"lower": op.Floor, "higher": op.Ceil, "nearest": op.Round}
    if interpolation in rounding:
        return at(rounding[interpolation](rank))
    below, above = at(op.Floor(rank)), at(op.Ceil(rank))
    if interpolation == "midpoint":
        return above - (above - below) * 0.5
    weight, gap = (rank - op.Floor(rank)).to(rows.dtype), above - below
    return where(weight < 0.5, below + gap * weight, above - gap * (1 - weight))


def _quantile(
    x: Tensor, q: Scalar, dim: int | None, keepdim: bool, interpolation: str, skip_nan: bool
) -> Tensor:
    q = constant(q, x.dtype)
    rows, _ = ordering.sort(as_rows(x, dim), 1)
    count, length = _count_numbers(rows, 1), rows.shape[1]
    rank = reshape(q, [1, q.numel]) * op.Max(count - 1, 0).to(x.dtype)
    if not skip_nan:  # NaN is sorted last
        rank = where(count < length, (length - 1), rank)
    picked = transpose(_interpolate(rows, rank, interpolation), 0, 1)
    return reshape(picked, [*q.shape, *reduced_shape(x.shape, dim, keepdim)])


@implements(aten.quantile.default, aten.quantile.scalar)
def quantile(x: Tensor, q: AsIs, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    return _quantile(x, q, dim, keepdim, interpolation, skip_nan=False)


@implements(aten.nanquantile.default, aten.nanquantile.scalar)
def nanquantile(x: Tensor, q: AsIs, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    return _quantile(x, q, dim, keepdim, interpolation, skip_nan=True)
