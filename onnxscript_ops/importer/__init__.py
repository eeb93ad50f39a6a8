"""Brings ONNX that others wrote into our graph: nodes of any opset, scripts and whole graphs."""
