"""Passes for ONNX Runtime alone: its quick forms, and what its optimizer must not get hold of."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor, op, squeeze, where
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering.rewriting import Rules, readers
from onnxscript_ops.lowering.target import Lowering, optimization
from onnxscript_ops.numerics import elementary, resizing, sliding
from onnxscript_ops.numerics.facts import may_be_negative_zero
from onnxscript_ops.numerics.resampling import CUBIC
from onnxscript_ops.numerics.sliding import Window

#: Operators that the optimizer looks through, or removes before it looks for a norm.
_TRANSPARENT = ("Cast", "Identity", "Expand", "Reshape", "Dropout", "Slice")

tune_for_onnxruntime = Rules("tune_for_onnxruntime")
trust_extremes_with_nan = Rules("trust_extremes_with_nan")
compare_for_nan = Rules("compare_for_nan")


def restriction(request: Request) -> str | None:
    right = request.inputs[1] if request.op_type == "MatMul" else None
    if right is not None and right.has_shape and right.ndim == 1:
        return "fuses a Transpose wrongly into a product with a vector"
    return None


@trust_extremes_with_nan.replacing("PassingNaNOn")
def _bare_extreme(*operands: Tensor, op_type: str) -> Tensor:
    """Max, Min or Clip without a guard, since ONNX Runtime's kernels pass NaN on."""
    return getattr(op, op_type)(*operands)


@tune_for_onnxruntime.replacing("Select")
def _keeping_the_sign_of_zero(condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """A Where that keeps -0.0, whose sign the kernel drops from the first of its two values."""
    if not may_be_negative_zero(a):
        return None
    if not may_be_negative_zero(b):
        return where(condition ^ True, b, a)  # the runtime would undo a Not, and swap them back
    lost = condition & (a == 0) & (op.Reciprocal(a) < 0)
    return where(condition, a, b) * elementary.minus_one_if(lost, a.dtype)


@tune_for_onnxruntime.replacing("Softplus")
def _softplus(x: Tensor) -> Tensor | None:
    """Softplus by its formula. The kernel is not vectorised, and takes twice as long."""
    return elementary.softplus(x) if x.dtype.itemsize >= 4 else None


@tune_for_onnxruntime.replacing("Resized")
def _cubic_resize(x: Tensor, **settings: Any) -> Tensor | None:
    """Cubic resizing as sums of taps, which take a fraction of the kernel's time."""
    return resizing.blended(x, **settings) if settings["kind"] is CUBIC else None


@tune_for_onnxruntime.replacing("Where")
def _shrink(condition: Tensor, zero: Tensor, x: Tensor) -> Tensor | None:
    """where(|x| <= limit, 0, x). Where branches on each element, and arithmetic does not."""
    size, limit = condition.made_by("LessOrEqual") or (None, None)
    source = size.made_by("Abs") if size is not None else None
    if limit is None or not source or source[0].ir is not x.ir or zero.literal != 0:
        return None
    if not x.is_float or limit.literal is None or not 0 <= limit.literal < torch.finfo(x.dtype).max:
        return None
    clipped = op.Clip(x, -limit.literal, limit)
    return x - clipped * (clipped == x).to(x.dtype)


@tune_for_onnxruntime.matching("Conv")
def _sequence_as_image(y: Tensor) -> Tensor | None:
    """A depthwise or wide 1-D convolution as a 2-D one, which is up to four times as fast."""
    x, weight, *bias = y.made_by("Conv") or (y, y)
    if y.ndim != 3 or y.dtype != torch.float32 or weight.weight is None or y.attribute("auto_pad"):
        return None
    groups, (*channels, length) = y.attribute("group") or 1, weight.weight.shape
    is_depthwise = groups > 1 and channels == [groups, 1]
    if not (is_depthwise or (length != 1 and all(n % 16 == 0 for n in channels))):
        return None
    settings = (y.attribute(name) for name in ("strides", "pads", "dilations"))
    windows = [Window(1), *sliding.from_attributes([length], *settings)]
    options = {"group": groups, "kernel_shape": [1, length], **sliding.attributes(windows)}
    shape = [*y.shape[:2], 1, y.shape[2]]
    return squeeze(op.Conv(x[:, :, None], weight[:, :, None], *bias, **options, shape=shape), 2)


@compare_for_nan.matching("IsNaN")
def _unequal_to_itself(found: Tensor) -> Tensor | None:
    """IsNaN as `x != x`. That is as quick on the CPU, and the WebGPU provider has no IsNaN."""
    node = found.ir.producer()
    assert node is not None
    (x,) = current().operands(node)
    if x.dtype != torch.float32:
        return None
    unequal = x != x
    # The optimizer would take a Not off a Where by swapping its values, and lose a zero's sign.
    chooses = any(reader.op_type == "Where" for reader in readers(found.ir))
    return unequal & unequal if chooses else unequal


def hide_near_norms(lowering: Lowering) -> None:
    """Spell every sqrt(mean + eps) as sqrt(mean - -eps), which is the same.

    The optimizer takes such a chain for a layer or RMS norm, without a look at the order of
    operands, the exponent, the axes or eps. It may have a true RMS norm, whose Add the workaround
    marks as tolerant, unless a Sub before it could pass for the centring of a layer norm.
    """
    for root in list(lowering.graph.all_nodes()):
        add = _producer(root.inputs[0]) if root.op_type == "Sqrt" else None
        if add is None or add.op_type != "Add" or add.domain:
            continue
        means = [
            node for node in map(_producer, add.inputs) if node and node.op_type == "ReduceMean"
        ]
        if means and (not _is_marked(add, lowering) or _squares_a_difference(means[0])):
            _as_difference(add, lowering)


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
    """Put a Reshape, which changes and copies nothing, between an Add and a LayerNormalization.

    The optimizer would fuse the two into SkipLayerNormalization, whose CPU kernel is several times
    slower than both together, and less exact. A graph for tools that match patterns gets none.
    """
    builder = lowering.builder
    for norm in () if builder.assume_finite else list(lowering.graph.all_nodes()):
        x = norm.inputs[0] if norm.op_type == "LayerNormalization" else None
        residual = x.producer() if x is not None and x.dtype == ir.DataType.FLOAT else None
        if residual is not None and residual.op_type == "Add" and not residual.domain:
            shapes = [None if term is None else term.shape for term in residual.inputs]
            if all(shape is not None and len(shape) == 3 for shape in shapes):
                with builder.at(norm):
                    total = builder.tensors[residual.outputs[0]]
                    norm.replace_input_with(0, op.Reshape(total, [0, 0, 0], shape=total.shape).ir)


def _as_difference(add: ir.Node, lowering: Lowering) -> None:
    builder = lowering.builder
    kept, negated = sorted(builder.operands(add), key=lambda x: x.value is not None)
    with builder.at(add):
        negated = -negated if negated.value is None else builder.constant(-negated.value)
    add.replace_input_with(0, kept.ir)
    add.replace_input_with(1, negated.ir)
    add.op_type = builder.requests[add].op_type = "Sub"
