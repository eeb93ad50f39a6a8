"""Computes at export time the nodes that depend on no input and on no weight.

ONNX's reference implementation computes them, so that no installed runtime shapes the graph.
"""

from __future__ import annotations

import warnings

import numpy as np
import onnx_ir as ir
import torch
from onnx.reference import ReferenceEvaluator

from onnxscript_ops.graph import INTEGERS, Tensor, is_static
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import NEWEST_OPSET
from onnxscript_ops.graph.storage import LARGEST_NEW_CONSTANT, StoredTensor
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.lowering.target import Lowering, optimization

#: The operators that are folded. The reference computes these in a call or two of NumPy, and others
#: slowly or less exactly.
FOLDED = frozenset(
    """Abs Add And Cast Ceil Clip Concat ConstantOfShape Cos CumSum Div Equal Exp Expand Floor
    Gather Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log MatMul Max Min Mod Mul Neg Not Or
    Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceSum Reshape Round Sign Sin Slice Split Sqrt
    Squeeze Sub Tile Transpose Trilu Unsqueeze Where Xor""".split()
)
_NUMPY_DTYPES = frozenset((torch.bool, torch.float16, torch.float32, torch.float64, *INTEGERS))


@optimization
def fold_constants(lowering: Lowering) -> None:
    builder = lowering.builder
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for node in lowering.graph.all_nodes():
            if _may_fold(node, builder):
                for value, contents in zip(node.outputs, _computed(node, builder)):
                    builder.replace(builder.tensors[value], builder.constant(contents))


def _may_fold(node: ir.Node, builder: Builder) -> bool:
    if node.op_type not in FOLDED or node not in builder.requests or is_check(node):
        return False
    operands: list[Tensor] = [x for x in builder.operands(node) if x is not None]
    if any(x.value is None or x.dtype not in _NUMPY_DTYPES for x in operands):
        return False
    read = sum(x.numel * x.dtype.itemsize for x in operands)
    return all(
        not y.ir.is_graph_output()
        and y.dtype in _NUMPY_DTYPES
        and y.has_shape
        and is_static(*y.shape)
        and (y.numel <= LARGEST_NEW_CONSTANT or y.numel * y.dtype.itemsize <= read)
        for y in map(builder.tensors.__getitem__, node.outputs)
    )


def _computed(node: ir.Node, builder: Builder) -> list[torch.Tensor]:
    """The results, or none if the node is invalid, as it may be in a branch that is never taken."""
    operands = builder.operands(node)
    proto = ir.serde.serialize_node(
        ir.Node("", node.op_type, [], node.attributes.values(), outputs=[])
    )
    proto.input.extend("" if x is None else f"in{index}" for index, x in enumerate(operands))
    proto.output.extend(f"out{index}" for index in range(len(node.outputs)))
    feeds = {name: StoredTensor(x.value).numpy() for name, x in zip(proto.input, operands) if name}
    if node.op_type in ("Div", "Mod") and not operands[1].is_float and not feeds["in1"].all():
        return []  # it is to fail when it runs
    try:
        arrays = ReferenceEvaluator(proto, opsets={"": NEWEST_OPSET}).run(None, feeds)
    except (IndexError, ValueError, TypeError, RuntimeError):
        return []
    results = [torch.from_numpy(np.array(array, order="C")) for array in arrays]
    expected = map(builder.tensors.__getitem__, node.outputs)
    agree = all((a.dtype, tuple(a.shape)) == (b.dtype, b.shape) for a, b in zip(results, expected))
    return results if agree else []


def copy_constants_for_subgraphs(lowering: Lowering) -> None:
    """Give each subgraph its own copy of a small constant that another graph reads too.

    ONNX Runtime keeps a constant on one device. If that is the host, for a Loop's first state, a
    GPU kernel in the body is handed the host's memory, and fails.
    """
    builder, copies = lowering.builder, {}
    owners: dict[ir.Value, ir.Graph | None] = {}
    for node in lowering.graph.all_nodes():
        for place, value in enumerate(node.inputs):
            contents = builder.tensors[value].value if value in builder.tensors else None
            if value is None or contents is None or contents.numel() > LARGEST_NEW_CONSTANT:
                continue
            if owners.setdefault(value, node.graph) is not node.graph:
                if (value, node.graph) not in copies:
                    copies[value, node.graph] = builder.new_constant(contents)
                node.replace_input_with(place, copies[value, node.graph].ir)
