"""What a model remembers from call to call, as inputs and outputs of its program."""

from onnxscript_ops.capture.state.carrier import KEYWORD, State

__all__ = ["KEYWORD", "State"]
