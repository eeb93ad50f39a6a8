"""ONNX's full check of a model, without reading its weights."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from onnxscript_ops.errors import ExportError

_LARGEST_READ = 1024


def check(model: ir.Model) -> None:
    graph = model.graph
    large = [v for v in graph.initializers.values() if _is_left_out(v.const_value)]
    initializers, inputs = list(graph.initializers.values()), len(graph.inputs)
    graph.inputs.extend(graph.initializers.pop(str(value.name)) for value in large)
    try:
        proto = ir.to_proto(model)
    finally:
        del graph.inputs[inputs:]
        graph.initializers.clear()
        for value in initializers:
            graph.register_initializer(value)
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"A translation wrote a graph that is not valid ONNX: {error}") from None


def _is_left_out(tensor: Any) -> bool:
    return tensor.size > _LARGEST_READ or tensor.raw.is_meta
