"""Stores a weight in the form that its only user wants, as a view of the model's own tensor."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor, is_static, op
from onnxscript_ops.graph.builder import RESHAPES, Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering, Rearranged, optimization

View = Callable[[torch.Tensor], torch.Tensor]


@optimization
def fold_into_weights(lowering: Lowering) -> None:
    builder = lowering.builder
    history: dict[ir.Value, tuple[str, list[View]]] = {}
    for node in lowering.graph.all_nodes() if lowering.weights_are_fixed else ():
        source = builder.tensors.get(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if source is None or source.weight is None or node.outputs[0].is_graph_output():
            continue
        if is_check(node):
            continue
        # A weight that is used in two forms is stored once.
        if len(source.ir.uses()) == 1 and (view := _view(node, source.weight, builder)):
            name, views = history.pop(source.ir, (str(source.ir.name), []))
            result = builder.weight(view(source.weight), f"{name}.{node.op_type.lower()}")
            result.annotate()
            node.outputs[0].replace_all_uses_with(result.ir)
            history[result.ir] = name, [*views, view]
    for value, (name, views) in history.items():
        lowering.rearranged[name] = Rearranged(value, _chained(views))


def _view(node: ir.Node, weight: torch.Tensor, builder: Builder) -> View | None:
    if node.op_type == "Transpose" and "perm" in node.attributes:
        order = node.attributes["perm"].as_ints()
        return lambda x: x.permute(*order)
    if node.op_type in RESHAPES and weight.is_contiguous():
        result = builder.tensors.get(node.outputs[0])
        if result is not None and result.has_shape and is_static(*result.shape):
            shape = [int(size) for size in result.shape]
            return lambda x: x.reshape(shape)
    return None


def _chained(views: list[View]) -> View:
    def remake(x: torch.Tensor) -> torch.Tensor:
        for view in views:
            x = view(x)
        return x

    return remake


@optimization
def transpose_tied_tables(lowering: Lowering) -> None:
    """Store an embedding that is also a model's head as the head wants it, and look up columns.

    Quantizers reach only a weight that MatMul reads as it is stored.
    """
    builder, graph = lowering.builder, lowering.graph
    lookups = (node.inputs[0] for node in graph.all_nodes() if node.op_type == "Gather")
    stored: dict[ir.Value | None, Tensor] = {}
    for table in dict.fromkeys(lookups) if lowering.weights_are_fixed else ():
        weight = builder.tensors[table].weight if table in builder.tensors else None
        if (
            table is not None
            and weight is not None
            and weight.ndim == 2
            and _is_tied(table, builder)
        ):
            stored[table] = builder.weight(weight.mT, f"{table.name}.transpose")
            lowering.rearranged[str(table.name)] = Rearranged(stored[table].ir, lambda x: x.mT)

    def rule(node: ir.Node, request: Request) -> Tensor | None:
        position = int(node.op_type == "Gemm")
        if len(node.inputs) <= position or (columns := stored.get(node.inputs[position])) is None:
            return None
        x, other, *rest = *request.inputs, None
        if node.op_type == "Gemm":
            settings = request.attributes | {"transB": None}
            return op.Gemm(x, columns, *rest, **settings, shape=request.shape)
        if node.op_type == "Transpose":
            return columns
        found = op.Gather(columns, other, axis=1)
        return op.Transpose(found, perm=[*range(1, found.ndim), 0]) if found.ndim > 1 else found

    if stored:
        rewrite(graph, builder, rule)


def _is_tied(table: ir.Value, builder: Builder) -> bool:
    """Whether a table's only uses are lookups and a transposed product."""
    readers = set()
    for node, position in table.uses():
        request = None if is_check(node) else builder.requests.get(node)
        if request is None:
            return False
        option = request.attributes.get({"Gather": "axis", "Gemm": "transB"}.get(node.op_type, ""))
        readers.add((node.op_type, position, option or 0))
    return len(readers) > 1 and readers <= {("Gather", 0, 0), ("Transpose", 0, 0), ("Gemm", 1, 1)}
