"""Convolution and transposed convolution, in one to three dimensions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    bilinear,
    checks,
    flatten,
    full,
    is_static,
    narrow,
    non_negative,
    op,
    pad,
    permute,
    reduce_sum,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.contraction import biased
from onnxscript_ops.numerics.sliding import Window, per_axis
from onnxscript_ops.registry import NATIVE, RESULT, aten, implements

Sizes = Sequence[Dim]


@implements(
    *(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
    aten._convolution_mode.default,
    compute=RESULT,
    complex=NATIVE,
)
def conv(
    x: Numeric,
    weight: Numeric,
    bias: Numeric | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Numeric:
    widths = 0 if isinstance(padding, str) else padding
    windows = sliding.windows_of(weight.shape[2:], stride, widths, dilation)
    if padding == "same":
        windows = [
            dataclasses.replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in windows
        ]
    return _layer(lambda x, w, b: _forward(x, w, b, windows, groups), x, weight, bias)


@implements(
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
    compute=RESULT,
    complex=NATIVE,
)
def conv_transpose(
    x: Numeric,
    weight: Numeric,
    bias: Numeric | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Numeric:
    windows = sliding.windows_of(weight.shape[2:], stride, padding, dilation)
    extra = per_axis(output_padding, len(windows))
    return _layer(lambda x, w, b: _transposed(x, w, b, windows, extra, groups), x, weight, bias)


@implements(aten.convolution.default, aten._convolution.default, compute=RESULT, complex=NATIVE)
def convolution(
    x: Numeric,
    weight: Numeric,
    bias: Numeric | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    # These three only choose among cuDNN's algorithms.
    benchmark: bool = False,
    deterministic: bool = False,
    allow_tf32: bool = False,
) -> Numeric:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _layer(
    real: Callable[[Tensor, Tensor, Any], Tensor], x: Numeric, weight: Numeric, bias: Numeric | None
) -> Numeric:
    """Apply a real, batched convolution to operands that may be neither."""
    if x.ndim < weight.ndim:
        return squeeze(_layer(real, unsqueeze(x, 0), weight, bias), 0)
    if not isinstance(x, Complex):
        return real(x, weight, bias)
    return biased(bilinear(lambda a, b: real(a, b, None), x, weight), bias)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int
) -> Tensor:
    shape = [x.shape[0], weight.shape[0], *sliding.counts(x, windows)]
    if 0 in x.shape:
        return biased(full(shape, 0, x.dtype), bias)
    if not all(is_static(w.before, w.after) for w in windows):
        x, windows = sliding.padded(x, windows)
    return op.Conv(x, weight, bias, **_attributes(windows, groups), shape=shape)


def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: list[Window], extra: Sizes, groups: int
) -> Tensor:
    lengths = [w.covered(count) + more for w, count, more in zip(windows, x.shape[2:], extra)]
    shape = [x.shape[0], weight.shape[1] * groups, *lengths]
    if 0 in x.shape:
        return biased(full(shape, 0, x.dtype), bias)
    if all(map(_fits_attributes, windows, x.shape[2:], extra)):
        settings = _attributes(windows, groups)
        return op.ConvTranspose(x, weight, bias, **settings, output_padding=extra, shape=shape)
    # The attributes cannot say it, so the whole result is computed, extended and cropped.
    whole = [dataclasses.replace(w, before=0, after=0) for w in windows]
    y = _transposed(x, weight, None, whole, [0] * len(whole), groups)
    y = pad(y, {axis: (0, more) for axis, more in enumerate(extra, 2)})
    for axis, (window, length) in enumerate(zip(windows, lengths), 2):
        checks.assert_non_negative(length)
        y = narrow(y, axis, window.before, length)
    return biased(y, bias)


def _fits_attributes(window: Window, count: Dim, extra: Dim) -> bool:
    """ConvTranspose needs static padding that leaves an element, and `extra` below the stride."""
    if not is_static(window.before, extra) or extra >= window.stride:
        return False
    shortest = window.covered(count if is_static(count) else 1) + extra
    return window.before == 0 or non_negative(shortest - 1)


def _attributes(windows: list[Window], groups: int) -> dict[str, Any]:
    sizes = [window.size for window in windows]
    kernel_shape = sizes if is_static(*sizes) else None
    return {**sliding.attributes(windows), "group": groups, "kernel_shape": kernel_shape}


@implements(aten.conv_tbc.default, compute=RESULT, complex=NATIVE)
def conv_tbc(x: Numeric, weight: Numeric, bias: Numeric, pad: int) -> Numeric:
    y = conv(permute(x, [1, 2, 0]), permute(weight, [2, 1, 0]), bias, [1], [pad], [1], 1)
    return permute(y, [2, 0, 1])


@implements(aten.convolution_backward.default, compute=RESULT)
def convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor]:
    """All three gradients: those that `output_mask` leaves out are dropped as dead nodes."""
    windows = sliding.windows_of(weight.shape[2:], stride, padding, dilation)
    if transposed:
        grad_input = _cropped(_forward(grad_output, weight, None, windows, groups), x.shape[2:])
        grad_weight = _correlation(grad_output, x, windows, groups)
    else:
        sizes = zip(windows, x.shape[2:], grad_output.shape[2:])
        unreached = [length - window.covered(count) for window, length, count in sizes]
        grad_input = _transposed(grad_output, weight, None, windows, unreached, groups)
        grad_weight = _correlation(x, grad_output, windows, groups)
    return [grad_input, grad_weight, reduce_sum(grad_output, [0, *range(2, x.ndim)])]


def _correlation(source: Tensor, result: Tensor, windows: list[Window], groups: int) -> Tensor:
    """The weight's gradient: a convolution over the batch, with stride and dilation exchanged."""
    batch, channels, *lengths = source.shape
    grouped = reshape(source, [batch, groups, channels // groups, *lengths])
    exchanged = [
        Window(count, w.dilation, w.before, w.after, w.stride)
        for w, count in zip(windows, result.shape[2:])
    ]
    images = flatten(transpose(grouped, 0, 2), 1, 2)
    y = _forward(images, transpose(result, 0, 1), None, exchanged, groups)
    return transpose(_cropped(y, [window.size for window in windows]), 0, 1)


def _cropped(x: Tensor, lengths: Sizes) -> Tensor:
    for axis, length in enumerate(lengths, 2):
        x = narrow(x, axis, 0, length)
    return x
