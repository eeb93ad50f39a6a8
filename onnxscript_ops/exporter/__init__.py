"""From a PyTorch model to an ONNX graph: capture, the walk, the passes, and the three entry points."""
