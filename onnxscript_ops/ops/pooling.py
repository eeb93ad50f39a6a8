"""Pooling over windows of one size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from onnxscript_ops.graph import (
    Tensor,
    cond,
    expand,
    extremes,
    full,
    is_static,
    isfinite,
    isnan,
    native,
    op,
    product,
    reduce_max,
    reduce_sum,
    squeeze,
    unsqueeze,
    where,
    wide,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.elementary import minimum
from onnxscript_ops.numerics.sliding import Window, per_axis
from onnxscript_ops.registry import RESULT, aten, implements

F = TypeVar("F", bound=Callable[..., Any])
Sizes = Sequence[int]


def by_rank(*overloads: Any) -> Callable[[F], F]:
    """Register the 1-D, 2-D and 3-D overloads of a function whose last parameter is `rank`."""

    def register(function: F) -> F:
        for rank, overload in enumerate(overloads, 1):
            if overload is not None:
                bound = functools.partial(function, rank=rank)
                bound.__module__ = function.__module__
                implements(overload, compute=RESULT)(bound)
        return function

    return register


def _windows(
    x: Tensor, rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[Window]:
    windows = sliding.windows_of(per_axis(kernel, rank), stride or kernel, padding, dilation)
    return [w.rounded_up(n) for w, n in zip(windows, x.shape[-rank:])] if ceil else windows


def pool(op_type: str, x: Tensor, windows: Sequence[Window], **options: Any) -> Any:
    """One of ONNX's pooling operators, with or without a batch axis."""
    if x.ndim == len(windows) + 1:
        results = pool(op_type, unsqueeze(x, 0), windows, **options)
        return [squeeze(y, 0) for y in results] if "outputs" in options else squeeze(results, 0)
    shape = [*x.shape[:2], *sliding.counts(x, windows)]
    options |= sliding.attributes(windows)
    results = getattr(op, op_type)(
        x, kernel_shape=[w.size for w in windows], shape=shape, **options
    )
    if "outputs" in options:
        results[1].shape = shape
    return results


@by_rank(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
def max_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    *,
    rank: int,
) -> Tensor:
    return window_maxima(x, _windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode))


@by_rank(
    aten.max_pool1d_with_indices.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
)
def max_pool_with_indices(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    *,
    rank: int,
) -> tuple[Tensor, Tensor]:
    windows = _windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return window_maxima(x, windows), _places_of_maxima(x, windows)


def window_maxima(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Right for NaN, which MaxPool may drop, and for -inf, which its kernels may make finite."""
    maxima = _plain_maxima(x, windows)
    if not x.is_float or x.made_by("DequantizeLinear"):
        return maxima
    if x.made_by("Relu") and all(window.dilation == 1 for window in windows):
        # No element is negative, so a window's mean is NaN if it holds one, and else at least 0.
        return maxima - minimum(pool("AveragePool", x, windows), 0)

    def mended() -> Tensor:
        worst = _plain_maxima(where(isnan(x), 2, (x > -torch.inf).to(x.dtype)), windows)
        return where(worst > 1, torch.nan, where(worst < 1, -torch.inf, maxima))

    if any(window.dilation > 1 for window in windows):
        return mended()  # a window can miss the input altogether
    # Unlike a plain sum, the mean of each plane is taken in the layout that MaxPool works in.
    means = op.GlobalAveragePool(x) if x.ndim == len(windows) + 2 else x
    return cond(isfinite(reduce_sum(means.to(wide(x.dtype)))), lambda: maxima, mended)


def _plain_maxima(x: Tensor, windows: Sequence[Window]) -> Tensor:
    if _overhangs(windows):
        taps = sliding.taps(x, windows, extremes(x.dtype)[0])
        return reduce_max(taps, sliding.tap_axes(len(windows)))
    return pool("MaxPool", x, windows)


def _overhangs(windows: Sequence[Window]) -> bool:
    """Runtimes take no padding that is as long as the kernel, however dilated that is."""
    return any(window.after >= window.size for window in windows)


def _places_of_maxima(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Within its plane, each window's first maximum, or else its last NaN."""
    plane = x.shape[-len(windows) :]
    total, places = product(plane), sliding.numbered(plane)
    if _overhangs(windows) or not native("MaxPool", x.dtype):
        axes, taps = sliding.tap_axes(len(windows)), sliding.taps(x, windows, extremes(x.dtype)[0])
        found = taps == reduce_max(taps, axes, keepdim=True)
        first = sliding.first_place(found, sliding.taps(places, windows, total), axes, total)
    else:
        first = pool("MaxPool", x, windows, outputs=2)[1] % total
    if not x.is_float:
        return first
    exact = torch.float32 if is_static(total) and total <= 1 << 24 else torch.float64
    last_nan = _plain_maxima(where(isnan(x), places.to(exact), -1), windows)
    return where(last_nan < 0, first, last_nan.to(torch.int64))


@by_rank(aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Tensor:
    windows = _windows(x, rank, kernel_size, stride, padding, [1], ceil_mode)
    if not x.is_float:
        divisors = divisor_override or _divisors(x, windows, count_include_pad)
        return sliding.window_sums(x, windows) / divisors
    if divisor_override:
        means = pool("AveragePool", x.to(wide(x.dtype)), windows, count_include_pad=1)
        return means * (product([window.size for window in windows]) / divisor_override)
    if count_include_pad and all(window.after == window.before for window in windows):
        return pool("AveragePool", x, windows, count_include_pad=1)
    if count_include_pad:  # the padding counts, but not the overhang of ceil_mode
        x, windows = _with_padding_inside(x, windows, 0)
    return pool("AveragePool", x, windows)


def _with_padding_inside(
    x: Tensor, windows: Sequence[Window], fill: int
) -> tuple[Tensor, list[Window]]:
    x, _ = sliding.padded(x, [dataclasses.replace(w, after=w.before) for w in windows], fill)
    return x, [dataclasses.replace(w, before=0, after=w.after - w.before) for w in windows]


def _divisors(x: Tensor, windows: Sequence[Window], count_include_pad: bool) -> Tensor:
    """How many elements each window averages."""
    ones = full(x.shape[-len(windows) :], 1, wide(x.dtype))
    if count_include_pad:
        ones, windows = _with_padding_inside(ones, windows, 1)
    return sliding.window_sums(ones, windows)


@implements(aten.avg_pool2d_backward.default, compute=RESULT)
def avg_pool2d_backward(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    windows = _windows(x, 2, kernel_size, stride, padding, [1], ceil_mode)
    divisors = divisor_override or _divisors(x, windows, count_include_pad)
    shares = grad_output.to(wide(x.dtype)) / divisors
    *batch, rows, columns = shares.shape
    shape = [*batch, windows[0].size, rows, windows[1].size, columns]
    return sliding.overlap_add(expand(unsqueeze(shares, -4, -2), shape), windows, x.shape[-2:])
