"""Pooling over windows of one size."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from onnxscript_ops.graph import (
    Tensor,
    constant,
    expand,
    full,
    product,
    unsqueeze,
    wide,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.integers import truncating_divide
from onnxscript_ops.numerics.pooling import places_of_maxima, pool, window_maxima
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
    windows = _windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
    return window_maxima(x, windows=windows)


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
    return window_maxima(x, windows=windows), places_of_maxima(x, windows)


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
        return truncating_divide(sliding.window_sums(x, windows), constant(divisors, x.dtype))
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
