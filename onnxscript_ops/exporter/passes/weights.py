"""Stores a weight in the form that its only user wants, as a view of the model's own tensor."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.graph import is_static
from onnxscript_ops.graph.builder import Builder


def fold_into_weights(graph: ir.Graph, builder: Builder) -> None:
    for node in graph.all_nodes():
        source = builder.tensors.get(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if source is None or source.weight is None or node.outputs[0].is_graph_output():
            continue
        # A weight that is used in two forms is stored once.
        if len(source.ir.uses()) == 1 and (view := _view(node, source.weight, builder)) is not None:
            # Under the old name, `apply_weights` would put the wrong layout in its place.
            rearranged = builder.weight(view, f"{source.ir.name}.{node.op_type.lower()}")
            rearranged.annotate()
            node.outputs[0].replace_all_uses_with(rearranged.ir)


def _view(node: ir.Node, weight: torch.Tensor, builder: Builder) -> torch.Tensor | None:
    if node.op_type == "Transpose" and "perm" in node.attributes:
        return weight.permute(*node.attributes["perm"].as_ints())
    if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") and weight.is_contiguous():
        result = builder.tensors.get(node.outputs[0])
        if result is not None and result.has_shape and is_static(*result.shape):
            return weight.view(result.shape)  # type: ignore[arg-type]
    return None
