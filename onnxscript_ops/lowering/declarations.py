"""Leaves out declared sizes that a consumer's own inference could contradict."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.lowering.target import Lowering

#: The nodes by which a check's indices get their number.
_SIZING = ("Expand", "Cast", "Shape", "Range")


def undeclare_bounded_sizes(lowering: Lowering) -> None:
    """Undeclare sizes such as min(n, len(table)).

    For those tract infers n, and rejects the model.
    """
    for node in lowering.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and not value.is_graph_output():
                if any(map(_is_bounded, value.shape)):
                    value.shape = ir.Shape([None if _is_bounded(n) else n for n in value.shape])


def undeclare_checked_sizes(lowering: Lowering) -> None:
    """Undeclare the number of a check's indices, which tract would not take to be 1."""
    for node in filter(is_check, lowering.graph.all_nodes()):
        value = node.inputs[1]
        while value is not None and (source := value.producer()) and source.op_type in _SIZING:
            if source.op_type in ("Expand", "Range"):
                value.shape = ir.Shape([None])
            value = source.inputs[-1]


def _is_bounded(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and ("min(" in str(size.value) or "max(" in str(size.value))
