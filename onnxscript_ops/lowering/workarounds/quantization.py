"""QuantizeLinear and DequantizeLinear as arithmetic, per tensor or along an axis."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import Tensor, extremes, op, reshape, wide
from onnxscript_ops.lowering.legalization import workaround


def _along(parameter: Tensor, axis: int, x: Tensor) -> Tensor:
    if parameter.ndim == 0:
        return parameter
    return reshape(parameter, [parameter.numel] + [1] * (x.ndim - axis % x.ndim - 1))


@workaround("QuantizeLinear")
def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, **others: Any
) -> Any:
    if others or zero is None or zero.is_float:
        return NotImplemented
    levels = op.Round(x / _along(scale, axis, x)).to(wide(x.dtype))
    levels = levels + _along(zero, axis, x).to(levels.dtype)
    return op.Clip(levels, *extremes(zero.dtype)).to(zero.dtype)


@workaround("DequantizeLinear")
def dequantize(
    q: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, **others: Any
) -> Any:
    if others:
        return NotImplemented
    levels = q.to(torch.float32)
    levels = levels if zero is None else levels - _along(zero, axis, q).to(torch.float32)
    return (levels * _along(scale, axis, q).to(torch.float32)).to(scale.dtype)
