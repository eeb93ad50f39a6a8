"""What ONNX Runtime makes of a graph."""

import collections
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime


def runtime_op_types(program):
    """The nodes that are left once the runtime has fused what it can."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        serialized = ir.to_proto(program.model).SerializeToString()
        onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)
