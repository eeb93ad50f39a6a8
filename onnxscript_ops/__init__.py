"""PyTorch to ONNX: what we export equals PyTorch, or we refuse and say why."""

from typing import TYPE_CHECKING

from onnxscript_ops import versions  # noqa: F401  # first, so that its message is the one seen
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.aten import aten
from onnxscript_ops.exporter.evaluation import evaluate
from onnxscript_ops.exporter.patching import patched
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.exporter.table import translation_table
from onnxscript_ops.generation import export_for_generation
from onnxscript_ops.registry import implements
from onnxscript_ops.verify import Report, VerificationError, compare

if TYPE_CHECKING:  # at run time `verify` is the package, which can be called
    from onnxscript_ops.verify import verify

__all__ = [
    "ExportError",
    "Report",
    "VerificationError",
    "compare",
    "verify",
    "aten",
    "evaluate",
    "export",
    "export_for_generation",
    "implements",
    "patched",
    "translation_table",
]
