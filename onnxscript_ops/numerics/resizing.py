"""Resizing that ONNX's Resize can do, and the same by gathering for where it is missing."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import Dim, Tensor, arange, composite, constant, op, squeeze, wide
from onnxscript_ops.numerics import resampling, sliding
from onnxscript_ops.numerics.resampling import CUBIC, TRIANGLE, Axis, Filter

_ANTIALIASING = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}


def whole_factor(axis: Axis) -> int | None:
    factor = axis.count // axis.length
    exact = isinstance(factor, int) and axis.count == factor * axis.length and not axis.factor
    return int(factor) if exact else None


def resized_shape(x: Tensor, axes: list[Axis]) -> list[Dim]:
    return [*x.shape[:2], *(axis.count for axis in axes)]


def _kinds(x: Tensor, *, axes: list[Axis], **settings: Any) -> Any:
    return [(x.dtype, resized_shape(x, axes))]


@composite("Repeated", _kinds)
def repeated(x: Tensor, *, axes: list[Axis]) -> Tensor:
    """`x` with each element repeated a whole number of times along each axis."""
    mapping = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales = constant([1, 1, *map(whole_factor, axes)], torch.float32)
    return op.Resize(x, None, scales, mode="nearest", **mapping, shape=resized_shape(x, axes))


@repeated.without("Resize")
def _repeated_by_gathering(x: Tensor, *, axes: list[Axis]) -> Tensor:
    for number, axis in reversed(list(enumerate(axes, 2))):
        if axis.count != axis.length:
            x = sliding.select(x, arange(axis.count) / whole_factor(axis), number)
    return x


@composite("Resized", _kinds)
def resized(x: Tensor, *, axes: list[Axis], kind: Filter, antialias: bool) -> Tensor:
    if len(axes) == 1:  # runtimes take three axes for a volume, and blend its channels
        settings = {"axes": [Axis(1, 1), *axes], "kind": kind, "antialias": antialias}
        return squeeze(resized.definition(x[:, :, None], **settings), 2)
    shape, factors = resized_shape(x, axes), list(map(whole_factor, axes))
    scales = constant([1, 1, *factors], torch.float32) if all(factors) else None
    return op.Resize(
        x,
        None,
        scales,
        shape if scales is None else None,
        mode="linear" if kind is TRIANGLE else "cubic",
        coordinate_transformation_mode="align_corners" if axes[-1].align_corners else "half_pixel",
        **(_ANTIALIASING if antialias else {}),
        shape=shape,
    )


@resized.without("Resize")
def blended(x: Tensor, *, axes: list[Axis], kind: Filter, antialias: bool) -> Tensor:
    """`x` resized by weighted sums of taps, one axis at a time."""
    y = x.to(wide(x.dtype))
    taps = resampling.antialiasing if antialias else resampling.interpolating
    for number, axis in enumerate(axes, 2):
        # A linear axis whose size stays is copied, and a cubic one is resampled all the same.
        if axis.length != axis.count or (axis.factor and kind is CUBIC):
            step = axis.step(y.dtype) if kind is CUBIC else axis.step_unless_kept(y.dtype)
            y = resampling.blend(y, number, *taps(axis, kind, step))
    return y.to(x.dtype)
