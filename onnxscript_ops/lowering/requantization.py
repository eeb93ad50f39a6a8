"""Leaves QuantizeLinear bare where a runtime can fuse it, with what precedes it, into one kernel.

It divides by the scale where PyTorch multiplies by the reciprocal, so a tie may round otherwise.
"""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import Tensor
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.ops.quantization import Grid, quantize_by_division

#: The longest chain between a pair that runtimes fuse: MatMul, Reshape, Add and an activation.
_LONGEST_FUSION = 4

requantize = Rules("requantize")


@requantize.replacing("Quantize")
def _bare(
    x: Tensor, scale: Tensor, zero: Tensor, *, dtype: torch.dtype, **grid: Any
) -> Tensor | None:
    if not follows_dequantization(x):
        return None
    return quantize_by_division(x, Grid(scale, zero, **grid), dtype)


def follows_dequantization(x: Tensor) -> bool:
    nodes = [x.ir.producer()]
    for _ in range(_LONGEST_FUSION):
        nodes = [v.producer() for node in nodes if node for v in node.inputs if v is not None]
        if any(node and node.op_type == "DequantizeLinear" for node in nodes):
            return True
    return False
