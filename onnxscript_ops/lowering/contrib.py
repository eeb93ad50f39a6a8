"""ONNX Runtime's own operators, where they beat the standard ones."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from onnxscript_ops.graph import (
    Tensor,
    constant,
    expand,
    full,
    is_static,
    reshape,
    transpose,
)
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.causality import hides_later_keys
from onnxscript_ops.lowering.quantization import Quantized
from onnxscript_ops.lowering.rewriting import Rules, foreign
from onnxscript_ops.lowering.target import active
from onnxscript_ops.lowering.weights import Rearranged
from onnxscript_ops.numerics import attention, rotary

DOMAIN = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)
#: MatMulNBits rounds its rows to int8, as it does where the runtime makes the node itself.
_INTEGER_KERNEL = 4

rotate_before_transposing = Rules("rotate_before_transposing")
use_contrib_operators = Rules("use_contrib_operators")


@rotate_before_transposing.replacing("Rotary")
def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    """GroupQueryAttention takes [batch, position, head, width], so the transposes then cancel."""
    source = x.made_by("Transpose")
    if not source or list(x.attribute("perm")) != [0, 2, 1, 3] or cos.shape != sin.shape:
        return None
    if cos.ndim != 4 or cos.shape[1] != 1:
        return None
    shape = [cos.shape[0], cos.shape[2], 1, cos.shape[3]]
    return transpose(rotary.rotate(source[0], reshape(cos, shape), reshape(sin, shape)), 1, 2)


def _past_and_new(x: Tensor) -> tuple[Tensor, ...] | None:
    """The two parts of keys or values, if they are a cache that the graph gives back."""
    parts = x.made_by("Concat")
    if parts and len(parts) == 2 and x.ndim == 4 and x.attribute("axis") in (2, -2):
        return parts if x.ir.is_graph_output() else None
    return None


@use_contrib_operators.replacing("DotProductAttention")
def _attention_with_cache(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, scale: float, **_: Any
) -> Tensor | None:
    """The kernel is causal. All else that the mask says, such as padding, goes in as a bias."""
    keys, values = _past_and_new(k), _past_and_new(v)
    if not keys or not values or mask is None or q.ndim != 4 or k.shape != v.shape:
        return None
    (batch, heads, length, width), (_, key_heads, total, _) = q.shape, k.shape
    if not is_static(heads, key_heads, width) or width % 8 or heads % key_heads or scale <= 0:
        return None
    if q.dtype != torch.float32 or k.shape[0] != batch or k.ir is v.ir:
        return None
    if not keys[1].shape[2] == values[1].shape[2] == length:
        return None
    if mask.is_float or not hides_later_keys(mask, length, total):
        return None
    mask = attention.unexpanded(mask)
    sizes = [*(1, 1, *mask.shape[:-2])[-2:], length, total]
    inputs: dict[int, Tensor] = {
        **dict(enumerate(map(attention.merge_heads, (q, keys[1], values[1])))),
        3: keys[0],
        4: values[0],
        5: expand(constant(total - 1, torch.int32), [batch]),
        6: constant(total, torch.int32),
        10: expand(attention.as_bias(mask, q.dtype), sizes),
        # Without these counts, only a batch of one may have both a past and several queries.
        16: full([batch], length, torch.int32),
    }
    y, *present = foreign(
        DOMAIN,
        "GroupQueryAttention",
        [inputs.get(index) for index in range(max(inputs) + 1)],
        [(q.dtype, [batch, length, heads * width]), (k.dtype, k.shape), (v.dtype, v.shape)],
        num_heads=heads,
        kv_num_heads=key_heads,
        scale=float(scale),
    )
    outputs = active.get().graph.outputs
    for old, new in zip((k, v), present):
        new.ir.name, old.ir.name = old.ir.name, None
        outputs[outputs.index(old.ir)] = new.ir
    return attention.split_heads(y, heads)


def _in_blocks(weight: Tensor) -> tuple[list[Tensor | None], dict[str, int]] | None:
    """A weight as the two operators below take it: levels, scales, zero points, and attributes."""
    stored, lowering = Quantized.matrix(weight), active.get()
    if stored is not None and stored.axis == 0 and stored.zero is None and not stored.block_size:
        stored = _cut_into_blocks(stored)
    if stored is None or stored.axis != 1 or stored.block_size not in _BLOCK_SIZES:
        return None
    parts = [x for x in (stored.levels, stored.zero) if x is not None]
    if not lowering.weights_are_fixed or any(x.weight is None for x in parts):
        return None
    if stored.levels.dtype != torch.int8 or weight.shape[1] % stored.block_size:
        return None
    fits = all(x.weight.min() >= -8 and x.weight.max() <= 7 for x in parts)  # type: ignore[union-attr]
    bits = 4 if fits else 8
    levels, zero, *_ = *(_packed(x, bits) for x in parts), None
    return [levels, stored.scale, zero], {"bits": bits, "block_size": stored.block_size}


def _cut_into_blocks(stored: Quantized) -> Quantized:
    """A scale for each row, repeated for the longest blocks that fit. The runtime expands it."""
    rows, depth = map(int, stored.levels.shape)
    size = math.gcd(depth, _BLOCK_SIZES[-1])
    scale = expand(stored.scale[:, None], [rows, depth // size])
    return Quantized(stored.levels, scale, None, 1, size)


def _packed(x: Tensor, bits: int) -> Tensor:
    """Unsigned, and two to a byte if they have four bits. A tied weight is packed once."""
    assert x.weight is not None
    if bits not in (known := x.ir.meta.setdefault("packed", {})):
        rows = x.weight.view(torch.uint8) + (1 << bits - 1)
        if bits == 4:
            rows = F.pad(rows, (0, rows.shape[1] % 2))
            rows = rows[:, ::2] | rows[:, 1::2] << 4
        known[bits] = current().weight(rows, f"{x.ir.name}.packed")
        active.get().rearranged[str(x.ir.name)] = Rearranged(known[bits].ir, None)
    return known[bits]


@use_contrib_operators.replacing("Linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if (found := _in_blocks(weight)) is None:
        return None
    ((levels, scale, zero), layout), (columns, depth) = found, weight.shape
    assert levels is not None and scale is not None
    blocks = reshape(levels, [*scale.shape, levels.shape[1] // scale.shape[1]])
    bias = None if bias is None else expand(bias.to(torch.float32), [columns])
    (y,) = foreign(
        DOMAIN,
        "MatMulNBits",
        [x.to(torch.float32), blocks, scale, zero, None, bias],
        [(torch.float32, [*x.shape[:-1], columns])],
        K=depth,
        N=columns,
        accuracy_level=_INTEGER_KERNEL,
        **layout,
    )
    return y.to(x.dtype)


@use_contrib_operators.replacing("Gather")
def _embedding(table: Tensor, index: Tensor, axis: int = 0) -> Tensor | None:
    if axis != 0 or (found := _in_blocks(table)) is None:
        return None
    (levels, scale, zero), layout = found
    kinds = [(torch.float32, [*index.shape, table.shape[1]])]
    inputs = [levels, index, scale, zero]
    (y,) = foreign(DOMAIN, "GatherBlockQuantized", inputs, kinds, quantize_axis=1, **layout)
    return y.to(table.dtype)
