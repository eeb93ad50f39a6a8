"""From the user's model and example inputs to an ExportedProgram. It knows nothing of ONNX."""

from onnxscript_ops.capture.driver import Captured, capture, paused_collector
from onnxscript_ops.capture.inputs import Example
from onnxscript_ops.capture.modules import as_module

__all__ = ["Captured", "Example", "as_module", "capture", "paused_collector"]
