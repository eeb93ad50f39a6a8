"""PyTorch to ONNX: what we export equals PyTorch, or we refuse and say why."""

from onnxscript_ops import versions  # first, so that its message is the one seen

with versions.blaming_untried_torch():
    from onnxscript_ops.errors import ExportError
    from onnxscript_ops.exporter.aten import aten
    from onnxscript_ops.exporter.evaluation import evaluate
    from onnxscript_ops.exporter.patching import patched
    from onnxscript_ops.exporter.pipeline import export
    from onnxscript_ops.exporter.table import translation_table
    from onnxscript_ops.generation import export_for_generation
    from onnxscript_ops.pretrained import Summary, export_pretrained, verify_pretrained
    from onnxscript_ops.registry import implements
    from onnxscript_ops.verifier import InputError, Report, VerificationError, compare, verify

__all__ = [
    "ExportError",
    "InputError",
    "Report",
    "Summary",
    "VerificationError",
    "compare",
    "verify",
    "verify_pretrained",
    "aten",
    "evaluate",
    "export",
    "export_for_generation",
    "export_pretrained",
    "implements",
    "patched",
    "translation_table",
]
