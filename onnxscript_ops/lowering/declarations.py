"""Leaves out declared sizes that a consumer's own inference could contradict."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.lowering.target import Lowering


def undeclare_slices(lowering: Lowering) -> None:
    """`table[:n]` has length n only as PyTorch knows that n fits. tract infers min(n, len(table))."""
    for node in lowering.graph.all_nodes():
        source, result = (
            (node.inputs[0], node.outputs[0]) if node.op_type == "Slice" else (None, None)
        )
        if source is None or result is None or source.shape is None or result.shape is None:
            continue
        if not result.is_graph_output():
            sizes = zip(source.shape, result.shape)
            result.shape = ir.Shape(
                [n if isinstance(n, int) or n == had else None for had, n in sizes]
            )
