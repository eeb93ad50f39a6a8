"""Turns a translated graph into one that a target runs, by that target's passes."""

from onnxscript_ops.lowering.legalization import kernel, native
from onnxscript_ops.lowering.pipeline import listing_all_refusals, lower
from onnxscript_ops.lowering.rewriting import Rules, foreign
from onnxscript_ops.lowering.target import Lowering, Pass, Target, optimization

__all__ = [
    "Lowering",
    "Pass",
    "Rules",
    "Target",
    "foreign",
    "kernel",
    "listing_all_refusals",
    "lower",
    "native",
    "optimization",
]
