"""ONNX Runtime rounds the activations to int8 to multiply them by quantized weights."""

from __future__ import annotations

import onnx

from onnxscript_ops.verifier.onnx_graph.graph import Graph, all_nodes

FLOAT_PRODUCTS = {"session.qdq_matmulnbits_accuracy_level": "1"}


def may_round_activations(graph: Graph) -> bool:
    nodes = all_nodes(graph.nodes)
    has_kernel = any(node.op_type in ("DequantizeLinear", "MatMulNBits") for node in nodes)
    return has_kernel and not graph.load_options


def keep_activations(graph: Graph) -> None:
    """Have the graph's quantized products computed in float32, whether fused or one node."""
    graph.load_options = {"config": FLOAT_PRODUCTS}
    for node in all_nodes(graph.proto.graph.node):
        for attribute in node.attribute if node.op_type == "MatMulNBits" else ():
            if attribute.name == "accuracy_level":
                attribute.i = 1
    onnx.save(graph.proto, graph.path)
