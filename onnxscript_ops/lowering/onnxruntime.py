"""Passes for ONNX Runtime alone: its quick forms, and what its optimizer must not get hold of."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_ops.graph import Tensor, op, where
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.lowering.target import Lowering, optimization
from onnxscript_ops.numerics import elementary, resizing
from onnxscript_ops.numerics.facts import may_be_negative_zero
from onnxscript_ops.numerics.resampling import CUBIC

#: The optimizer looks through these, or removes them before it looks for a norm.
_TRANSPARENT = ("Cast", "Identity", "Expand", "Reshape", "Dropout", "Slice")

tune_for_onnxruntime = Rules("tune_for_onnxruntime")
trust_extremes_with_nan = Rules("trust_extremes_with_nan")


@trust_extremes_with_nan.replacing("PassingNaNOn")
def _bare_extreme(*operands: Tensor, op_type: str) -> Tensor:
    """Its Max, Min and Clip pass NaN on by themselves."""
    return getattr(op, op_type)(*operands)


@tune_for_onnxruntime.replacing("Select")
def _keeping_the_sign_of_zero(condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Where drops it from the first of the two values. Few of its other uses could show that."""
    if not may_be_negative_zero(a):
        return None
    if not may_be_negative_zero(b):
        return where(condition ^ True, b, a)  # the runtime would undo a Not, and swap them back
    lost = condition & (a == 0) & (op.Reciprocal(a) < 0)
    return where(condition, a, b) * elementary.minus_one_if(lost, a.dtype)


@tune_for_onnxruntime.replacing("Softplus")
def _softplus(x: Tensor) -> Tensor | None:
    """The kernel is not vectorised, and takes twice as long as the formula."""
    return elementary.softplus(x) if x.dtype.itemsize >= 4 else None


@tune_for_onnxruntime.replacing("Resized")
def _cubic_resize(x: Tensor, **settings: Any) -> Tensor | None:
    """The kernel takes many times as long as the sums of taps."""
    return resizing.blended(x, **settings) if settings["kind"] is CUBIC else None


def hide_near_norms(lowering: Lowering) -> None:
    """Spell the Add in every sqrt(mean + eps) as Sum, which is the same.

    The optimizer takes such a chain for a layer or RMS norm, without a look at the order of
    operands, the exponent, the axes or eps. It may have a true RMS norm, whose Add the workaround
    marks as tolerant, unless a Sub before it could pass for the centring of a layer norm.
    """
    for root in lowering.graph.all_nodes():
        add = _producer(root.inputs[0]) if root.op_type == "Sqrt" else None
        if add is None or add.op_type != "Add" or add.domain:
            continue
        means = [
            node for node in map(_producer, add.inputs) if node and node.op_type == "ReduceMean"
        ]
        if means and (not _is_marked(add, lowering) or _squares_a_difference(means[0])):
            _as_sum(add, lowering)


def _is_marked(add: ir.Node, lowering: Lowering) -> bool:
    return add in lowering.builder.requests and lowering.builder.requests[add].tolerant


def _squares_a_difference(mean: ir.Node) -> bool:
    square = _producer(mean.inputs[0])
    source = square and _producer(square.inputs[0])
    return source is not None and source.op_type == "Sub"


def _producer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return _producer(node.inputs[0]) if node and node.op_type in _TRANSPARENT else node


@optimization
def keep_residuals_apart(lowering: Lowering) -> None:
    """Spell the Add before a LayerNormalization as Sum, which is the same.

    The optimizer would fuse the two into SkipLayerNormalization, whose CPU kernel is several times
    slower than both together, and less exact. A graph for tools that match patterns keeps its Add.
    """
    for norm in () if lowering.builder.assume_finite else lowering.graph.all_nodes():
        x = norm.inputs[0] if norm.op_type == "LayerNormalization" else None
        residual = x.producer() if x is not None and x.dtype == ir.DataType.FLOAT else None
        if residual is not None and residual.op_type == "Add" and not residual.domain:
            shapes = [None if term is None else term.shape for term in residual.inputs]
            if all(shape is not None and len(shape) == 3 for shape in shapes):
                _as_sum(residual, lowering)


def _as_sum(add: ir.Node, lowering: Lowering) -> None:
    add.op_type = "Sum"
    if request := lowering.builder.requests.get(add):
        request.op_type = "Sum"
