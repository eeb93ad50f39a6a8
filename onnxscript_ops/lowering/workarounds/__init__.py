"""Exact replacements for ONNX operators that an opset or a runtime lacks, or gets wrong."""
