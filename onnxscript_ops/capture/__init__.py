"""From the user's model and example inputs to an ExportedProgram. It knows nothing of ONNX."""

from onnxscript_ops.capture.modules import as_module
from onnxscript_ops.capture.tracing import capture, paused_collector

__all__ = ["as_module", "capture", "paused_collector"]
