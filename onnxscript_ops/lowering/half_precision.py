"""Keeps a lone operator in its half type, where the target's kernels round as PyTorch's do.

A translation computes half types in float32. If that came to a single node, the casts around it
only cost time on a GPU, whose kernel widens and rounds by itself.
"""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import HALVES, Tensor
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.inference import BROADCASTING
from onnxscript_ops.lowering.legalization import native
from onnxscript_ops.lowering.rewriting import Rules

ROUNDED_ONCE = (BROADCASTING - {"Cast", "Identity"}) | {"Softmax", "LogSoftmax"}

keep_half_precision = Rules("keep_half_precision")


@keep_half_precision.matching("Cast")
def _narrowed(y: Tensor) -> Tensor | None:
    builder, cast = current(), y.made_by("Cast")
    node = cast[0].ir.producer() if cast and y.dtype in HALVES and cast[0].is_float else None
    request = builder.request_of(node) if node and node.op_type in ROUNDED_ONCE else None
    if request is None or not native(request.op_type, y.dtype):
        return None
    operands = [_narrow(x, y.dtype) for x in request.inputs]
    if any(x is NotImplemented for x in operands):
        return None
    return builder.emit(request.op_type, *operands, **request.attributes, shape=request.shape)


def _narrow(x: Tensor | None, dtype: torch.dtype) -> Any:
    """The operand in `dtype` if that loses nothing, or else NotImplemented."""
    if x is None or not x.is_float:
        return x
    if (source := x.made_by("Cast")) and source[0].dtype == dtype:
        return source[0]
    if x.value is not None and torch.equal(x.value.to(dtype).to(x.dtype), x.value):
        return x.to(dtype)
    return NotImplemented
