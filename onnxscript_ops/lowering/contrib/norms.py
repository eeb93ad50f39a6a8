"""A residual sum and the RMS norm after it as one kernel of ONNX Runtime's own.

In a step of decoding, the two standard kernels cost several times as much as this one.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.rewriting import Rules, foreign

fuse_skip_norms = Rules("fuse_skip_norms")
_FUSED = "SkipSimplifiedLayerNormalization"


def _scale_and_epsilon(norm: ir.Node, x: Tensor) -> tuple[Tensor, float] | None:
    """The node's scale and epsilon, if it normalises the last axis of `x` with a stored scale."""
    if norm.op_type != "RMSNormalization" or norm.inputs[0] is not x.ir:
        return None
    scale, request = current().operands(norm)[1], current().request_of(norm)
    if request is None or request.attributes.get("axis", -1) not in (-1, x.ndim - 1):
        return None
    fits = scale.dtype == x.dtype and list(scale.shape) == [x.shape[-1]]
    is_stored = scale.ir.producer() is None and scale.contents is not None
    return (scale, request.attributes.get("epsilon", 1e-5)) if fits and is_stored else None


@fuse_skip_norms.matching("Add")
def _sum(total: Tensor) -> Tensor | None:
    terms = total.made_by("Add") or ()
    if total.dtype != torch.float32 or total.ndim != 3:
        return None
    if not all(x.has_shape and x.shape == total.shape for x in terms):
        return None
    for norm in total.ir.consumers():
        if found := _scale_and_epsilon(norm, total):
            statistic = total.dtype, [*total.shape[:-1], 1]
            kinds = [(total.dtype, total.shape), statistic, statistic, (total.dtype, total.shape)]
            return foreign("com.microsoft", _FUSED, [*terms, found[0]], kinds, epsilon=found[1])[3]
    return None


@fuse_skip_norms.matching("RMSNormalization")
def _norm(y: Tensor) -> Tensor | None:
    """The fused kernel's first result, if that is this norm."""
    norm = y.ir.producer()
    assert norm is not None
    x = current().operands(norm)[0]
    fused = x.ir.producer()
    if fused is None or fused.op_type != _FUSED or x.ir.index() != 3:
        return None
    found = _scale_and_epsilon(norm, x)
    theirs = fused.inputs[2], fused.attributes["epsilon"].value
    is_same = found is not None and (found[0].ir, found[1]) == theirs
    return current().tensors[fused.outputs[0]] if is_same else None
