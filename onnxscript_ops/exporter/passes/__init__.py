"""Changes to a finished graph. Each keeps the formula, and takes time linear in the graph."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.exporter.passes.batch_norm import fold_batch_norms
from onnxscript_ops.exporter.passes.constants import fold_constants
from onnxscript_ops.exporter.passes.dead_code import remove_dead_nodes
from onnxscript_ops.exporter.passes.fusions import fuse, keep_residuals_apart
from onnxscript_ops.exporter.passes.weights import fold_into_weights
from onnxscript_ops.exporter.program import Rearranged
from onnxscript_ops.graph.builder import Builder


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
