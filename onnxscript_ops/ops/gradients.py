"""Backward operators that PyTorch has no decomposition for. `forward` meets them in derivatives."""

from __future__ import annotations

import math

from onnxscript_ops.graph import Tensor, op, reduce_sum, where
from onnxscript_ops.registry import WIDE, aten, implements


@implements(aten._cdist_backward.default, compute=WIDE)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    difference, distance = x1[..., :, None, :] - x2[..., None, :, :], cdist[..., None]
    if p == math.inf:
        slope = (abs(difference) == distance).to(grad.dtype)
    else:
        slope = (abs(difference) / distance) ** (p - 1) * float(p > 0)
    terms = where(difference == 0, 0, op.Sign(difference) * slope)
    return reduce_sum(grad[..., None] * terms, [-2])
