"""Removes nodes whose results nothing uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxscript_ops.lowering.target import Lowering

#: Operators that keep their meaning when unused outputs at the end are left out.
_OPTIONAL_OUTPUTS = frozenset(("LayerNormalization", "MaxPool", "Unique"))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def with_inner_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from body.all_nodes()


def is_check(node: ir.Node) -> bool:
    """Whether the node is there to fail, and be named in the error, if an assumption breaks."""
    return node.name is not None and node.name.startswith("assumption")


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_dead_nodes(lowering: Lowering) -> None:
    remove_from(lowering.graph)


def remove_from(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)) and not is_check(node):
            release_inputs(node)
            graph.remove(node)
            continue
        for subgraph in subgraphs(node):
            remove_from(subgraph)
        while node.op_type in _OPTIONAL_OUTPUTS and not is_used(node.outputs[-1]):
            node.resize_outputs(len(node.outputs) - 1)


def release_inputs(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for subgraph in subgraphs(node):
        for inner in subgraph:
            release_inputs(inner)
