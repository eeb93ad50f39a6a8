"""Keeps a lone operator in its half type, where the target's kernels round as PyTorch's do.

A translation computes half types in float32. If that came to a single node, the casts around it
only cost time on a GPU, whose kernel widens and rounds by itself.
"""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import HALVES, Tensor, native
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.inference import BROADCASTING

_ROUNDED_ONCE = (BROADCASTING - {"Cast", "Identity"}) | {"Softmax", "LogSoftmax"}


def narrowed(result: Any, fake: Any) -> Any:
    builder, dtype = current(), getattr(fake, "dtype", None)
    if not builder.target.is_standard or dtype not in HALVES or not isinstance(result, Tensor):
        return result
    node = result.ir.producer()
    if node not in builder.operands or node.op_type not in _ROUNDED_ONCE:
        return result
    operands = [_narrow(x, dtype) for x in builder.operands[node]]
    if any(x is NotImplemented for x in operands) or not native(node.op_type, dtype):
        return result
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return builder.emit(node.op_type, *operands, **attributes)


def _narrow(x: Tensor | None, dtype: torch.dtype) -> Any:
    """The operand in `dtype` if that loses nothing, or else NotImplemented."""
    if x is None or not x.is_float:
        return x
    if (source := x.made_by("Cast")) and source[0].dtype == dtype:
        return source[0]
    if x.value is not None and torch.equal(x.value.to(dtype).to(x.dtype), x.value):
        return x.to(dtype)
    return NotImplemented
