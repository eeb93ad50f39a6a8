"""`interpolate`: ONNX's Resize where it provably samples PyTorch's points, else sums of taps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Dim,
    Tensor,
    constant,
    full,
    is_static,
    item,
    where,
    wide,
)
from onnxscript_ops.numerics import resampling, sliding
from onnxscript_ops.numerics.resampling import CATMULL_ROM, CUBIC, LANCZOS, TRIANGLE, Axis, Filter
from onnxscript_ops.numerics.resizing import blended, repeated, resized, resized_shape, whole_factor
from onnxscript_ops.registry import RESULT, aten, call, implements

#: How far a dynamic axis is searched for a result that rounding would move.
_LONGEST_AXIS = 1 << 16


def _axes(x: Tensor, sizes: Any, factors: Any, align_corners: bool) -> list[Axis]:
    lengths = x.shape[2:]
    factors = factors or [None] * len(lengths)
    if not all(factor is None or isinstance(factor, int | float) for factor in factors):
        reason = "it is computed from dynamic sizes or from data"
        raise Refusal("scale_factors", reason, "pass size= or recompute_scale_factor=True")
    sizes = sizes or [_scaled(length, factor) for length, factor in zip(lengths, factors)]
    return [
        Axis(length, count, None if _is_ratio(length, count, factor) else factor, align_corners)
        for length, count, factor in zip(lengths, sizes, factors)
    ]


def _scaled(length: Dim, factor: float) -> Dim:
    if isinstance(length, int):
        return int(length * factor)
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= 1024:
        return length * numerator // denominator
    return item((constant(length, torch.float64) * factor).to(torch.int64))


def _is_ratio(length: Dim, count: Dim, factor: float | None) -> bool:
    """Whether a factor says no more than the sizes do."""
    if factor is None or factor <= 0:
        return True
    numerator, denominator = float(factor).as_integer_ratio()
    return length * numerator == count * denominator


def _nearest(x: Tensor, axes: list[Axis], *, offset: float) -> Tensor:
    if all(_repeats(axis, whole_factor(axis), offset) for axis in axes):
        return repeated(x, axes=axes)
    for number, axis in _cheapest_first(axes):
        if axis.factor or axis.length != axis.count:
            x = sliding.select(x, _sources(axis, axes, offset, x.dtype), number)
    return x


def _sources(axis: Axis, axes: list[Axis], offset: float, dtype: torch.dtype) -> Tensor:
    """Each result's nearest source, by whichever of PyTorch's two CPU kernels would run."""
    dtype, step = torch.promote_types(dtype, torch.float32), axis.step(torch.float32)
    general = resampling.nearest(axis, offset, axis.step(dtype))
    if axis.factor and not offset:  # the second one overlooks a factor that keeps or doubles a size
        count = constant(axis.count)
        step = where(count == axis.length, 1, where(count == 2 * axis.length, 0.5, step))
    elif dtype == torch.float32:
        return general
    return where(_takes_second_kernel(axes), resampling.nearest(axis, offset, step), general)


def _takes_second_kernel(axes: list[Axis]) -> Tensor | bool:
    """Whether PyTorch takes its second kernel: for small images, or four or more channels last."""
    fake = next(iter(call().fake_arguments.values()))
    channels, stride = fake.shape[1], fake.stride(1)
    if len(axes) > 1 and is_static(stride) and stride == 1:
        if not is_static(channels) or channels > 3:
            return True
    return len(axes) == 2 and axes[0].count + axes[1].count <= 128


def _repeats(axis: Axis, factor: int | None, offset: float) -> bool:
    """Whether PyTorch's float32 arithmetic just repeats each element, as for most whole factors."""
    if not factor:
        return False
    numbers = np.arange(axis.count if isinstance(axis.count, int) else _LONGEST_AXIS)
    sources = (numbers + offset).astype(np.float32) * np.float32(1 / factor)
    return bool(np.array_equal(np.floor(sources), numbers // factor))


def _cheapest_first(axes: list[Axis]) -> list[tuple[int, Axis]]:
    """The axes in order, with the last, which is slow to gather, where the tensor is smallest."""
    first, numbered = axes[0], list(enumerate(axes, 2))
    if is_static(first.length, first.count):
        return numbered if first.count < first.length else numbered[::-1]
    return numbered if (first.factor or 1) < 1 else numbered[::-1]


def _interpolated(x: Tensor, axes: list[Axis], *, kind: Filter) -> Tensor:
    if x.dtype == torch.uint8:
        return _bytes(x, axes, kind, antialias=False)
    fits_resize = all(axis.align_corners or not axis.factor for axis in axes)
    return (resized if fits_resize else blended)(x, axes=axes, kind=kind, antialias=False)


def _antialiased(x: Tensor, axes: list[Axis], *, kind: Filter) -> Tensor:
    if x.dtype == torch.uint8:
        return _bytes(x, axes, kind, antialias=True)
    fits_resize = kind is not LANCZOS and not any(a.factor or a.align_corners for a in axes)
    x = x.to(wide(x.dtype))
    return (resized if fits_resize else blended)(x, axes=axes, kind=kind, antialias=True)


def _bytes(x: Tensor, axes: list[Axis], kind: Filter, *, antialias: bool) -> Tensor:
    """Resize uint8 as PyTorch does: the width first, rounded to bytes, and then the height."""
    for number, axis in reversed(list(enumerate(axes, 2))):
        if axis.length == axis.count:
            continue
        step = axis.step_unless_kept(torch.float64)
        if antialias:
            index, weights = resampling.antialiasing(axis, kind, step)
            largest = weights
        else:
            index, weights = resampling.interpolating(axis, kind, step)
            weights, largest = resampling.merged(index, weights)
        x = resampling.blend_bytes(x, number, index, weights, largest)
    return x


def _register(method: Callable[..., Tensor], *packets: Any, **settings: Any) -> None:
    """Register operators that take their factors one by one, or in the `vec` form as a list."""

    def resize(
        x: Tensor,
        output_size: Sequence[Dim] | None,
        *,
        align_corners: bool = False,
        scale_factors: Sequence[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        separate = [scales] if x.ndim == 3 else [scales_d, scales_h, scales_w][2 - x.ndim :]
        axes = _axes(x, output_size, scale_factors or separate, align_corners)
        if 0 in x.shape:
            return full(resized_shape(x, axes), 0, x.dtype)
        return method(x, axes, **settings)

    overloads = [overload for packet in packets for overload in (packet.default, packet.vec)]
    implements(*overloads, compute=RESULT)(resize)


_register(
    _nearest, aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d, offset=0.0
)
_register(
    _nearest,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    offset=0.5,
)
_register(
    _interpolated,
    aten.upsample_linear1d,
    aten.upsample_bilinear2d,
    aten.upsample_trilinear3d,
    kind=TRIANGLE,
)
_register(_interpolated, aten.upsample_bicubic2d, kind=CUBIC)
_register(_antialiased, aten._upsample_bilinear2d_aa, kind=TRIANGLE)
_register(_antialiased, aten._upsample_bicubic2d_aa, kind=CATMULL_ROM)
if hasattr(aten, "_upsample_lanczos2d_aa"):
    _register(_antialiased, aten._upsample_lanczos2d_aa, kind=LANCZOS)
