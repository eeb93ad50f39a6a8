"""`op`: every standard ONNX operator, whatever the opset and the target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnxscript
import torch

from onnxscript_ops.errors import Unavailable
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import respell


class _AnyOpset(onnxscript.values.Opset):
    """An onnxscript opset that is spelled like the newest, and writes the one being exported."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:  # type: ignore[override]
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(_emit, op_type)


def _emit(op_type: str, *inputs: Any, **options: Any) -> Any:
    return current().emit(op_type, *inputs, **options)


op = _AnyOpset("", onnx.defs.onnx_opset_version())


def kernel(op_type: str, *inputs: Any, **options: Any) -> Any:
    """The operator itself, even where the target calls it faulty: for workarounds that guard it."""
    builder = current()
    request = respell(builder.request(op_type, *inputs, **options), builder.opset)
    if request is None:
        raise Unavailable(f"opset {builder.opset} lacks this form of {op_type}")
    results = builder.record(request)
    return results[0] if len(results) == 1 and "outputs" not in options else results


def native(op_type: str, dtype: torch.dtype) -> bool:
    """Whether the opset and the target have a sound kernel, so that no workaround is needed."""
    return current().target.has(op_type, dtype, current().opset)
