"""`torch.onnx.ops`: operators that a model's author chose from ONNX itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Dim, Scalar, Tensor, concat, dtypes, op
from onnxscript_ops.graph.context import current
from onnxscript_ops.numerics import attention
from onnxscript_ops.registry import RESULT, AsIs, Index, implements, when_defined

_ATTRIBUTE_TYPES = {
    "i": ir.AttributeType.INT,
    "f": ir.AttributeType.FLOAT,
    "s": ir.AttributeType.STRING,
    "is": ir.AttributeType.INTS,
    "fs": ir.AttributeType.FLOATS,
    "ss": ir.AttributeType.STRINGS,
}


def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Index | None,
    interleaved: bool,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Tensor:
    return op.RotaryEmbedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=int(interleaved),
        num_heads=num_heads or None,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _stages(
    product: Tensor, mask: Tensor | None, causal: bool, softcap: float, precision: int | None
) -> list[Tensor]:
    """The scores as they are, masked, capped, and as weights: in PyTorch's order."""
    masked = product if mask is None else product + attention.as_bias(mask, product.dtype)
    if causal:
        masked = masked + attention.causal_bias(product.shape[2], product.shape[3], product.dtype)
    capped = softcap * op.Tanh(masked / softcap) if softcap > 0 else masked
    dtype = product.dtype if precision is None else dtypes.FROM_ONNX[ir.DataType(precision)]
    weights = op.Softmax(capped.to(dtype if dtype.is_floating_point else product.dtype), axis=-1)
    return [product, masked, capped, weights.to(product.dtype)]


def onnx_attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    attn_mask: AsIs,
    past_key: Tensor | None,
    past_value: Tensor | None,
    is_causal: bool,
    kv_num_heads: Dim,
    q_num_heads: Dim,
    qk_matmul_output_mode: int,
    scale: Scalar | None,
    softcap: float,
    softmax_precision: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What PyTorch computes for it, where that and the standard differ."""
    q, k, v = Q, K, V
    if Q.ndim == 3:
        q, k, v = map(attention.split_heads, (Q, K, V), (q_num_heads, kv_num_heads, kv_num_heads))
    k = k if past_key is None else concat([past_key, k], 2)
    v = v if past_value is None else concat([past_value, v], 2)
    scale = attention.default_scale(q) if scale is None else scale
    product = attention.scores(q, k, scale, grouped=True)
    stages = _stages(product, attn_mask, is_causal, softcap, softmax_precision)
    if softcap or qk_matmul_output_mode or softmax_precision is not None:
        y = attention.weighted_sum(stages[-1], v, grouped=True)
    else:
        y = attention.attend(q, k, v, attn_mask, causal=is_causal, scale=scale, grouped=True)
    return attention.merge_heads(y) if Q.ndim == 3 else y, k, v, stages[qk_matmul_output_mode]


def _import_domain(domain: str, version: int | None) -> None:
    builder = current()
    if domain == "":
        if version is not None and version > builder.opset:
            reason = f"the node is of opset {version}, and the graph of {builder.opset}"
            raise Refusal("version", reason, f"pass opset_version={version} or higher")
    elif version is None:
        builder.domains.setdefault(domain, 1)
    elif builder.domains.setdefault(domain, version) != version:
        reason = f"{domain!r} is already used at version {builder.domains[domain]}"
        raise Refusal("version", reason, "give every node of a domain the same version")


def symbolic(
    inputs: Sequence[AsIs],
    op_type: str,
    onnx_dtypes: int | Sequence[int],
    *,
    shape: Sequence[Dim] | None = None,
    shapes: Sequence[Sequence[Dim]] = (),
    attr_keys: Sequence[str],
    attr_types: Sequence[str],
    attr_pos: Sequence[Sequence[int]],
    attr_ints: Sequence[int],
    attr_floats: Sequence[float],
    attr_strs: Sequence[str],
    metadata_props_keys: Sequence[str],
    metadata_props_values: Sequence[str],
    domain: str,
    version: int | None,
) -> Tensor | list[Tensor]:
    """The node exactly as it was written. Nothing in PyTorch says what it computes."""
    _import_domain(domain, version)
    pools: dict[str, Sequence[Any]] = {"i": attr_ints, "f": attr_floats, "s": attr_strs}
    attributes = []
    for key, kind, (start, stop) in zip(attr_keys, attr_types, attr_pos, strict=True):
        values = list(pools[kind[0]][start:stop])
        attributes.append(ir.Attr(key, _ATTRIBUTE_TYPES[kind], values if kind[1:] else values[0]))
    operands = [x if x is None else (x.pack() if isinstance(x, Complex) else x).ir for x in inputs]
    while operands and operands[-1] is None:
        operands.pop()
    codes = [onnx_dtypes] if isinstance(onnx_dtypes, int) else onnx_dtypes
    if unknown := [ir.DataType(code).name for code in codes if code not in dtypes.FROM_ONNX]:
        raise Refusal("dtype", f"{unknown[0]} is not implemented", "declare another dtype")
    node = ir.Node(domain, op_type, operands, attributes, num_outputs=len(codes))
    current().append(node)
    node.metadata_props.update(zip(metadata_props_keys, metadata_props_values, strict=True))
    results = [
        current().wrap(value, dtypes.FROM_ONNX[ir.DataType(code)], sizes)
        for value, code, sizes in zip(node.outputs, codes, shapes if shape is None else [shape])
    ]
    return results[0] if isinstance(onnx_dtypes, int) else results


def _serve(name: str, function: Callable[..., Any], **how: Any) -> None:
    @when_defined(name)
    def register(packet: Any) -> None:
        implements(packet, **how)(function)


_serve("onnx::Attention", onnx_attention, compute=RESULT)
_serve("onnx::RotaryEmbedding", rotary_embedding, compute=RESULT)
_serve("onnx_symbolic::_symbolic", symbolic)
_serve("onnx_symbolic::_symbolic_multi_out", symbolic)
