"""Removes nodes whose results nothing uses."""

from __future__ import annotations

import onnx_ir as ir

#: These keep their meaning when unused outputs at the end are left out.
_OPTIONAL_OUTPUTS = frozenset(("LayerNormalization", "MaxPool", "Unique"))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            _release_inputs(node)
            graph.remove(node)
            continue
        for subgraph in subgraphs(node):
            remove_dead_nodes(subgraph)
        while node.op_type in _OPTIONAL_OUTPUTS and not is_used(node.outputs[-1]):
            node.resize_outputs(len(node.outputs) - 1)


def _release_inputs(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for subgraph in subgraphs(node):
        for inner in subgraph:
            _release_inputs(inner)
