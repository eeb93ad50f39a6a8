"""Computes at export time the nodes that depend on no input and on no weight.

ONNX Runtime computes them, all in one run, so the values are those that it would have given.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops import runtimes, targets
from onnxscript_ops.graph import Tensor, is_static
from onnxscript_ops.graph.builder import RANDOM_OPS, Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.graph.storage import LARGEST_NEW_CONSTANT
from onnxscript_ops.lowering.dead_code import subgraphs

#: Runtimes recognise a quantized model by these.
_KEPT = RANDOM_OPS | {"QuantizeLinear", "DequantizeLinear"}


def fold_constants(model: ir.Model, builder: Builder) -> None:
    known: set[ir.Value] = set()
    nodes = []
    for node in model.graph.all_nodes():
        operands = [x for x in node.inputs if x is not None]
        if all(x in known or _is_constant(builder.tensors.get(x)) for x in operands):
            if _may_fold(node, builder):
                nodes.append(node)
                known.update(node.outputs)
    folded = set(nodes)
    wanted = [v for n in nodes for v in n.outputs if any(c not in folded for c in v.consumers())]
    if not wanted:
        return
    try:
        results = runtimes.resolve().load(_model_of(nodes, wanted, model), optimize=False).run({})
    except runtimes.RuntimeFailure:  # a node may be invalid in a branch that is never taken
        return
    for value, contents in zip(wanted, results, strict=True):
        replacement = builder.constant(contents.clone())
        replacement.annotate()
        value.replace_all_uses_with(replacement.ir)


def _is_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.value is not None


def _may_fold(node: ir.Node, builder: Builder) -> bool:
    if node not in builder.operands or node.op_type in _KEPT or subgraphs(node):
        return False
    if builder.target.is_standard:  # the node may have no sound kernel in ONNX Runtime
        request = Request(node.op_type, builder.operands[node], {})
        if not targets.find(targets.DEFAULT_TARGET).accepts(request, builder.opset):
            return False
    sizes = [x.numel * x.dtype.itemsize for x in builder.operands[node] if x is not None]
    for value in node.outputs:
        tensor = builder.tensors[value]
        if value.is_graph_output() or not tensor.has_shape or not is_static(*tensor.shape):
            return False
        if tensor.numel > LARGEST_NEW_CONSTANT and tensor.numel * tensor.dtype.itemsize > sum(
            sizes
        ):
            return False
    return True


def _model_of(nodes: list[ir.Node], wanted: list[ir.Value], like: ir.Model) -> bytes:
    copies: dict[ir.Value, ir.Value] = {}
    graph = ir.Graph([], [], nodes=[], opset_imports={"": like.opset_imports[""]}, name="constants")
    for node in nodes:
        for x in node.inputs:
            if x is not None and x not in copies:
                copies[x] = ir.Value(name=f"c{len(copies)}", const_value=x.const_value)
                graph.register_initializer(copies[x])
        inputs = [None if x is None else copies[x] for x in node.inputs]
        twin = ir.Node(
            "", node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs)
        )
        graph.append(twin)
        copies.update(zip(node.outputs, twin.outputs))
    graph.outputs.extend(copies[value] for value in wanted)
    return ir.to_proto(ir.Model(graph, ir_version=like.ir_version)).SerializeToString()
