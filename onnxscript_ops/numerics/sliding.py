"""Windows that slide over the last axes of a tensor, for any dtype and at dynamic sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    flatten,
    is_static,
    pad,
    product,
    reduce_min,
    reduce_sum,
    reshape,
    take,
    where,
)


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis, which is padded `before` and `after`."""

    size: Dim
    stride: int = 1
    before: Dim = 0
    after: Dim = 0
    dilation: int = 1

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        """How many windows fit an axis."""
        return (length + self.before + self.after - self.span) // self.stride + 1

    def covered(self, count: Dim) -> Dim:
        """The shortest axis that `count` windows fit."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def rounded_up(self, length: Dim) -> Window:
        """This window with the padding of `ceil_mode`: it may overhang if it starts inside."""
        longer = dataclasses.replace(self, after=min(self.after + self.stride, self.span) - 1)
        return self if is_static(length) and longer.count(length) == self.count(length) else longer


def per_axis(setting: Any, rank: int) -> list[Any]:
    """PyTorch lets one number stand for every axis."""
    items = list(setting) if isinstance(setting, Sequence) else [setting]
    return items * rank if len(items) == 1 else items


def windows_of(sizes: Sequence[Dim], stride: Any, padding: Any, dilation: Any = 1) -> list[Window]:
    """The windows that PyTorch's arguments describe."""
    settings = (per_axis(setting, len(sizes)) for setting in (stride, padding, padding, dilation))
    return [Window(*fields) for fields in zip(sizes, *settings, strict=True)]


def from_attributes(
    sizes: Sequence[Dim],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> list[Window]:
    """The windows that ONNX's attributes describe."""
    rank = len(sizes)
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    fields = zip(sizes, strides or ones, pads[:rank], pads[rank:], dilations or ones, strict=True)
    return [Window(*each) for each in fields]


def attributes(windows: Sequence[Window]) -> dict[str, Any]:
    """ONNX's `strides`, `pads` and `dilations`."""
    dilations = [window.dilation for window in windows]
    return {
        "strides": [window.stride for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
        # ONNX Runtime cannot load a quantized AveragePool that has this attribute.
        "dilations": None if set(dilations) == {1} else dilations,
    }


def counts(x: Tensor, windows: Sequence[Window]) -> list[Dim]:
    return [window.count(n) for window, n in zip(windows, x.shape[-len(windows) :])]


def padded(x: Tensor, windows: Sequence[Window], fill: Any = 0) -> tuple[Tensor, list[Window]]:
    """The tensor with its padding written out, and the windows that then need none."""
    widths = {axis: (w.before, w.after) for axis, w in enumerate(windows, -len(windows))}
    return pad(x, widths, fill), [dataclasses.replace(w, before=0, after=0) for w in windows]


def select(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take`. Runtimes gather rows far faster than elements, so the last axis is turned first."""
    if axis % x.ndim < x.ndim - 1 or product(x.shape[:-1]) == 1:
        return take(x, index, axis)
    rows = reshape(x, [product(x.shape[:-1]), x.shape[-1]]).mT
    return reshape(take(rows, flatten(index), 0).mT, [*x.shape[:-1], *index.shape])


def taps(x: Tensor, windows: Sequence[Window], fill: Any = 0) -> Tensor:
    """Every element of every window: each sliding axis becomes two, (kernel, window)."""
    x, windows = padded(x, windows, fill)
    for axis, window in enumerate(windows, -len(windows)):
        starts = arange(window.count(x.shape[axis])) * window.stride
        x = select(x, arange(window.size)[:, None] * window.dilation + starts, axis)
    return x


def tap_axes(rank: int) -> list[int]:
    """The kernel's axes in the result of `taps`."""
    return list(range(-2 * rank, 0, 2))


def window_sums(x: Tensor, windows: Sequence[Window]) -> Tensor:
    for axis, window in enumerate(windows, x.ndim - len(windows)):
        x = pad(x, {axis: (window.before, window.after)})
        starts = arange(window.count(x.shape[axis] - window.before - window.after)) * window.stride
        x = reduce_sum(
            select(x, arange(window.size)[:, None] * window.dilation + starts, axis), axis
        )
    return x


def overlap_add(x: Tensor, windows: Sequence[Window], lengths: Sequence[Dim]) -> Tensor:
    """The adjoint of `taps`: each place of the result sums the taps that lie on it."""
    for axis, (window, length) in enumerate(zip(windows, lengths), x.ndim - 2 * len(windows)):
        count, tap = x.shape[axis + 1], arange(window.size)[:, None]
        start = arange(length) + window.before - tap * window.dilation
        number = start / window.stride
        exists = (start >= 0) & (number < count) & (number * window.stride == start)
        with_zero = pad(flatten(x, axis, axis + 1), {axis: (0, 1)})
        x = reduce_sum(select(with_zero, where(exists, tap * count + number, -1), axis), axis)
    return x


def numbered(shape: Sequence[Dim]) -> Tensor:
    """Each element's place in row-major order."""
    return reshape(arange(product(shape)), shape)


def first_place(found: Tensor, places: Tensor, axes: Sequence[int], total: Dim) -> Tensor:
    """The lowest of the `places` where `found` holds, or `total` if there is none."""
    return reduce_min(where(found, places, total), axes)
