"""Passes that write ONNX Runtime's own operators, where they beat the standard ones."""

from onnxscript_ops.lowering.contrib.attention import attend_in_place
from onnxscript_ops.lowering.contrib.blocks import use_block_kernels

__all__ = ["attend_in_place", "use_block_kernels"]
