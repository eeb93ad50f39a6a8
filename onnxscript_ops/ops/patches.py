"""Cutting images into patches and putting them together, and moving pixels among channels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    concat,
    full,
    move_axis,
    narrow,
    op,
    product,
    reshape,
    take,
    transpose,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.sliding import per_axis
from onnxscript_ops.registry import PARTWISE, RESULT, aten, implements

Sizes = Sequence[int]


@implements(aten.im2col.default, complex=PARTWISE)
def im2col(x: Tensor, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    """Columns are shifted once for each tap across; after that, only whole rows are moved."""
    windows = sliding.windows_of(per_axis(kernel_size, 2), stride, padding, dilation)
    rows, columns = sliding.counts(x, windows)
    x, (down, across) = sliding.padded(x, windows)
    *batch, channels, height, _ = x.shape
    shifts = range(0, across.span, across.dilation)
    shifted = concat([narrow(x, -1, shift, columns, across.stride) for shift in shifts], -2)
    starts = arange(down.size)[:, None] * down.dilation + arange(across.size) * height
    patches = take(shifted, starts[..., None] + arange(rows) * down.stride, -2)
    return reshape(patches, [*batch, channels * down.size * across.size, rows * columns])


@implements(aten.col2im.default, compute=RESULT, complex=PARTWISE)
def col2im(
    x: Tensor,
    output_size: Sequence[Dim],
    kernel_size: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> Tensor:
    sizes, image = per_axis(kernel_size, 2), per_axis(output_size, 2)
    settings = sliding.attributes(sliding.windows_of(sizes, stride, padding, dilation))
    columns = x if x.ndim == 3 else x[None]
    planes = [x.shape[-2] // product(sizes), *image]
    if x.dtype == torch.bool:
        columns = columns.to(torch.float32)
    y = op.Col2Im(columns, image, sizes, **settings, shape=[columns.shape[0], *planes])
    return reshape(y, [*x.shape[:-2], *planes])


# Runtimes move one axis at a time quickly, and several at once slowly: hence two steps each way.


@implements(aten.pixel_shuffle.default, complex=PARTWISE)
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    r, (*batch, channels, height, width) = upscale_factor, x.shape
    shape = [*batch, channels // (r * r), height * r, width * r]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    planes = product(shape[:-2])
    rows = move_axis(reshape(x, [planes, r, r * height, width]), 1, 2)
    return reshape(reshape(rows, [planes, r, height * r * width]).mT, shape)


@implements(aten.pixel_unshuffle.default, complex=PARTWISE)
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    r, (*batch, channels, height, width) = downscale_factor, x.shape
    height, width = height // r, width // r
    shape = [*batch, channels * r * r, height, width]
    if 0 in shape:
        return full(shape, 0, x.dtype)
    planes = product(x.shape[:-2])
    columns = reshape(x, [planes, height * r * width, r]).mT
    return reshape(move_axis(reshape(columns, [planes, r * height, r, width]), 2, 1), shape)


@implements(aten.channel_shuffle.default, aten.native_channel_shuffle.default, complex=PARTWISE)
def channel_shuffle(x: Tensor, groups: Dim) -> Tensor:
    if 0 in x.shape:
        return x
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return reshape(transpose(grouped, 1, 2), x.shape)
