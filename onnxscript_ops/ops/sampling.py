"""Sampling an image at given points, and the points that an affine map gives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Dim,
    Tensor,
    broadcast,
    constant,
    full,
    op,
    positions,
    product,
    reshape,
    size_max,
    stack,
)
from onnxscript_ops.registry import WIDE, aten, implements

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


@implements(
    aten.grid_sampler.default,
    aten.grid_sampler_2d.default,
    aten.grid_sampler_3d.default,
    compute=WIDE,
)
def grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    shape = [*x.shape[:2], *grid.shape[1:-1]]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    return op.GridSample(
        x, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners), shape=shape
    )


@implements(aten.affine_grid_generator.default, compute=WIDE)
def affine_grid_generator(theta: Tensor, size: Sequence[Dim], align_corners: bool) -> Tensor:
    if not theta.is_float:
        raise Refusal("theta", "it holds integers", "cast it to a floating dtype")
    lengths = size[2:]
    rank = len(lengths)
    units = [_units(lengths, axis, align_corners, theta.dtype) for axis in reversed(range(rank))]
    points = stack(broadcast(*units, constant(1, theta.dtype)), -1)
    mapped = reshape(points, [product(lengths), rank + 1]) @ theta.mT
    return reshape(mapped, [theta.shape[0], *lengths, rank])


def _units(lengths: Sequence[Dim], axis: int, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """The pixels' centres, on a scale from -1 to 1."""
    length = lengths[axis]
    doubled = (2 * positions(lengths, axis) - (length - 1)).to(dtype)
    return doubled / (size_max(length - 1, 1) if align_corners else length)
