"""What must stay in float32 whatever the samples show, because other inputs could break it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
import torch

from onnxscript_ops.precision import recurrence
from onnxscript_ops.precision.operators import (
    ARITHMETIC,
    MOVES,
    PRODUCTS,
    operands,
    stored_source,
    weight_of,
)
from onnxscript_ops.precision.running import contents

_HALF = torch.finfo(torch.float16)
_COUNTS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)

_HUGE = "it meets a constant that float16 cannot hold, such as a mask's"
_TINY = "it meets a constant that is too small for float16"
_COUNTED = "it reads a size, a position or a sum, which other inputs can make large"
_STEEP = "it reads a power or a reciprocal, which other inputs can make overflow"
_NEAR_ZERO = "it leads to a divisor, a root or a logarithm, and could underflow"
_ANGLE = "it leads to an angle or a rounding, which needs every digit"
_DECISION = "it leads to a comparison or an index, which a rounding could change"
_ANY_LENGTH = "it sums over an axis that can have any length"
_CARRIED = "it updates a value from step to step, so its roundings add up"

_UNBOUNDED = {
    **dict.fromkeys(("CumSum", "Range", "ReduceSum", "ReduceSumSquare"), _COUNTED),
    **dict.fromkeys(("Cosh", "Exp", "Pow", "Reciprocal", "ReduceProd", "Sinh"), _STEEP),
}
#: Operators whose results are of ordinary size whatever they are given.
_BOUNDED = frozenset(
    """Attention Cos Erf GroupQueryAttention InstanceNormalization LayerNormalization
    RMSNormalization Sigmoid Sign Sin Softmax Tanh""".split()
)
#: For each operator that magnifies the rounding of an operand: that operand, and why.
_DELICATE = {
    "Div": (1, _NEAR_ZERO),
    **dict.fromkeys(("Log", "Reciprocal", "Sqrt"), (0, _NEAR_ZERO)),
    **dict.fromkeys(("Ceil", "Cos", "Floor", "Mod", "Round", "Sin", "Tan"), (0, _ANGLE)),
    "GridSample": (1, _ANGLE),
}
_DECISIONS = frozenset(
    "ArgMax ArgMin Cast Equal Greater GreaterOrEqual Less LessOrEqual TopK".split()
)
_SUMS = ("Add", "Sub", "Sum")


def hazards(graph: ir.Graph, state: int) -> dict[ir.Node, str]:
    """Nodes that must stay wide, each with the reason. The last `state` inputs are carried."""
    nodes = list(graph.all_nodes())
    found = dict(_before_delicate_operands(nodes)) | dict(_after_unbounded_values(nodes))
    found |= dict.fromkeys(recurrence.accumulating(graph, state), _CARRIED)
    found |= dict.fromkeys(recurrence.in_converging_loops(graph), recurrence.CONVERGING)
    for node in nodes:
        if node.op_type == "Div" and stored_source(node.inputs[1]) is None:
            found.setdefault(node, "it divides by a value that could underflow")
        elif node.op_type in ("MatMul", "Gemm") and not _has_fixed_depth(node):
            found.setdefault(node, _ANY_LENGTH)
    return found


def unfit(value: ir.Value) -> str | None:
    """Why float16 cannot hold a stored value. Small entries of a larger tensor are measured."""
    sizes = contents(value).abs()
    largest = sizes.nan_to_num(0, 0).max().item() if sizes.numel() else 0.0
    if largest > _HALF.max / 2:
        return _HUGE
    return _TINY if sizes.numel() == 1 and 0 < largest < _HALF.smallest_normal else None


def _has_fixed_depth(node: ir.Node) -> bool:
    a, b = (None if x is None else x.shape for x in node.inputs[:2])
    rows = b and b[-1 if node.attributes.get_int("transB", 0) or len(b) == 1 else -2]
    columns = a and a[0 if node.attributes.get_int("transA", 0) else -1]
    return isinstance(rows, int) or isinstance(columns, int)


def _after_unbounded_values(nodes: list[ir.Node]) -> Iterator[tuple[ir.Node, str]]:
    """The nodes that take a value too large or too small for float16, each with the reason.

    Such a value stays unbounded until it is combined with data. A mask outlasts that too.
    """
    marks: dict[ir.Value, str | None] = {}
    for node in nodes:
        inputs = list(operands(node).values())
        for x in inputs:
            if x.const_value is not None and x not in marks:
                marks[x] = unfit(x)
        reasons = [reason for x in inputs if (reason := marks.get(x))]
        reason = _HUGE if _HUGE in reasons else next(iter(reasons), None)
        if (weight := weight_of(node)) is not None:  # a layer's range is measured
            reason = marks.get(weight)
        if reason:
            yield node, reason
        meets_data = any(not marks.get(x) and stored_source(x) is None for x in inputs)
        if node.op_type in _BOUNDED or weight is not None or (meets_data and reason != _HUGE):
            reason = None
        marks.update(dict.fromkeys(node.outputs, reason or _unbounded(node)))


def _unbounded(node: ir.Node) -> str | None:
    first = next(iter(node.inputs), None)
    if node.op_type == "Cast" and first is not None and first.dtype in _COUNTS:
        return _COUNTED
    if node.op_type == "Div" and stored_source(first) is not None:
        return _STEEP
    return _UNBOUNDED.get(node.op_type)


def _before_delicate_operands(nodes: list[ir.Node]) -> Iterator[tuple[ir.Node, str]]:
    """The nodes that lead to a delicate operand, back to the last layer or norm.

    Only an angle is followed through a sum of two tensors, which is mostly a residual connection.
    """
    marks: dict[ir.Value | None, str] = {}
    for node in reversed(nodes):
        reason = next((marks[x] for x in node.outputs if x in marks), None)
        inputs = list(operands(node).values())
        is_layer = node.op_type in PRODUCTS or node.op_type.endswith("Normalization")
        adds_data = node.op_type in _SUMS and not any(map(stored_source, inputs))
        if reason and not is_layer and not (adds_data and reason != _ANGLE):
            if node.op_type in ARITHMETIC:
                yield node, reason
            if node.op_type in ARITHMETIC | MOVES or node.op_type.startswith(("Reduce", "Pow")):
                marks.update(dict.fromkeys(inputs, reason))
        if node.op_type in _DELICATE and not node.domain:
            index, reason = _DELICATE[node.op_type]
            marks[node.inputs[index]] = reason
        elif node.op_type in _DECISIONS and (kind := node.outputs[-1].dtype) is not None:
            if not kind.is_floating_point():
                marks.update(dict.fromkeys(inputs, _DECISION))
