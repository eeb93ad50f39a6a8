"""Convolution and pooling where the opset or the runtime has no sound kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    extremes,
    flatten,
    full,
    op,
    opset,
    permute,
    positions,
    product,
    reduce_max,
    reduce_mean,
    reshape,
    take,
)
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics import interpolation, sliding
from onnxscript_ops.numerics.contraction import biased
from onnxscript_ops.numerics.resampling import TRIANGLE, neighbours


def _interleaved(x: Tensor, rank: int) -> Tensor:
    """`x`, of shape (N, C, *kernel, *windows), in the order of `sliding.taps`."""
    return permute(x, [0, 1, *(2 + axis + half for axis in range(rank) for half in (0, rank))])


@workaround("Conv")
def conv_as_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **settings: Any,
) -> Tensor:
    filters, *member = weight.shape
    windows = sliding.from_attributes(member[1:], **settings)
    batch, counts, taps = x.shape[0], sliding.counts(x, windows), sliding.taps(x, windows)
    taps = permute(taps, [0, 1, *range(2, taps.ndim, 2), *range(3, taps.ndim, 2)])
    columns = reshape(taps, [batch, group, product(member), product(counts)])
    y = reshape(weight, [group, filters // group, product(member)]) @ columns
    return biased(reshape(y, [batch, filters, *counts]), bias)


@workaround("ConvTranspose")
def conv_transpose_as_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Sequence[int] | None = None,
    **settings: Any,
) -> Tensor:
    (batch, channels, *counts), (_, filters, *sizes) = x.shape, weight.shape
    windows = sliding.from_attributes(sizes, **settings)
    rows = reshape(weight, [group, channels // group, filters * product(sizes)]).mT
    taps = rows @ reshape(x, [batch, group, channels // group, product(counts)])
    taps = _interleaved(reshape(taps, [batch, group * filters, *sizes, *counts]), len(sizes))
    extra = output_padding or [0] * len(sizes)
    lengths = [w.covered(count) + more for w, count, more in zip(windows, counts, extra)]
    return biased(sliding.overlap_add(taps, windows, lengths), bias)


@workaround("Col2Im")
def col2im_by_gathering(x: Tensor, image: Tensor, block: Tensor, **settings: Any) -> Any:
    if image.entries is None or block.entries is None:
        return NotImplemented
    sizes: Sequence[Dim] = block.entries
    windows = sliding.from_attributes(sizes, **settings)
    counts = [window.count(length) for window, length in zip(windows, image.entries)]
    taps = reshape(x, [x.shape[0], x.shape[1] // product(sizes), *sizes, *counts])
    return sliding.overlap_add(_interleaved(taps, len(sizes)), windows, image.entries)


@workaround("AveragePool")
def average_pool_as_sums(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    **settings: Any,
) -> Any:
    if ceil_mode:
        return NotImplemented
    windows = sliding.from_attributes(kernel_shape, **settings)
    if count_include_pad or not any(window.before or window.after for window in windows):
        return sliding.window_sums(x, windows) / product(kernel_shape)
    ones = full(x.shape[2:], 1, x.dtype)
    return sliding.window_sums(x, windows) / sliding.window_sums(ones, windows)


@workaround("AveragePool", torch.float16, torch.float32)
def average_pool_apart_from_padding(x: Tensor, **settings: Any) -> Tensor:
    """AveragePool between two negations, which keep the optimizer from folding a Pad into it."""
    source = x.ir.producer()
    if source is None or source.op_type not in ("Pad", "Cast"):
        return kernel("AveragePool", x, **settings)
    return -kernel("AveragePool", -x, **settings)


@workaround("GlobalAveragePool")
def global_average_pool_as_mean(x: Tensor) -> Tensor:
    return reduce_mean(x, range(2, x.ndim), keepdim=True)


@workaround("MaxPool")
@workaround("MaxPool", torch.int64)
def max_pool_as_reduction(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **settings: Any
) -> Any:
    if ceil_mode:
        return NotImplemented
    windows = sliding.from_attributes(kernel_shape, **settings)
    taps = sliding.taps(x, windows, extremes(x.dtype)[0])
    return reduce_max(taps, sliding.tap_axes(len(windows)))


@workaround("MaxPool", torch.float16, torch.float32, torch.float64, torch.int8, torch.uint8)
def max_pool_without_indices(x: Tensor, **settings: Any) -> Tensor:
    """The MaxPool kernel, where only its indices are faulty. Translations find those otherwise."""
    return kernel("MaxPool", x, **settings)


@workaround("GridSample", torch.float32, torch.float64)
def grid_sample_within_reach(x: Tensor, grid: Tensor, **settings: Any) -> Any:
    """GridSample. The kernel misplaces huge coordinates, and rounds before it reflects."""
    reflects = settings.get("padding_mode") == "reflection"
    first_opset = 16 if (x.ndim, x.dtype, grid.dtype) == (4, torch.float32, torch.float32) else 20
    if opset() < first_opset or (reflects and settings.get("mode") == "nearest"):
        return grid_sample_by_gathering(x, grid, **settings)
    # From 8 on, every tap lies beyond the border, however small the image is.
    return kernel("GridSample", x, grid if reflects else op.Clip(grid, -8, 8), **settings)


@workaround("GridSample")
def grid_sample_by_gathering(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = mode.removeprefix("bi")
    return interpolation.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))


@workaround("DeformConv")
def deform_conv_by_gathering(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Any = None,
    **settings: Any,
) -> Tensor:
    (batch, channels, *lengths), (filters, _, *sizes) = x.shape, weight.shape
    counts, rank, images = offset.shape[2:], len(sizes), batch * offset_group
    frame, shifts = [*sizes, *counts], reshape(offset, [images, *sizes, rank, *counts])
    taps = []
    for axis, window in enumerate(sliding.from_attributes(sizes, **settings)):
        start = positions(frame, rank + axis) * window.stride - window.before
        regular = (start + positions(frame, axis) * window.dilation).to(x.dtype)
        taps.append(neighbours(flatten(take(shifts, axis, 1 + rank) + regular, 1), TRIANGLE))
    found = interpolation.read(reshape(x, [images, channels // offset_group, *lengths]), taps)
    if mask is not None:
        found = found * reshape(mask, [images, 1, product(frame)])
    member = product(weight.shape[1:])
    columns = reshape(found, [batch, group, member, product(counts)])
    y = reshape(weight, [group, filters // group, member]) @ columns
    return biased(reshape(y, [batch, filters, *counts]), bias)
