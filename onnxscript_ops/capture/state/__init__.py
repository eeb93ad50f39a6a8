"""What a model remembers from call to call, as inputs and outputs of its program."""

from onnxscript_ops.capture.state.carrier import KEYWORD, State
from onnxscript_ops.capture.state.discovery import settled
from onnxscript_ops.capture.state.writes import watching

__all__ = ["KEYWORD", "State", "settled", "watching"]
