"""softmax(q kᵀ · scale + mask) v, with grouped heads and with rows that see no key."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops.graph import (
    HALVES,
    Dim,
    Scalar,
    Tensor,
    arange,
    assumes_finite,
    broadcast_shape,
    composite,
    constant,
    flatten,
    full,
    op,
    reduce_all,
    reduce_any,
    reshape,
    transpose,
    where,
    wide,
)
from onnxscript_ops.numerics import facts


def default_scale(q: Tensor) -> Scalar:
    width = q.shape[-1]
    if isinstance(width, int):
        return 1 / math.sqrt(width) if width else 1.0
    return 1 / op.Sqrt(op.Max(constant(width, wide(q.dtype)), 1))


def causal_mask(queries: Dim, keys: Dim, offset: Dim = 0) -> Tensor:
    """True where a query may see a key: at its own position plus `offset`, or before."""
    own = arange(queries) if offset == 0 else arange(queries) + offset
    return own[:, None] >= arange(keys)


def causal_bias(queries: Dim, keys: Dim, dtype: torch.dtype) -> Tensor:
    return op.Trilu(full([queries, keys], -torch.inf, dtype), constant(1), upper=1)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as a term of the scores."""
    return mask.to(dtype) if mask.is_float else where(mask, constant(0, dtype), -torch.inf)


def unexpanded(mask: Tensor) -> Tensor:
    """The mask before it was repeated for every head or query, since Add broadcasts anyway."""
    return facts.unexpanded(mask if mask.ndim else reshape(mask, [1]))


def _shares_heads(rows: Tensor, x: Tensor) -> bool:
    return rows.ndim >= 3 and x.ndim >= 3 and x.shape[-3] != rows.shape[-3]


