"""The maxima of sliding windows, and where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    composite,
    extremes,
    is_static,
    isnan,
    op,
    product,
    reduce_max,
    squeeze,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics import sliding
from onnxscript_ops.numerics.facts import may_be_negative, may_hold_nan
from onnxscript_ops.numerics.sliding import Window

#: `_LARGE` divided by any finite float32 is far above `_TINY`.
_LARGE, _TINY = 2.0**64, 2.0**-120
_MOST_COUNTED_IN_FLOAT32 = 1 << 24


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


def _pooled_shape(x: Tensor, windows: Sequence[Window]) -> list[Dim]:
    return [*x.shape[: -len(windows)], *sliding.counts(x, windows)]


@composite("WindowMaxima", lambda x, windows: [(x.dtype, _pooled_shape(x, windows))])
def window_maxima(x: Tensor, *, windows: Sequence[Window]) -> Tensor:
    """Each window's maximum, also with NaN, which MaxPool may drop, and -inf, which it may lose."""
    may_miss_the_input = any(w.dilation > 1 and (w.before or w.after) for w in windows)
    if may_miss_the_input and not x.is_float:  # a kernel of a wider type has another lowest number
        return _maxima_of_taps(x, windows)
    maxima = _plain_maxima(x, windows)
    if not (may_hold_nan(x) or may_miss_the_input):
        return maxima
    if x.dtype != torch.float32 or _overhangs(windows) or any(w.dilation > 1 for w in windows):
        worst = _plain_maxima(where(isnan(x), 2, (x > -torch.inf).to(x.dtype)), windows)
        return where(worst > 1, torch.nan, where(worst < 1, -torch.inf, maxima))
    # An average is plain arithmetic, which passes NaN on in every runtime, and is quick.
    if not may_be_negative(x):
        means = pool("AveragePool", x, windows)
        return where(means == means, maxima, means)
    # The factor is NaN for a window that holds one, and 2 for a window of infinities alone, where
    # it makes the lowest finite number overflow. Otherwise it rounds to 1.
    smallness = pool("AveragePool", _LARGE / abs(x), windows)
    return maxima * (1 + _TINY / (smallness + _TINY))


def _plain_maxima(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return _maxima_of_taps(x, windows) if _overhangs(windows) else pool("MaxPool", x, windows)


def _maxima_of_taps(x: Tensor, windows: Sequence[Window]) -> Tensor:
    taps = sliding.taps(x, windows, extremes(x.dtype)[0])
    return reduce_max(taps, sliding.tap_axes(len(windows)))


def _overhangs(windows: Sequence[Window]) -> bool:
    """Whether padding is as long as the kernel, which runtimes reject however dilated that is."""
    return any(window.after >= window.size for window in windows)


def places_of_maxima(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Within its plane, each window's first maximum, or else its last NaN."""
    first = _first_maxima(x, windows=windows)
    if not may_hold_nan(x):
        return first
    plane = x.shape[-len(windows) :]
    total, places = product(plane), sliding.numbered(plane)
    if is_static(total) and total <= _MOST_COUNTED_IN_FLOAT32:
        last_nan = _plain_maxima(where(isnan(x), places.to(torch.float32), -1), windows)
        return where(last_nan < 0, first, last_nan.to(torch.int64))
    taps = sliding.taps(where(isnan(x), places, -1), windows, -1)
    last_nan = reduce_max(taps, sliding.tap_axes(len(windows)))
    return where(last_nan < 0, first, last_nan)


@composite("FirstMaxima", lambda x, windows: [(torch.int64, _pooled_shape(x, windows))])
def _first_maxima(x: Tensor, *, windows: Sequence[Window]) -> Tensor:
    if _overhangs(windows):
        return _first_among_taps(x, windows=windows)
    return pool("MaxPool", x, windows, outputs=2)[1] % product(x.shape[-len(windows) :])


@_first_maxima.without("MaxPool")
def _first_among_taps(x: Tensor, *, windows: Sequence[Window]) -> Tensor:
    plane = x.shape[-len(windows) :]
    total, places = product(plane), sliding.numbered(plane)
    axes, taps = sliding.tap_axes(len(windows)), sliding.taps(x, windows, extremes(x.dtype)[0])
    found = taps == reduce_max(taps, axes, keepdim=True)
    return sliding.first_place(found, sliding.taps(places, windows, total), axes, total)
