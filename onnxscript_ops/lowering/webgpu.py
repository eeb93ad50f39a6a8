"""The forms of operators that ONNX Runtime's WebGPU provider has, but rejects or gets wrong."""

from __future__ import annotations

import itertools
import math
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Dim, Tensor, is_static, item, narrow, op, pad, reshape
from onnxscript_ops.graph.builder import origin_of
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.lowering import onnxruntime
from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.lowering.fusions import either_way
from onnxscript_ops.lowering.legalization import kernel
from onnxscript_ops.lowering.rewriting import Rules, hand_over
from onnxscript_ops.lowering.target import Lowering
from onnxscript_ops.numerics.elementary import odd_series_near_zero

#: A shader may be limited to 8 buffers, and one is the input.
_MOST_PIECES = 7
_ERF = [2 / math.sqrt(math.pi) * factor for factor in (1, -1 / 3, 1 / 10)]

mend_for_webgpu = Rules("mend_for_webgpu")


def restriction(request: Request) -> str | None:
    op_type, settings, x = request.op_type, request.attributes, next(iter(request.inputs), None)
    is_volume = x is not None and x.has_shape and x.ndim > 4
    if op_type == "ConvTranspose" and is_volume:
        return "has no transposed convolution of volumes"
    if op_type == "Conv" and is_volume and settings.get("group", 1) > 1:
        return "has no grouped convolution of volumes"
    if op_type == "MaxPool" and request.outputs > 1:
        return "has no indices of MaxPool"
    if op_type == "Resize" and settings.get("antialias"):
        return "has no antialiased Resize"
    return onnxruntime.restriction(request)


@mend_for_webgpu.replacing("Conv")
def _conv_padded_at_the_end(x: Tensor, weight: Tensor, *bias: Tensor, **settings: Any) -> Any:
    """Mend a padded convolution that the provider would mistake for a product of matrices.

    It does so if the kernel has one element, or the image's size, and looks for padding only at the
    start of each axis.
    """
    rank = x.ndim - 2
    widths = settings.get("pads") or [0] * 2 * rank
    if rank > 2 or any(widths[:rank]) or settings.get("group", 1) > 1:
        return None
    source = x.ir.producer()
    is_padded = source is not None and source.op_type == "Pad"  # the optimizer would fold that in
    sizes = list(zip(x.shape[2:], weight.shape[2:]))
    may_fill = is_padded or all(a == b or not is_static(a, b) for a, b in sizes)
    if not (is_padded or any(widths)) or not (may_fill or set(weight.shape[2:]) == {1}):
        return None
    padded = pad(x, {axis: (0, after) for axis, after in enumerate(widths[rank:], 2)})
    return op.Conv(op.Concat(padded, axis=0), weight, *bias, **settings | {"pads": None})


@mend_for_webgpu.replacing("Split")
def _many_pieces(x: Tensor, lengths: Tensor | None = None, axis: int = 0, **_: int) -> Any:
    if lengths is None or not is_static(lengths.numel) or lengths.numel <= _MOST_PIECES:
        return None
    sizes: list[Dim] = list(lengths.entries or _items(lengths))
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def _items(vector: Tensor) -> list[Dim]:
    if vector.value is not None:
        return vector.value.tolist()
    return [item(vector[place], is_count=True) for place in range(int(vector.numel))]


@mend_for_webgpu.replacing("Expand")
def _expand_a_byte(x: Tensor, shape: Tensor) -> Tensor | None:
    """Expand a uint8 scalar as a vector, since the kernel takes no scalar of that type."""
    if x.dtype != torch.uint8 or x.ndim or shape.numel == 0:
        return None
    return op.Expand(reshape(x, [1]), shape)


@mend_for_webgpu.replacing("Erf")
def _erf(x: Tensor) -> Tensor | None:
    """Erf by a series near 0, where the kernel's error is absolute and not relative."""
    return odd_series_near_zero(x, _ERF, kernel("Erf", x)) if x.dtype == torch.float32 else None


@mend_for_webgpu.matching("Mul")
def _silu(y: Tensor) -> Tensor | None:
    """Keep x * sigmoid(a * x) from being fused, by a copy of x.

    The fused kernel subtracts from 1 where x is negative, which loses a small result's digits.
    """
    for x, gate in either_way(y, "Mul") if y.dtype == torch.float32 else ():
        for argument in gate.made_by("Sigmoid") or ():
            if any(z.ir is x.ir for z in (argument, *(argument.made_by("Mul") or ()))):
                return reshape(op.Concat(reshape(x, x.shape or [1]), axis=0), x.shape) * gate
    return None


def branch_on_the_host(lowering: Lowering) -> None:
    """Give each If a string for its first result, so that the provider leaves it to the CPU.

    In an If of its own, version 0.5 copies between host and device without waiting for the device,
    and a node that runs on the host there reads or gives zeros. The arms still run on the device.
    """
    builder = lowering.builder
    for old in list(lowering.graph.all_nodes()):
        if old.op_type != "If" or old in lowering.device_branches:
            continue
        for arm in subgraphs(old):
            text = ir.node("Constant", [], {"value": ir.StringTensor([b""], shape=ir.Shape([1]))})
            text.metadata_props.update(origin_of(old))
            arm.append(text)
            arm.outputs.insert(0, _as_text(text.outputs[0]))
        new = ir.Node(
            "", "If", old.inputs, old.attributes.values(), num_outputs=len(old.outputs) + 1
        )
        new.metadata_props.update(origin_of(old))
        _as_text(new.outputs[0])
        old.append(new)
        for value, heir in zip(old.outputs, new.outputs[1:]):
            like = builder.tensors[value]
            hand_over(value, builder.wrap(heir, like.dtype, like.shape))
        old.attributes.clear()
        assert old.graph is not None
        old.graph.remove(old, safe=True)


def _as_text(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(ir.DataType.STRING), ir.Shape([1])
    return value
