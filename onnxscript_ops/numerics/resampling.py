"""Resizing one axis as PyTorch does: which elements each result draws on, and how much."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    ceil_div,
    constant,
    op,
    product,
    reduce_max,
    reduce_sum,
    replaced,
    reshape,
    size_max,
    size_min,
    squeeze,
    take,
    where,
)


@dataclasses.dataclass(frozen=True)
class Filter:
    """A weight as a function of distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]
    #: Where the taps' weights are polynomials in the point's fraction: a row for each power.
    polynomials: Sequence[Sequence[float]] = ()


def _cubic(a: float) -> Filter:
    """Keys' cubic convolution kernel."""

    def weight(d: Tensor) -> Tensor:
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
        return where(d < 1, near, where(d < 2, far, 0))

    taps = ((0, 1, 0, 0), (a, 0, -a, 0), (-2 * a, -a - 3, 2 * a + 3, a), (a, a + 2, -a - 2, -a))
    return Filter(2, weight, taps)


def _lanczos(d: Tensor) -> Tensor:
    angle = d * math.pi
    lobes = op.Sin(angle) / angle * op.Sin(angle / 3) / (angle / 3)
    return where(d == 0, 1, where(d < 3, lobes, 0))


TRIANGLE = Filter(1, lambda d: where(d < 1, 1 - d, 0))
CUBIC = _cubic(-0.75)
CATMULL_ROM = _cubic(-0.5)
LANCZOS = Filter(3, _lanczos)


@dataclasses.dataclass(frozen=True)
class Axis:
    """`length` elements become `count`. A scale factor, if given, overrides their ratio."""

    length: Dim
    count: Dim
    factor: float | None = None
    align_corners: bool = False

    def step(self, dtype: torch.dtype) -> Tensor:
        """How far apart the results lie, in elements of the source."""
        if self.align_corners:
            gaps = size_max(self.count - 1, 1)
            extent = (self.length - 1) * size_min(self.count - 1, 1)  # 0 for a single result
            return constant(extent, dtype) / constant(gaps, dtype)
        if self.factor:
            return constant(1 / self.factor, dtype)
        return constant(self.length, dtype) / constant(self.count, dtype)

    def step_unless_kept(self, dtype: torch.dtype) -> Tensor:
        """The step, or 1 if the size does not change, whatever the factor."""
        if not self.factor or self.align_corners:
            return self.step(dtype)
        return where(constant(self.length) == self.count, 1, self.step(dtype))

    def numbers(self, dtype: torch.dtype) -> Tensor:
        return arange(self.count).to(dtype)


def clamped(index: Tensor, last: Dim | Tensor) -> Tensor:
    return op.Max(op.Min(index, last), 0)


def nearest(axis: Axis, offset: float, step: Tensor) -> Tensor:
    """For each result, the index of its source."""
    source = ((axis.numbers(step.dtype) + offset) * step).to(torch.float32)
    return clamped(source.to(torch.int64), axis.length - 1)


def neighbours(source: Tensor, kind: Filter) -> tuple[Tensor, Tensor]:
    """The whole coordinates round `source`, as floats, and their weights, on a new last axis."""
    point = source[..., None]
    floor = op.Floor(point)
    offsets = constant(list(range(1 - kind.radius, kind.radius + 1)), source.dtype)
    if not kind.polynomials:
        return floor + offsets, kind.weight(abs(point - floor - offsets))
    powers = (point - floor) ** constant(list(range(len(kind.polynomials))), source.dtype)
    return floor + offsets, powers @ constant(kind.polynomials, source.dtype)


def interpolating(axis: Axis, kind: Filter, step: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and weights as (result, tap), for a filter of fixed width."""
    numbers = axis.numbers(step.dtype)
    source = numbers * step if axis.align_corners else (numbers + 0.5) * step - 0.5
    if kind is TRIANGLE:
        source = where(source < 0, 0, source)
    index, weights = neighbours(source, kind)
    return clamped(index.to(torch.int64), axis.length - 1), weights


def antialiasing(axis: Axis, kind: Filter, step: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and weights as (result, tap), for a filter that widens as the image shrinks."""
    stretch = where(step < 1, 1, step)
    centre, reach = (axis.numbers(step.dtype)[:, None] + 0.5) * step, stretch * kind.radius
    start = clamped((centre - reach + 0.5).to(torch.int64), axis.length - 1)
    stop = clamped((centre + reach + 0.5).to(torch.int64), axis.length)
    index = start + arange(_widest(axis, kind))
    distance = abs(index.to(step.dtype) - centre + 0.5) / stretch
    weights = where(index < stop, kind.weight(distance), 0)
    total = reduce_sum(weights, 1, keepdim=True)
    return where(index < stop, index, start), weights / where(total == 0, 1, total)


def _widest(axis: Axis, kind: Filter) -> Dim:
    """The most taps that any result has."""
    length, count, width = axis.length, axis.count, 2 * kind.radius
    if axis.align_corners:
        length, count = length - 1, size_max(count - 1, 1)
    elif axis.factor:
        return math.ceil(width * max(1 / axis.factor, 1)) + 1
    return size_max(ceil_div(width * length, count), width) + 1


def blend(x: Tensor, axis: int, index: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of slices of `x`. Only the taps are read, so a NaN does not spread."""
    before, length, after = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    if after == 1:  # gathering rows is much faster than gathering their elements
        taps = take(reshape(x, [before, length]).mT, index, 0)
        y = squeeze(weights[:, None] @ taps, 1).mT
    else:
        y = weights[:, None] @ take(reshape(x, [before, length, after]), index, 1)
    return reshape(y, replaced(x.shape, axis, index.shape[0]))


def merged(index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Taps that the border has moved onto one element, as one. Also gives the running sums."""
    order = arange(index.shape[1])
    same = index[:, :, None] == index[:, None, :]
    running = reduce_sum(where(same & (order <= order[:, None]), weights[:, None, :], 0), 2)
    followers = reduce_sum((same & (order > order[:, None])).to(weights.dtype), 2)
    return where(followers > 0, 0, running), running


def blend_bytes(x: Tensor, axis: int, index: Tensor, weights: Tensor, largest: Tensor) -> Tensor:
    """`blend` in the 16-bit fixed point that PyTorch uses for uint8, held exactly in float64."""
    units = constant([2.0**bits for bits in range(23)], torch.float64)
    unit = reduce_max(where(reduce_max(largest) * units + 0.5 < 1 << 15, units, 1))
    rounded = op.Sign(weights) * op.Floor(abs(weights) * unit + 0.5)
    total = blend(x.to(torch.float64), axis, index, rounded)
    return op.Clip(op.Floor(total / unit + 0.5), 0.0, 255.0).to(torch.uint8)
