"""Attention over a cache as GroupQueryAttention, which can extend the cache in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    concat,
    constant,
    expand,
    full,
    is_static,
    narrow,
    pad,
    reshape,
)
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.contrib.blocks import DOMAIN
from onnxscript_ops.lowering.contrib.causality import hides_later_keys
from onnxscript_ops.lowering.dead_code import remove_from
from onnxscript_ops.lowering.forms import has_equal_halves
from onnxscript_ops.lowering.quantization import Quantized
from onnxscript_ops.lowering.rewriting import Rules, foreign
from onnxscript_ops.lowering.target import Rearranged, active
from onnxscript_ops.numerics import attention, contraction

#: The operator's inputs, in order.
_INPUTS = """query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache
position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight
query_seqlens""".split()

attend_in_place = Rules("attend_in_place")


def _past_and_new(x: Tensor) -> tuple[Tensor, ...] | None:
    """The two parts of keys or values, if they are a cache that the graph gives back."""
    parts = x.made_by("Concat")
    if parts and len(parts) == 2 and x.ndim == 4 and x.attribute("axis") in (2, -2):
        if x.ir in active.get().graph.outputs:
            return (parts[0].made_by("Past") or parts)[0], parts[1]
    return None


@attend_in_place.replacing("DotProductAttention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, scale: float, **others: Any
) -> Tensor | None:
    """Attention as GroupQueryAttention, which is causal. The rest of the mask becomes a bias."""
    keys, values = _past_and_new(k), _past_and_new(v)
    if not keys or not values or mask is None or q.ndim != 4 or k.shape != v.shape:
        return None
    (batch, heads, length, width), (_, key_heads, total, _) = q.shape, k.shape
    if not is_static(heads, key_heads, width) or width % 8 or heads % key_heads or scale <= 0:
        return None
    if q.dtype != torch.float32 or keys[1].shape[0] != batch or k.ir is v.ir:
        return None
    if not keys[1].shape[2] == values[1].shape[2] == length:
        return None
    if mask.is_float or not hides_later_keys(mask, length, total):
        return None
    mask = attention.unexpanded(mask)
    if mask.ndim > 2 and mask.shape[-3] != 1:
        return None
    q, new_keys, tables = _before_rotation(q, keys[1], total)
    parts = [attention.merge_heads(x) for x in (q, new_keys, values[1])]
    mask = reshape(mask, [(1, 1, 1, *mask.shape)[-4], *(1, *mask.shape)[-2:]])
    bias, guard = attention.bias_and_guard(mask, q.dtype)
    inputs = {
        **dict(zip(_INPUTS, _one_product(parts) or parts)),
        **tables,
        "past_key": keys[0],
        "past_value": values[0],
        "seqlens_k": expand(constant(total - 1, torch.int32), [batch]),
        "total_sequence_length": constant(total, torch.int32),
        "attention_bias": expand(bias[:, None], [bias.shape[0], 1, length, total]),
        # Without these counts, only a batch of one may have both a past and several queries.
        "query_seqlens": full([batch], length, torch.int32),
    }
    y, *present = foreign(
        DOMAIN,
        "GroupQueryAttention",
        [inputs.get(name) for name in _INPUTS],
        [(q.dtype, [batch, length, heads * width]), (k.dtype, k.shape), (v.dtype, v.shape)],
        num_heads=heads,
        kv_num_heads=key_heads,
        scale=float(scale),
        do_rotary=int(bool(tables)),
    )
    outputs = active.get().graph.outputs
    for old, new in zip((k, v), present):
        new.ir.name, old.ir.name = old.ir.name, None
        outputs[outputs.index(old.ir)] = new.ir
    return attention.split_heads(guard(y), heads)


def drop_query_counts(graph: ir.Graph) -> None:
    """Drop the `query_seqlens` input, which ONNX Runtime before 1.32 rejects.

    Where it was needed, the kernel stops.
    """
    for node in graph:
        if (node.domain, node.op_type) == (DOMAIN, "GroupQueryAttention"):
            node.resize_inputs(_INPUTS.index("attention_bias") + 1)
    remove_from(graph)


def _before_rotation(q: Tensor, k: Tensor, total: Dim) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Queries and keys, and the inputs with which the kernel is to rotate them, if it can.

    WebGPU's kernel ignores `position_ids`, and takes a token's row from its place among the keys.
    So the model's own tables serve only if the whole batch has the same, and go after the past.
    """
    first, second = q.made_by("Rotary"), k.made_by("Rotary")
    _, _, length, width = q.shape
    if not first or not second or width % 16:
        return q, k, {}
    for table, other in zip(first[1:], second[1:]):
        if table.ir is not other.ir or (1, 1, 1, *table.shape)[-4:] != (1, 1, length, width):
            return q, k, {}
        if not has_equal_halves(table):
            return q, k, {}
    inputs = {
        name: pad(
            narrow(reshape(table, [length, width]), 1, 0, width // 2), {0: (total - length, 0)}
        )
        for name, table in zip(("cos_cache", "sin_cache"), first[1:])
    }
    return first[0], second[0], inputs


def _one_product(parts: Sequence[Tensor]) -> list[Tensor] | None:
    """Queries, keys and values side by side, if linear layers make them of one tensor."""
    layers: list[Any] = [x.made_by("Linear") for x in parts]
    if not all(layers) or not active.get().weights_are_fixed:
        return None
    rows, weights, biases = zip(*layers)
    if len({x.ir for x in rows}) > 1 or len({bias is None for bias in biases}) > 1:
        return None
    if any(len(x.ir.consumers()) > 1 for x in (*parts, *weights)):
        return None
    weight = _joined(weights) if all(x.weight is not None for x in weights) else _quantized(weights)
    if weight is None:
        return None
    return [contraction.linear(rows[0], weight, None if biases[0] is None else _joined(biases))]


def _quantized(weights: Sequence[Tensor]) -> Tensor | None:
    stored: list[Any] = [Quantized.matrix(x) for x in weights]
    kinds = {x and (x.axis, x.block_size, x.zero is None, x.levels.dtype) for x in stored}
    first = stored[0]
    if len(kinds) > 1 or first is None or first.axis != (1 if first.block_size else 0):
        return None
    names = ("levels", "scale") if first.zero is None else ("levels", "scale", "zero")
    joined: dict[str, Any] = {name: _joined([getattr(x, name) for x in stored]) for name in names}
    return dataclasses.replace(first, **joined).dequantized()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The parts concatenated.

    Weights become one stored weight, which the runtime's quantizers can find.
    """
    contents = [x.weight for x in parts if x.weight is not None]
    if len(contents) < len(parts):
        return concat(parts, 0)
    joined = current().weight(torch.cat(contents), f"{parts[0].ir.name}.packed_qkv")
    active.get().rearranged |= {str(x.ir.name): Rearranged(joined.ir, None) for x in parts}
    return joined
