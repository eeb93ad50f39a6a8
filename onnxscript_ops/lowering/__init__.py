"""Changes to a finished graph. Each keeps the formula, and takes time linear in the graph."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering.batch_norm import fold_batch_norms
from onnxscript_ops.lowering.constants import fold_constants
from onnxscript_ops.lowering.dead_code import remove_dead_nodes
from onnxscript_ops.lowering.fusions import fuse, keep_residuals_apart
from onnxscript_ops.lowering.weights import Rearranged, fold_into_weights


def clean_up(
    model: ir.Model, builder: Builder, *, weights_are_fixed: bool = True
) -> dict[str, Rearranged]:
    """Run the passes. Returns what became of the weights that no longer go by their names."""
    rearranged: dict[str, Rearranged] = {}
    if builder.optimize:
        fuse(model.graph, builder)
    remove_dead_nodes(model.graph)
    if builder.optimize:
        keep_residuals_apart(model.graph, builder)
        fold_constants(model, builder)
        if weights_are_fixed:
            views = fold_into_weights(model.graph, builder)
            rearranged = fold_batch_norms(model.graph, builder)
            rearranged |= {name: rearranged.get(str(v.value.name), v) for name, v in views.items()}
        remove_dead_nodes(model.graph)
    return rearranged
