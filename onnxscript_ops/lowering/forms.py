"""Chooses the form of a composite by the kernels that the opset and the target have."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.graph import (
    Tensor,
    assumes_finite,
    expand,
    is_static,
    narrow,
    op,
    reshape,
    wide,
)
from onnxscript_ops.graph.builder import RESHAPES
from onnxscript_ops.graph.context import current, opset
from onnxscript_ops.graph.labels import are_labelled_equal
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.graph.size import broadcast_size
from onnxscript_ops.lowering.fusions import either_way
from onnxscript_ops.lowering.legalization import native
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.attention import as_bias, attend_in_steps, unexpanded

choose_forms = Rules("choose_forms")


def steps_in_native_types(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor:
    """Attention in steps, in a half type where the target computes in it, and else in float32."""
    products, scores = (
        q.dtype if native(name, q.dtype) else wide(q.dtype) for name in ("MatMul", "Add")
    )
    y = attend_in_steps(
        q.to(products), k.to(products), v.to(products), mask, causal, scale, grouped, dtype=scores
    )
    return y.to(q.dtype)


@choose_forms.replacing("DotProductAttention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor:
    if (
        assumes_finite()
        and q.dtype == torch.float32
        and not _fits_one_node(q, k, v, scale, grouped)
    ):
        if not causal and scale and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            return _textbook_attention(q, k, v, mask, scale)
    if not _fits_one_node(q, k, v, scale, grouped):
        return steps_in_native_types(q, k, v, mask, causal=causal, scale=scale, grouped=grouped)
    result, dtype = q.dtype, q.dtype if native("MatMul", q.dtype) else wide(q.dtype)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is not None:  # Attention pads a mask that is short of keys, and kernels want each query
        mask = unexpanded(mask)
        mask = mask.to(dtype) if mask.is_float else mask
        mask = expand(mask, [*(1, 1, *mask.shape[:-2])[-2:], q.shape[2], k.shape[2]])
    shape = [*q.shape[:3], v.shape[3]]
    return op.Attention(q, k, v, mask, is_causal=int(causal), scale=scale, shape=shape).to(result)


def _textbook_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Attention as the first exports of BERT spell it, which tools that match patterns look for."""
    scores = q @ k.mT / (1 / scale)
    if mask is not None:
        scores = scores + _textbook_bias(unexpanded(mask))
    return op.Softmax(scores, axis=-1) @ v


def _textbook_bias(mask: Tensor) -> Tensor:
    if mask.is_float or mask.ndim != 4 or mask.shape[1:3] != (1, 1):
        return as_bias(mask, torch.float32)
    batch, keys = mask.shape[0], mask.shape[3]
    rows = op.Unsqueeze(reshape(mask, [batch, keys]), [1], shape=[batch, 1, keys])
    seen = op.Unsqueeze(rows, [2], shape=mask.shape).to(torch.float32)
    return (1 - seen) * torch.finfo(torch.float32).min


def _fits_one_node(q: Tensor, k: Tensor, v: Tensor, scale: float, grouped: bool) -> bool:
    """Whether ONNX's Attention operator can compute this call."""
    return (
        signature("Attention", opset()) is not None
        and q.dtype != torch.float64  # the scale is a float32 attribute
        and q.ndim == k.ndim == v.ndim == 4
        and are_labelled_equal(q.shape[0], k.shape[0], v.shape[0])  # the kernel compares them
        and k.shape[1] == v.shape[1]
        and (grouped or q.shape[1] == k.shape[1])
        and is_static(q.shape[1], k.shape[1], q.shape[3], v.shape[3])
        and 0 not in (*q.shape, *k.shape, *v.shape)
        and scale > 0
    )


def has_equal_halves(table: Tensor) -> bool:
    """Whether the last axis is provably some vector twice over."""
    if table.value is not None:
        first, second = table.value.chunk(2, -1)
        return torch.equal(first, second)
    if parts := table.made_by("Concat"):
        on_last_axis = table.attribute("axis") in (-1, table.ndim - 1)
        return on_last_axis and len(parts) == 2 and parts[0].ir is parts[1].ir
    for source, factor in either_way(table, "Mul"):
        if factor.shape == ():
            return has_equal_halves(source)
    for op_type in ("Cast", "Cos", "Sin", "Expand", "Reshape", "Unsqueeze", "Squeeze"):
        if (operands := table.made_by(op_type)) and operands[0].has_shape:
            return operands[0].shape[-1:] == table.shape[-1:] and has_equal_halves(operands[0])
    return False


@choose_forms.replacing("Rotary")
def _rotary_node(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if x.ndim != 4 or not native("RotaryEmbedding", x.dtype) or cos.shape != sin.shape:
        return None
    sizes = (1,) * (4 - cos.ndim) + cos.shape
    head_axis = next((axis for axis in (1, 2) if sizes[axis] == 1), None)
    if head_axis is None or not isinstance(x.shape[head_axis], int) or sizes[3] != x.shape[3]:
        return None
    if not (has_equal_halves(cos) and has_equal_halves(sin)):
        return None
    x = expand(x, list(map(broadcast_size, x.shape, sizes)))
    length, half = x.shape[3 - head_axis], x.shape[3] // 2
    cos, sin = (
        expand(
            narrow(reshape(table, [sizes[0], sizes[3 - head_axis], sizes[3]]), 2, 0, half),
            [x.shape[0], length, half],
        )
        for table in (cos, sin)
    )
    if head_axis == 1:
        return op.RotaryEmbedding(x, cos, sin)
    rows = reshape(x, [*x.shape[:2], x.shape[2] * x.shape[3]])
    return reshape(op.RotaryEmbedding(rows, cos, sin, num_heads=x.shape[2]), x.shape)


@choose_forms.matching("Extreme")
def _extreme_alone(values: Tensor) -> list[Tensor] | None:
    """A maximum or minimum whose position is unused, as a plain reduction, which is quicker."""
    node = values.ir.producer()
    assert node is not None
    if _is_read(node.outputs[1]):
        return None
    (x,), settings = current().operands(node), current().requests[node].attributes
    found = (ordering.amax if settings["largest"] else ordering.amin)(x, settings["axis"], True)
    return [found, ordering.extreme.definition(x, **settings)[1]]


def _is_read(value: ir.Value) -> bool:
    """Whether anything but an unused reshape reads the value."""
    readers = value.consumers()
    return value.is_graph_output() or any(
        n.op_type not in RESHAPES or _is_read(n.outputs[0]) for n in readers
    )
