"""`op`: every standard ONNX operator, whatever the opset and the target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnxscript

from onnxscript_ops.graph.recorder import recorder


class _AnyOpset(onnxscript.values.Opset):
    """An onnxscript opset that is spelled like the newest, whichever one is exported."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:  # type: ignore[override]
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(_emit, op_type)


def _emit(op_type: str, *inputs: Any, **options: Any) -> Any:
    return recorder().emit(op_type, *inputs, **options)


op = _AnyOpset("", onnx.defs.onnx_opset_version())
