"""Runs a translation that was written for `torch.onnx.export`, under that exporter's contract."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnx_ir.passes.common
import onnxscript
import torch

from onnxscript_ops import torch_adapter
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Size, Tensor, constant, dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.translation.conformance import MEND_THE_TRANSLATION, arriving, conform, leaving


def is_script(function: Callable[..., Any]) -> bool:
    return isinstance(function, onnxscript.OnnxFunction)


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
    builder = current()
    recorder = torch_adapter.stock_recorder(builder.opset)
    inputs: dict[ir.Value, Tensor] = {}

    def as_stock(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return dtypes.to_onnx(x)
        if isinstance(x, torch.device | torch.memory_format | torch.layout):
            return str(x)
        if not isinstance(x, Tensor | Complex | Size):
            return x
        tensor = leaving(
            x.to(torch.float32) if isinstance(x, Tensor) and x.weak and x.is_float else x
        )
        tensor.annotate()
        value = torch_adapter.stock_value(recorder, tensor.ir)
        inputs[value] = tensor
        return value

    kwargs = {name: -1 if name == "dtype" and x is None else x for name, x in kwargs.items()}
    args, kwargs = map_leaves(as_stock, (args, kwargs))
    with torch_adapter.stock_recording(recorder):
        returned = function(*args, **kwargs)
    graph = _inlined(recorder, list(inputs), list(leaves(returned)))
    results = iter(_splice(graph, inputs))

    def result(like: Any) -> Any:
        if (value := next(results, None)) is None:
            raise Refusal("", "its translation gives too few results", MEND_THE_TRANSLATION)
        if value not in builder.tensors:
            return arriving(value, like)
        tensor = builder.tensors[value]
        is_packed = isinstance(like, torch.Tensor) and like.is_complex()
        return Complex.unpack(tensor) if is_packed else tensor

    return conform(map_leaves(result, fake), fake) if fake is not None else None


def _inlined(recorder: Any, inputs: list[ir.Value], outputs: list[Any]) -> ir.Graph:
    """What was recorded, with the bodies of `@script` functions in the place of their calls."""
    functions: dict[Any, ir.Function] = {}
    pending = list(recorder.functions.values())
    while pending:
        script = pending.pop()
        if is_script(script):
            pending += script.function_ir.get_called_functions().values()
            script = ir.serde.deserialize_function(script.to_function_proto())
        functions[script.identifier()] = script
    for function in functions.values():
        current().domains.update({d: v for d, v in function.opset_imports.items() if d})
    graph = ir.Graph(inputs, [x for x in outputs if x is not None], nodes=recorder.nodes)
    if functions:
        for function in functions.values():  # _splice respells each node for the exported opset
            function.opset_imports.pop("", None)
        model = ir.Model(graph, ir_version=10, functions=list(functions.values()))
        onnx_ir.passes.common.InlinePass()(model)
    return graph


def _splice(graph: ir.Graph, inputs: dict[ir.Value, Tensor]) -> list[ir.Value]:
    """Move the nodes into our graph. Standard ones pass through the opset and target as ours do."""
    builder, outputs = current(), list(graph.outputs)
    graph.outputs.clear()
    moved: dict[ir.Value, ir.Value] = {}

    def move(old: ir.Value, new: Tensor) -> None:
        old.replace_all_uses_with(new.ir)
        moved[old] = new.ir

    for value, tensor in inputs.items():
        move(value, tensor)
    for node in list(graph):
        graph.remove(node)
        results = _replayed(node)
        if results is None:
            if node.domain:
                builder.domains.setdefault(node.domain, node.version or 1)
            node.name = node.version = None
            for value in node.outputs:
                value.name = None
            # A script's `FLOAT` reads as a scalar, although it is written for tensors of any shape.
            for inner in (node, *(n for body in subgraphs(node) for n in body.all_nodes())):
                for value in inner.outputs:
                    value.shape = None
            builder.append(node)
            continue
        for value, tensor in zip(node.outputs, results):
            move(value, tensor)
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    return [moved.get(value, value) for value in outputs]


def _replayed(node: ir.Node) -> list[Tensor] | None:
    builder = current()
    attributes = {name: a.value for name, a in node.attributes.items() if a.value is not None}
    if node.domain or signature(node.op_type) is None:
        return None
    if node.op_type == "Constant":
        contents = ir.convenience.get_const_tensor(node.outputs[0])
        if contents is None or contents.dtype not in dtypes.FROM_ONNX:
            return None
        raw = torch.tensor(bytearray(contents.tobytes()), dtype=torch.uint8)
        dtype = dtypes.FROM_ONNX[contents.dtype]
        flat = raw.view(dtype) if contents.size else raw.to(dtype)
        return [constant(flat.reshape(contents.shape.numpy()))]
    if any(x is not None and x not in builder.tensors for x in node.inputs):
        return None
    if any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
        return None
    operands: list[Any] = [None if x is None else builder.tensors[x] for x in node.inputs]
    if node.op_type == "CastLike":
        return [operands[0].to(operands[1].dtype)]
    try:
        return list(builder.emit(node.op_type, *operands, outputs=len(node.outputs), **attributes))
    except KeyError:  # a sequence, or another kind of value that is not a tensor
        return None
