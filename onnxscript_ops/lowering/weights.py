"""Stores a weight in the form that its only user wants, as a view of the model's own tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
import torch

from onnxscript_ops.graph import is_static
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.lowering.target import Lowering, optimization

View = Callable[[torch.Tensor], torch.Tensor]


class Rearranged(NamedTuple):
    """What a pass made of a weight: the initializer, and how to make it again if one can."""

    value: ir.Value
    remake: Callable[[torch.Tensor], torch.Tensor] | None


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
    if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") and weight.is_contiguous():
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
