"""Keeps empty tensors from the kernels that reject them, or crash on them, on a GPU."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Dim, Tensor, cond, extremes, full, is_static, non_negative
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.graph.size import reads_in
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering

#: Operators that the provider runs with the channels last. It transposes once for a whole chain of
#: them, which a branch would break.
_ON_IMAGES = frozenset("AveragePool Conv ConvTranspose GlobalAveragePool MaxPool".split())
_ON_ROWS = frozenset("ReduceMax ReduceMin ScatterND Softmax TopK".split())
_FRAGILE = _ON_IMAGES | _ON_ROWS | {"DequantizeLinear", "InstanceNormalization", "MatMul"}


def skip_empty_operands(lowering: Lowering) -> None:
    """Replace a fragile node by its result, where a static size of its operand is 0."""

    def rule(node: ir.Node, request: Request) -> list[Tensor] | None:
        return _of_nothing(node) if _load(node, request) == 0 else None

    if any(node.op_type in _FRAGILE for node in lowering.graph.all_nodes()):
        rewrite(lowering.graph, lowering.builder, rule)


def branch_round_empty_operands(lowering: Lowering) -> None:
    """Put a fragile node under an If, where a dynamic size may be 0.

    The host knows the condition.
    """
    builder, guarded = lowering.builder, set()

    def rule(node: ir.Node, request: Request) -> Any:
        load = None if node in guarded else _load(node, request)
        if load is None or is_static(load) or non_negative(load - 1):
            return None
        if node.op_type in _ON_IMAGES and not _is_found_by_the_graph(request.inputs[0]):
            return None

        def as_it_was() -> list[Tensor]:
            del builder.memo.maps[1][request.key()]  # so that the node is recorded anew
            results = builder.record(request)
            guarded.add(results[0].ir.producer())
            return results

        results = cond(load > 0, as_it_was, lambda: _of_nothing(node))
        if builder.operands(node)[0].dtype in (torch.float16, torch.float32):
            lowering.device_branches.add(results[0].ir.producer())
        return results

    rewrite(lowering.graph, builder, rule)


def _load(node: ir.Node, request: Request) -> Dim | None:
    """A size that is 0 where the kernel would fail. None if it never does, or we cannot tell."""
    x = next(iter(request.inputs), None)
    if node.op_type not in _FRAGILE or node.domain or x is None or not x.has_shape:
        return None
    results = [current().tensors[value] for value in node.outputs]
    if not all(y.has_shape for y in results):
        return None
    sources = {read.source.ir for y in results for size in y.shape for read in reads_in(size)}
    if sources & set(node.outputs):
        return None
    if node.op_type == "MatMul":
        return x.shape[-1]
    return results[0].numel if node.op_type in (*_ON_IMAGES, "TopK") else x.numel


def _of_nothing(node: ir.Node) -> list[Tensor]:
    results = [current().tensors[value] for value in node.outputs]
    ends = dict(zip(("ReduceMax", "ReduceMin"), extremes(results[0].dtype)))
    return [full(y.shape, ends.get(node.op_type, 0), y.dtype) for y in results]


def _is_found_by_the_graph(images: Any) -> bool:
    """Whether the number of images is computed, as that of detections is, and is not an input's."""
    return any(read.source.ir.producer() for read in reads_in(images.shape[0]))
