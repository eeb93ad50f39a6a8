"""From the user's model and example inputs to an ExportedProgram. It knows nothing of ONNX."""

from onnxscript_ops.capture import tracing
from onnxscript_ops.capture.adapters.recapture import recapturing
from onnxscript_ops.capture.modules import as_module
from onnxscript_ops.capture.tracing import paused_collector

capture = recapturing(tracing.capture)

__all__ = ["as_module", "capture", "paused_collector"]
