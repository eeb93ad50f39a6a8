"""Convolution and pooling where the opset or the runtime has no sound kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    extremes,
    full,
    kernel,
    permute,
    product,
    reduce_max,
    reduce_mean,
    reshape,
)
from onnxscript_ops.numerics import interpolation, sliding
from onnxscript_ops.targets.lowering import way_round


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + reshape(bias, [*bias.shape] + [1] * (y.ndim - 2))


def _interleaved(x: Tensor, rank: int) -> Tensor:
    """From (N, C, *kernel, *windows) to the order of `sliding.taps`."""
    return permute(x, [0, 1, *(2 + axis + half for axis in range(rank) for half in (0, rank))])


@way_round("Conv")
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
    return _biased(reshape(y, [batch, filters, *counts]), bias)


@way_round("ConvTranspose")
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
    return _biased(sliding.overlap_add(taps, windows, lengths), bias)


@way_round("Col2Im")
def col2im_by_gathering(x: Tensor, image: Tensor, block: Tensor, **settings: Any) -> Any:
    if image.entries is None or block.entries is None:
        return NotImplemented
    sizes: Sequence[Dim] = block.entries
    windows = sliding.from_attributes(sizes, **settings)
    counts = [window.count(length) for window, length in zip(windows, image.entries)]
    taps = reshape(x, [x.shape[0], x.shape[1] // product(sizes), *sizes, *counts])
    return sliding.overlap_add(_interleaved(taps, len(sizes)), windows, image.entries)


@way_round("AveragePool")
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


@way_round("GlobalAveragePool")
def global_average_pool_as_mean(x: Tensor) -> Tensor:
    return reduce_mean(x, range(2, x.ndim), keepdim=True)


@way_round("MaxPool", torch.int64)
def max_pool_as_reduction(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **settings: Any
) -> Any:
    if ceil_mode or "storage_order" in settings:
        return NotImplemented
    windows = sliding.from_attributes(kernel_shape, **settings)
    taps = sliding.taps(x, windows, extremes(x.dtype)[0])
    return reduce_max(taps, sliding.tap_axes(len(windows)))


@way_round("MaxPool", torch.float32)
def max_pool_down_to_minus_infinity(x: Tensor, **settings: Any) -> Any:
    """The kernel starts from the lowest finite number. Doubled, that one alone overflows."""
    if "storage_order" in settings:  # indices are wanted, which another kernel computes
        return kernel("MaxPool", x, **settings, outputs=2)
    if x.made_by("Relu") or x.made_by("DequantizeLinear"):
        return kernel("MaxPool", x, **settings)
    return kernel("MaxPool", x * 0.5, **settings) * 2


@way_round("GridSample")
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
