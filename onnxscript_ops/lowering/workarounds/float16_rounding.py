"""Rounding to float16, for a runtime that holds float16 in float32 and skips the cast."""

from __future__ import annotations

import math
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, dtypes, op, where
from onnxscript_ops.lowering.legalization import kernel, workaround

_SMALLEST_NORMAL, _SUBNORMAL_STEP, _OVERFLOW = 2.0**-14, 2.0**-24, 65520.0


@workaround("Cast", torch.float32)
def cast_after_rounding(x: Tensor, to: Any, **attributes: Any) -> Tensor:
    to_float16 = to in (torch.float16, dtypes.to_onnx(torch.float16))
    rounded = _nearest_float16(x) if to_float16 else x
    return kernel("Cast", rounded, to=to, **attributes)


def _nearest_float16(x: Tensor) -> Tensor:
    """`x` rounded to the nearest float16, with ties to even, in float32 arithmetic."""
    # Veltkamp's splitting drops 13 bits. The product is exact, so fusing it changes nothing.
    high = x * 2.0**13 + x
    normal = high - (high - x)
    subnormal = op.Round(x / _SUBNORMAL_STEP) * _SUBNORMAL_STEP
    size = op.Abs(x)
    return where(size < _SMALLEST_NORMAL, subnormal, where(size < _OVERFLOW, normal, x * math.inf))
