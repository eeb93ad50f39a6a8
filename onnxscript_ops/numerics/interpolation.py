"""Reading an image or a volume between its pixels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    constant,
    flatten,
    move_axis,
    op,
    pad,
    product,
    reshape,
    squeeze,
    take,
    where,
)
from onnxscript_ops.numerics.resampling import CUBIC, TRIANGLE, neighbours

#: Whole coordinates, as floats, and their weights, each as (batch, point, tap).
Taps = tuple[Tensor, Tensor]


def read(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Weighted sums as (batch, channel, point), from the taps of each axis. Outside `x` is 0."""
    batch, channels, *lengths = x.shape
    place, weights = arange(batch)[:, None, None], constant([[[1]]], x.dtype)
    inside = constant([[[True]]])
    for (whole, weight), length in zip(taps, lengths, strict=True):
        valid = (whole >= 0) & (whole < length)
        index = where(valid, whole, 0).to(torch.int64)
        place = flatten(place[..., None] * length + index[:, :, None], 2)
        inside = flatten(inside[..., None] & valid[:, :, None], 2)
        weights = flatten(weights[..., None] * weight[:, :, None], 2)
    pixels = reshape(move_axis(x, 1, -1), [batch * product(lengths), channels])
    found = take(pad(pixels, {0: (0, 1)}), where(inside, place, -1), 0)
    return squeeze(weights[:, :, None] @ found, 2).mT


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """ONNX's GridSample, with PyTorch's reading of what the standard leaves open."""
    points = flatten(grid, 1, -2)
    taps = [
        _taps(points[..., -1 - axis], length, mode, padding, align_corners)
        for axis, length in enumerate(x.shape[2:])
    ]
    return reshape(read(x, taps), [*x.shape[:2], *grid.shape[1:-1]])


def _taps(unit: Tensor, length: Dim, mode: str, padding: str, align_corners: bool) -> Taps:
    size = constant(length, unit.dtype)
    source = (unit + 1) * ((size - 1) / 2) if align_corners else (unit + 1) * (size / 2) - 0.5
    if mode == "cubic":  # each tap is brought inside, not the point itself
        whole, weights = neighbours(source, CUBIC)
        return _brought_inside(whole, size, padding, align_corners), weights
    source = _brought_inside(source, size, padding, align_corners)
    if mode == "nearest":
        return op.Round(source)[..., None], constant([[[1]]], unit.dtype)
    return neighbours(source, TRIANGLE)


def _brought_inside(source: Tensor, size: Tensor, padding: str, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return source
    if padding == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = abs(source - low)
        phase = distance - op.Floor(distance / (2 * span)) * (2 * span)
        source = where(phase < span, phase, 2 * span - phase) + low
    return where(source > 0, where(source < size - 1, source, size - 1), 0)
