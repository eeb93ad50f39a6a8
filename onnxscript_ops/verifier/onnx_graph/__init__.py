"""The ONNX model under test: reading it, cutting it into pieces, and adding nodes to those."""
