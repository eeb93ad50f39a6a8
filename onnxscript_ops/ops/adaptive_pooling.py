"""Pooling to a given output size: adaptive and fractional."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    ceil_div,
    constant,
    flatten,
    full,
    is_static,
    isnan,
    narrow,
    op,
    pad,
    product,
    reduce_max,
    reduce_mean,
    reduce_sum,
    reshape,
    size_max,
    size_min,
    take_along,
    unsqueeze,
    where,
    wide,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.ordering import amax
from onnxscript_ops.numerics.pooling import pool, window_maxima
from onnxscript_ops.numerics.sliding import Window, per_axis, select
from onnxscript_ops.ops.pooling import by_rank
from onnxscript_ops.registry import WIDE, AsIs, aten, implements


def _bounds(length: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    """Where each of `count` windows starts and stops."""
    scaled = arange(count) * length
    return scaled / count, (scaled + (length + count - 1)) / count


def _static_bounds(length: Dim, count: Dim) -> list[tuple[Dim, Dim]]:
    return [(i * length // count, ceil_div((i + 1) * length, count)) for i in range(count)]


def _longest(length: Dim, count: Dim) -> Dim:
    """The length of the longest window."""
    if is_static(length, count):
        return max(stop - start for start, stop in _static_bounds(length, count))
    return size_min(ceil_div(length, count) + 1, length) if count != 1 else length


def _regular(lengths: Sequence[Dim], counts: Sequence[Dim]) -> list[Window] | None:
    """The windows, if they are known to have one size and one stride."""
    if not is_static(*lengths, *counts):
        return None
    windows = []
    for length, count in zip(lengths, counts):
        bounds = _static_bounds(length, count)
        size, stride = bounds[0][1], int(bounds[1][0]) if count > 1 else 1
        if not stride or bounds != [(i * stride, i * stride + size) for i in range(count)]:
            return None
        windows.append(Window(size, stride))
    return windows


def _members(length: Dim, count: Dim, filler: int | None = None) -> Tensor:
    """Indices as (member, window). A short window repeats its last one, or is filled."""
    start, stop = _bounds(length, count)
    index = arange(_longest(length, count))[:, None] + start
    return where(index < stop, index, stop - 1 if filler is None else filler)


@by_rank(None, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
@by_rank(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[Dim], *, rank: int) -> Tensor:
    lengths, counts = x.shape[-rank:], per_axis(output_size, rank)
    shape = [*x.shape[:-rank], *counts]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    if list(lengths) == counts:
        return x
    if counts == [1] * rank:
        if x.ndim == rank + 2 and 0 not in lengths:
            return op.GlobalAveragePool(x, shape=shape)
        return reduce_mean(x.to(wide(x.dtype)), range(-rank, 0), keepdim=True)
    if windows := _regular(lengths, counts):
        return pool("AveragePool", x, windows)
    x = x.to(wide(x.dtype))
    for axis, count in enumerate(counts, x.ndim - rank):
        x = _means_along(x, axis, count)
    return x


def _means_along(x: Tensor, axis: int, count: Dim) -> Tensor:
    length = x.shape[axis]
    if length == count:
        return x
    if count == 1:
        return reduce_mean(x, axis, keepdim=True)
    members = select(pad(x, {axis: (0, 1)}), _members(length, count, filler=-1), axis)
    return reduce_sum(members, axis) / _sizes(length, count, x, axis)


def _sizes(length: Dim, count: Dim, like: Tensor, axis: int) -> Tensor:
    start, stop = _bounds(length, count)
    return reshape((stop - start).to(like.dtype), [count] + [1] * (like.ndim - axis - 1))


@implements(aten._adaptive_avg_pool2d_backward.default, compute=WIDE)
def adaptive_avg_pool2d_backward(grad_output: Tensor, x: AsIs) -> Tensor:
    y = grad_output
    for axis in (y.ndim - 2, y.ndim - 1):
        # The windows that hold an element are found as the elements of a window are.
        length, count = x.shape[axis], y.shape[axis]
        shares = pad(y / _sizes(length, count, y, axis), {axis: (0, 1)})
        y = reduce_sum(select(shares, _members(count, length, filler=-1), axis), axis)
    return y


@by_rank(
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
)
def adaptive_max_pool(x: Tensor, output_size: Sequence[Dim], *, rank: int) -> tuple[Tensor, Tensor]:
    lengths, counts = x.shape[-rank:], per_axis(output_size, rank)
    shape = [*x.shape[:-rank], *counts]
    if 0 in shape:
        return full(shape, 0, x.dtype), full(shape, 0, torch.int64)
    members, places = x, sliding.numbered(lengths)
    for axis, (length, count) in enumerate(zip(lengths, counts), -rank):
        if count == 1:
            members, places = unsqueeze(members, axis), unsqueeze(places, axis)
        else:
            index = _members(length, count)
            members, places = select(members, index, axis), select(places, index, axis)
    axes = sliding.tap_axes(rank)
    windows = None if counts == [1] * rank else _regular(lengths, counts)
    maxima = window_maxima(x, windows=windows) if windows else amax(members, axes, False)
    return maxima, _places_of(maxima, members, places, axes, product(lengths))


def _places_of(
    maxima: Tensor, members: Tensor, places: Tensor, axes: Sequence[int], total: Dim
) -> Tensor:
    """Each window's first maximum, or else its last NaN."""
    first = sliding.first_place(members == unsqueeze(maxima, *axes), places, axes, total)
    return where(isnan(maxima), reduce_max(where(isnan(members), places, 0), axes), first)


@by_rank(None, aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    output_size: Sequence[Dim],
    random_samples: Tensor,
    *,
    rank: int,
) -> tuple[Tensor, Tensor]:
    batch, lengths = x.shape[:-rank], x.shape[-rank:]
    samples = narrow(random_samples, 0, 0, batch[0]) if len(batch) == 2 else random_samples[0]
    places = constant(0)
    settings = zip(lengths, per_axis(kernel_size, rank), per_axis(output_size, rank))
    for axis, (length, size, count) in enumerate(settings):
        # In two dimensions, PyTorch's first sample is that of the width.
        sample = narrow(samples, -1, 1 - axis if rank == 2 else axis, 1)
        index = _random_starts(sample, length - size, count)[..., None, :] + arange(size)[:, None]
        spread = [*batch, *[1, 1] * axis, size, count, *[1, 1] * (rank - axis - 1)]
        places = places * length + reshape(index, spread)
    picked = take_along(flatten(x, -rank), flatten(places, len(batch)), -1)
    members, axes = reshape(picked, places.shape), sliding.tap_axes(rank)
    maxima = amax(members, axes, False)
    return maxima, _places_of(maxima, members, places, axes, product(lengths))


def _random_starts(sample: Tensor, last: Dim, count: Dim) -> Tensor:
    """Graham's pseudo-random sequence. It is rounded in the sample's dtype, as PyTorch's is."""
    step = constant(last, sample.dtype) / constant(size_max(count - 1, 1), sample.dtype)
    number = arange(count)
    starts = ((number.to(sample.dtype) + sample) * step).to(torch.int64)
    return where(number == count - 1, last, starts - (sample * step).to(torch.int64))
