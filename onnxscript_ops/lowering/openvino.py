"""The forms of operators that OpenVINO has, but does not take or gets wrong."""

from __future__ import annotations

from onnxscript_ops.graph.schemas import Request


def restriction(request: Request) -> str | None:
    op_type, inputs = request.op_type, request.inputs
    if op_type == "Resize" and request.attributes.get("antialias"):
        return "ignores the antialias attribute of Resize"
    if op_type == "GridSample" and (x := inputs[0]) is not None and x.ndim != 4:
        return "samples only images"
    return None
