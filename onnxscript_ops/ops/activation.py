"""Activation functions."""

from __future__ import annotations

from onnxscript_ops.graph import Tensor, narrow, op
from onnxscript_ops.registry import RESULT, WIDE, aten, implements


@implements(aten.relu.default, compute=RESULT)
def relu(x: Tensor) -> Tensor:
    return op.Relu(x)


@implements(aten.glu.default, compute=WIDE)
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    value, gate = narrow(x, dim, 0, half), narrow(x, dim, half, half)
    return value / (1 + op.Exp(-gate))  # Sigmoid kernels flush small results to 0
