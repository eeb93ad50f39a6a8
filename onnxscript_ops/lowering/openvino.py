"""The forms of operators that OpenVINO has, but does not take or gets wrong."""

from __future__ import annotations

from onnxscript_ops.graph import Tensor
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering import onnxruntime
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.numerics.elementary import minus_one_if

mend_for_openvino = Rules("mend_for_openvino")


def restriction(request: Request) -> str | None:
    op_type, inputs = request.op_type, request.inputs
    if op_type == "Resize" and request.attributes.get("antialias"):
        return "ignores the antialias attribute of Resize"
    if op_type == "GridSample" and (x := inputs[0]) is not None and x.ndim != 4:
        return "samples only images"
    return onnxruntime.restriction(request)


@mend_for_openvino.replacing("Quotient")
def _without_remainder(a: Tensor, b: Tensor) -> Tensor:
    """Integer division of an exact multiple.

    OpenVINO divides a sum by a constant in floats, and rounds.
    """
    modulus = abs(b) * minus_one_if(a < 0, a.dtype) if a.dtype.is_signed else b
    return (a - a % modulus) / b
