"""Scaled dot-product attention, and the forms that PyTorch's backends give it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops.graph import (
    Dim,
    Scalar,
    Tensor,
    full,
    op,
    pad,
    reduce_max,
    reduce_sum,
    reshape,
    where,
    wide,
)
from onnxscript_ops.numerics import attention
from onnxscript_ops.ops.dropout import dropout
from onnxscript_ops.ops.softmax import safe_softmax
from onnxscript_ops.registry import RESULT, AsIs, aten, call, implements


@implements(aten.scaled_dot_product_attention.default, compute=RESULT)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: AsIs = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    drop = functools.partial(dropout, p=dropout_p, train=True) if dropout_p else None
    return attention.attend(
        query,
        key,
        value,
        attn_mask,
        causal=is_causal,
        scale=scale,
        grouped=enable_gqa,
        on_weights=drop,
    )


def _masked_scores(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: Scalar | None, grouped: bool
) -> Tensor:
    scale = attention.default_scale(q) if scale is None else scale
    scores = attention.scores(q, k.to(q.dtype), scale, grouped)
    if causal:
        scores = scores + attention.causal_bias(q.shape[-2], k.shape[-2], scores.dtype)
    return scores if mask is None else scores + attention.as_bias(mask, scores.dtype)


@implements(aten._scaled_dot_product_attention_math.default, compute=RESULT)
def attention_math(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: AsIs,
    dropout_p: float,
    is_causal: bool,
    dropout_mask: AsIs,
    scale: Scalar | None,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor]:
    query = query.to(wide(query.dtype))
    # This overload adds its mask whatever the type: true counts as 1.
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    weights = safe_softmax(_masked_scores(query, key, bias, is_causal, scale, enable_gqa), -1)
    value = value.to(query.dtype)
    if dropout_p and dropout_mask is not None:
        weights = where(dropout_mask.to(torch.bool), weights, 0)
        value = value / (1 - dropout_p)
    elif dropout_p:
        weights = dropout(weights, dropout_p, train=True)
    return attention.weighted_sum(weights, value, enable_gqa), weights


@implements(aten._scaled_dot_product_flash_attention_for_cpu.default, compute=RESULT)
def attention_and_logsumexp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: AsIs,
    scale: Scalar | None,
) -> tuple[Tensor, Tensor]:
    """The second result is the logarithm of each row's denominator, or 0 if it sees no key."""
    output = scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True
    )
    scores = _masked_scores(query.to(wide(query.dtype)), key, attn_mask, is_causal, scale, True)
    top = reduce_max(scores, -1, keepdim=True)
    total = top + op.Log(reduce_sum(op.Exp(scores - top), -1, keepdim=True))
    return output, reshape(where(top == -torch.inf, 0, total), scores.shape[:-1])


def _backward_state(lengths: list[Dim]) -> list[Any]:
    """A GPU kernel's results after the first two, which serve only its own backward pass."""
    state: list[Any] = []
    for fake in call().fake_result[2:]:
        if isinstance(fake, torch.Tensor):
            state.append(full(fake.shape, 0, fake.dtype))
        else:
            state.append(None if fake is None else lengths.pop(0))
    return state


@implements(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_fused_attention_overrideable.default,
    compute=RESULT,
)
def gpu_attention(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AsIs = None,
    compute_log_sumexp: bool = True,
    dropout_p: float,
    is_causal: bool,
    scale: Scalar | None,
) -> list[Any]:
    queries, keys = query.shape[-2], key.shape[-2]
    is_flash = call().op is aten._scaled_dot_product_flash_attention.default
    if is_flash and is_causal and queries != keys:  # it aligns the last query with the last key
        attn_bias, is_causal = attention.causal_mask(queries, keys, keys - queries), False
    output, total = attention_and_logsumexp(
        query, key, value, dropout_p, is_causal, attn_bias, scale
    )
    total = total if total.ndim == call().fake_result[1].ndim else total[..., None]
    return [output, total, *_backward_state([queries, keys])]


@implements(aten._scaled_dot_product_efficient_attention.default, compute=RESULT)
def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AsIs,
    compute_log_sumexp: bool,
    dropout_p: float,
    is_causal: bool,
    scale: Scalar | None,
) -> list[Any]:
    output, total = attention_and_logsumexp(
        query, key, value, dropout_p, is_causal, attn_bias, scale
    )
    if compute_log_sumexp:  # the kernel pads it to whole blocks of 32 queries
        total = pad(total, {-1: (0, -query.shape[-2] % 32)}, torch.inf)
    else:
        total = full([*total.shape[:-1], 0], 0, total.dtype)
    return [output, total, *_backward_state([])]