def _folded(rows: Tensor, heads: Dim) -> Tensor:
    """The query heads that share a key head, one after another along the query axis."""
    *batch, all_heads, length, width = rows.shape
    return reshape(rows, [*batch, heads, all_heads // heads * length, width])


def _unfolded(rows: Tensor, like: Tensor) -> Tensor:
    return reshape(rows, [*rows.shape[:-3], *like.shape[-3:-1], rows.shape[-1]])


def _product(q: Tensor, k: Tensor, scale: Scalar, dtype: torch.dtype) -> Tensor:
    """The scores, multiplied in the operands' dtype and then scaled in `dtype`."""
    if q.dtype in HALVES and isinstance(scale, float):
        # Scaling by a power of two is exact, and beforehand it keeps the product from overflowing.
        fraction, exponent = math.frexp(scale)
        power = 2.0 ** (exponent - (fraction == 0.5))
        q, scale = q if power == 1 else q * power, scale / power
    if q.dtype == torch.float64:  # a scalar factor would be fused into a float32 attribute
        return (q * reshape(constant(scale, q.dtype), [1, 1])) @ k.mT
    product = (q @ k.mT).to(dtype)
    if not isinstance(scale, Tensor) and scale == 1:
        return product
    return product * constant(scale, dtype)  # ONNX Runtime makes one node of all three


def scores(
    q: Tensor, k: Tensor, scale: Scalar, grouped: bool, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or wide(q.dtype)
    if grouped and _shares_heads(q, k):
        return _unfolded(_product(_folded(q, k.shape[-3]), k, scale, dtype), q)
    return _product(q, k, scale, dtype)


def weighted_sum(weights: Tensor, v: Tensor, grouped: bool) -> Tensor:
    weights = weights.to(v.dtype)
    if grouped and _shares_heads(weights, v):
        return _unfolded(_folded(weights, v.shape[-3]) @ v, weights)
    return weights @ v


def hides_nothing(mask: Tensor) -> bool:
    known = None if mask.is_float else unexpanded(mask).value
    return known is not None and bool(known.all())


def _may_hide_a_row(mask: Tensor) -> bool:
    if mask.value is not None:
        hidden = mask.value == -torch.inf if mask.is_float else ~mask.value
        return bool(hidden.all(-1).any())
    return not assumes_finite() and (not mask.is_float or facts.may_hold_minus_infinity(mask))


def bias_and_guard(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The term to add to the scores, and a function that zeroes the rows that see no key.

    All but the guard's one node depends on the mask alone, and so is shared between layers.
    """
    mask = unexpanded(mask)
    if not _may_hide_a_row(mask):
        return as_bias(mask, dtype), _unchanged
    if mask.is_float:
        blind = reduce_all(mask == -torch.inf, -1, keepdim=True)
        return mask.to(dtype), lambda rows: where(blind, 0, rows)
    # A blind row attends to everything, which keeps it finite: Mul is faster than Where.
    sees = reduce_any(mask, -1, keepdim=True)
    hidden = where(sees, constant(-torch.inf, dtype), 0)
    return where(mask, 0, hidden), lambda rows: rows * sees.to(rows.dtype)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: Scalar | None = None,
    grouped: bool = False,
    on_weights: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Attention. A boolean mask is true where a key is seen; a float one is added to the scores."""
    scale = default_scale(q) if scale is None else scale
    if mask is not None and hides_nothing(mask):
        mask = None
    if causal and mask is not None:
        earlier = causal_mask(q.shape[-2], k.shape[-2])
        mask, causal = where(earlier, mask, -torch.inf) if mask.is_float else mask & earlier, False
    if on_weights is None and isinstance(scale, int | float):
        return attention(q, k, v, mask, causal=causal, scale=scale, grouped=grouped)
    q, k, v = (x.to(wide(x.dtype)) for x in (q, k, v))
    return attend_in_steps(q, k, v, mask, causal, scale, grouped, on_weights)


def _attended(q: Tensor, k: Tensor, v: Tensor, mask: Any, *, grouped: bool, **others: Any) -> Any:
    batches = [(*x.shape[:-3], 1) if grouped and x.ndim > 2 else x.shape[:-2] for x in (k, v)]
    batch = broadcast_shape(q.shape[:-2], *batches, () if mask is None else mask.shape[:-2])
    return [(q.dtype, [*batch, q.shape[-2], v.shape[-1]])]


@composite("DotProductAttention", _attended)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor:
    """Attention that is causal or has a mask, not both.

    If `grouped`, keys and values may have fewer heads.
    """
    dtype = wide(q.dtype)
    y = attend_in_steps(q.to(dtype), k.to(dtype), v.to(dtype), mask, causal, scale, grouped)
    return y.to(q.dtype)


def attend_in_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: Scalar,
    grouped: bool,
    on_weights: Callable[[Tensor], Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention as two products and a softmax, with scores of `dtype` between them."""
    dtype = dtype or wide(q.dtype)
    bias, guard = (None, _unchanged) if mask is None else bias_and_guard(mask, dtype)
    if causal:
        bias = causal_bias(q.shape[-2], k.shape[-2], dtype)
    # Folded heads can stay folded throughout if every head and query has the same mask.
    same_mask = bias is None or all(size == 1 for size in bias.shape[-3:-1])
    if grouped and same_mask and on_weights is None and _shares_heads(q, k):
        if k.shape[-3:-2] == v.shape[-3:-2]:
            weights = _softmax(_product(_folded(q, k.shape[-3]), k, scale, dtype), bias)
            return _unfolded(guard(weights.to(v.dtype) @ v), q)
    weights = _softmax(scores(q, k, scale, grouped, dtype), bias)
    return guard(weighted_sum((on_weights or _unchanged)(weights), v, grouped))


def _softmax(scores: Tensor, bias: Tensor | None) -> Tensor:
    return op.Softmax(scores if bias is None else scores + bias, axis=-1)


def _unchanged(x: Tensor) -> Tensor:
    return x


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """[batch, position, feature] as [batch, head, position, width]."""
    return transpose(reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return flatten(transpose(x, 1, 2), 2)
