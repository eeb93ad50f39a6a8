"""The restrictions that onnx-tensorrt's table of operators states, beyond their dtypes."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Unavailable
from onnxscript_ops.graph import Tensor
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering import loops
from onnxscript_ops.lowering.dead_code import is_used, subgraphs
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.lowering.target import Lowering

_MOST_RANKED = 3839
#: The parser takes a trip count from here on for none at all.
_ENDLESS = 2**31 - 1
_POOLS = ("AveragePool", "MaxPool")
#: The position of an input that must be known when the engine is built.
_CONSTANT_INPUT = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1} | {
    f"Reduce{kind}": 1 for kind in ("Max", "Mean", "Min", "Prod", "Sum")
}

widen_bytes = Rules("widen_bytes")


def restriction(request: Request) -> str | None:
    op_type, settings, inputs = request.op_type, request.attributes, request.inputs
    given = dict(enumerate(inputs))
    x, rank = inputs[0] if inputs else None, None
    if x is not None and x.has_shape:
        rank = x.ndim
    if (fixed := given.get(_CONSTANT_INPUT.get(op_type, -1))) is not None and fixed.value is None:
        return f"needs the axes of {op_type} to be constant"
    if op_type == "TopK" and (count := given[1]) is not None and count.value is not None:
        return f"ranks at most {_MOST_RANKED} elements" if count.value > _MOST_RANKED else None
    if op_type in _POOLS and (rank == 3 or set(settings.get("dilations", [1])) != {1}):
        return "pools only in two or three dimensions, without dilation"
    if op_type == "MaxPool" and request.outputs > 1:
        return "has no indices of MaxPool"
    if op_type == "Resize" and (settings.get("mode") == "cubic" or settings.get("antialias")):
        return "has no cubic or antialiased Resize"
    if op_type == "ScatterND" and settings.get("reduction", "none") != "none":
        return "has no ScatterND with a reduction"
    if op_type == "GridSample" and rank != 4:
        return "samples only images"
    if op_type == "DeformConv" and rank not in (3, 4):
        return "deforms only in one or two dimensions"
    if op_type in ("QuantizeLinear", "DequantizeLinear") and (zero := given.get(2)) is not None:
        if zero.dtype == torch.uint8 or zero.value is None or zero.value.any():
            return "quantizes only to signed types, with a constant zero point of 0"
    return None


@widen_bytes.matching("Cast")
def _without_bytes_between(y: Tensor) -> Tensor | None:
    """A cast through uint8 as a remainder, since uint8 may only enter and leave an engine."""
    narrow = y.made_by("Cast")
    source = narrow[0].made_by("Cast") if narrow and narrow[0].dtype == torch.uint8 else None
    return (source[0].to(torch.int64) % 256).to(y.dtype) if source else None


def refuse_what_is_left(lowering: Lowering) -> None:
    """Refuse what only the finished graph shows, such as float64, which TensorRT would round."""
    for node in lowering.graph.all_nodes():
        inner = [x.dtype for x in node.outputs if not x.is_graph_output()]
        if any(
            x is not None and x.dtype == ir.DataType.DOUBLE for x in (*node.inputs, *node.outputs)
        ):
            reason = "computes float64 in float32"
        elif node.op_type != "QuantizeLinear" and any(
            t and t.is_integer() and t.bitwidth < 32 for t in inner
        ):
            reason = "has no integers of under 32 bits between nodes"
        elif node.op_type == "LayerNormalization" and len(node.outputs) > 1:
            reason = "has no statistics of LayerNormalization"
        elif node.op_type != "Loop" or not (reason := _fault_of_loop(node, lowering.builder)):
            continue
        refusal = Unavailable(f"target {lowering.target.name!r} {reason}")
        lowering.refused.setdefault(node, (refusal, None))


def _fault_of_loop(node: ir.Node, builder: Builder) -> str:
    """Why TensorRT cannot run a Loop, if it cannot.

    Its parser makes a stacked result as long as the trip count, or else 1,024 rows long.
    """
    count = builder.operands(node)[0]
    has_count = count is not None and (count.literal or 0) < _ENDLESS
    if not loops.keeps_its_shapes(node, builder):
        return "needs what a loop carries to keep its shape"
    if any(map(is_used, loops.stacked_results(node))):
        if not (has_count and loops.runs_its_count(node, builder)):
            return "stacks a loop's results only if their number is known before it starts"
    if not has_count and is_used(subgraphs(node)[0].inputs[0]):
        return "numbers a loop's iterations only if it has a trip count"
    return ""
