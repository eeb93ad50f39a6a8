"""The three entry points, which take a PyTorch model or one call to an ONNX graph."""
