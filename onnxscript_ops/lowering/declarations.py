"""Leaves out declared sizes that a consumer's own inference could contradict."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.lowering.target import Lowering


def undeclare_bounded_sizes(lowering: Lowering) -> None:
    """We know `table[:n]` to be min(n, len(table)) long. tract infers n, and rejects the model."""
    for node in lowering.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and not value.is_graph_output():
                if any(map(_is_bounded, value.shape)):
                    value.shape = ir.Shape([None if _is_bounded(n) else n for n in value.shape])


def _is_bounded(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and ("min(" in str(size.value) or "max(" in str(size.value))
