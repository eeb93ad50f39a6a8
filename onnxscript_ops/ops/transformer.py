"""The fused operators behind nn.MultiheadAttention and nn.TransformerEncoderLayer."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, full, narrow, op, reduce_mean
from onnxscript_ops.numerics import attention
from onnxscript_ops.numerics.contraction import project
from onnxscript_ops.ops.activation import gelu
from onnxscript_ops.ops.normalization import layer_norm
from onnxscript_ops.ops.softmax import spread_mask
from onnxscript_ops.registry import RESULT, AsIs, aten, implements


def _multi_head(
    inputs: tuple[Tensor, Tensor, Tensor],
    heads: int,
    projection_in: tuple[Tensor, Tensor],
    projection_out: tuple[Tensor, Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    """The output, and each head's weights. Any mask that is not 0 hides its key."""
    width = projection_in[0].shape[0] // 3
    q, k, v = (
        attention.split_heads(
            project(x, *(narrow(p, 0, index * width, width) for p in projection_in)), heads
        )
        for index, x in enumerate(inputs)
    )
    scores = attention.scores(q, k, attention.default_scale(q), grouped=False)
    if mask is not None:
        seen = ~spread_mask(mask.to(torch.bool), mask_type)
        scores = scores + attention.as_bias(seen, scores.dtype)
    weights = op.Softmax(scores, axis=-1).to(v.dtype)
    return project(attention.merge_heads(weights @ v), *projection_out), weights


@implements(aten._native_multi_head_attention.default, compute=RESULT)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: AsIs,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    output, weights = _multi_head(
        (query, key, value),
        num_head,
        (qkv_weight, qkv_bias),
        (proj_weight, proj_bias),
        mask,
        mask_type,
    )
    if not need_weights:
        return output, full([0], 0, output.dtype)
    return output, reduce_mean(weights, 1) if average_attn_weights else weights


@implements(aten._transformer_encoder_layer_fwd.default, compute=RESULT)
def encoder_layer(
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: AsIs,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = (qkv_weight, qkv_bias), (proj_weight, proj_bias)
        return _multi_head((x, x, x), num_heads, *projections, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = project(x, ffn_weight_1, ffn_bias_1)
        return project(
            gelu(hidden, "none") if use_gelu else op.Relu(hidden), ffn_weight_2, ffn_bias_2
        )

    norms = (norm_weight_1, norm_bias_1), (norm_weight_2, norm_bias_2)
    for block, norm in zip((attend, feed_forward), norms):
        if norm_first:
            x = x + block(layer_norm(x, [embed_dim], *norm, eps).to(x.dtype))
        else:
            x = layer_norm(x + block(x), [embed_dim], *norm, eps).to(x.dtype)
    return x
