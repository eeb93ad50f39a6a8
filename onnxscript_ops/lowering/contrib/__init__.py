"""Passes that write ONNX Runtime's own operators, where they beat the standard ones."""

from onnxscript_ops.lowering.contrib.attention import attend_in_place, drop_query_counts
from onnxscript_ops.lowering.contrib.blocks import use_block_kernels
from onnxscript_ops.lowering.contrib.norms import fuse_skip_norms

__all__ = ["attend_in_place", "drop_query_counts", "fuse_skip_norms", "use_block_kernels"]
