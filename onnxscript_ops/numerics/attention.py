"""softmax(q kᵀ · scale + mask) v, with grouped heads and with rows that see no key."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from onnxscript_ops.graph import (
    HALVES,
    Dim,
    Scalar,
    Tensor,
    arange,
    constant,
    expand,
    flatten,
    full,
    is_static,
    native,
    op,
    opset,
    product,
    reduce_any,
    reduce_max,
    reshape,
    transpose,
    where,
    wide,
)
from onnxscript_ops.numerics import gathering

_ATTENTION_SINCE = 23


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """A half type stays where the target multiplies in it. Otherwise scores need no rounding."""
    return dtype if native("MatMul", dtype) else wide(dtype)


def default_scale(q: Tensor) -> Scalar:
    width = q.shape[-1]
    if isinstance(width, int):
        return 1 / math.sqrt(width) if width else 1.0
    return 1 / op.Sqrt(op.Max(constant(width, torch.float64), 1))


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
    return gathering.unexpanded(mask if mask.ndim else reshape(mask, [1]))


def unrepeated(x: Tensor) -> Tensor:
    """Keys or values [..., head, position, width] before each head was repeated in a row."""
    if x.ndim < 3:
        return x
    if (merged := x.made_by("Reshape")) and (source := _copied(merged[0])) is not None:
        copies = merged[0].shape
        if (
            len(copies) == x.ndim + 1
            and (*copies[:-4], product(copies[-4:-2]), *copies[-2:]) == x.shape
            and source.shape == (*copies[:-3], 1, *copies[-2:])
        ):
            return reshape(source, [*copies[:-3], *copies[-2:]])
    if (taken := x.made_by("Gather")) and (x.attribute("axis") or 0) % x.ndim == x.ndim - 3:
        source, index = taken[0], _known_index(taken[1])
        heads = source.shape[-3] if source.ndim == x.ndim else None
        if index and isinstance(heads, int):
            if index == [head for head in range(heads) for _ in range(len(index) // heads)]:
                return source
    return x


def _copied(x: Tensor) -> Tensor | None:
    """The tensor that `x` is several copies of."""
    if (parts := x.made_by("Concat")) and all(part.ir is parts[0].ir for part in parts):
        return parts[0]
    return (x.made_by("Expand") or [None])[0]


def _known_index(index: Tensor) -> list[int] | None:
    if index.ndim != 1:
        return None
    if (quotient := index.made_by("Div")) and quotient[0].value is not None and quotient[1].literal:
        return quotient[0].value.div(quotient[1].literal, rounding_mode="trunc").tolist()
    return None if index.value is None else index.value.tolist()


def _shares_heads(rows: Tensor, x: Tensor) -> bool:
    return rows.ndim >= 3 and x.ndim >= 3 and x.shape[-3] != rows.shape[-3]


def _folded(rows: Tensor, heads: Dim) -> Tensor:
    """The query heads that share a key head, one after another along the query axis."""
    *batch, all_heads, length, width = rows.shape
    return reshape(rows, [*batch, heads, all_heads // heads * length, width])


def _unfolded(rows: Tensor, like: Tensor) -> Tensor:
    return reshape(rows, [*rows.shape[:-3], *like.shape[-3:-1], rows.shape[-1]])


def _product(q: Tensor, k: Tensor, scale: Scalar) -> Tensor:
    """The scores, in `_scores_dtype`."""
    if q.dtype in HALVES and isinstance(scale, float):
        # Scaling by a power of two is exact, and beforehand it keeps the product from overflowing.
        fraction, exponent = math.frexp(scale)
        power = 2.0 ** (exponent - (fraction == 0.5))
        q, scale = q if power == 1 else q * power, scale / power
    if q.dtype == torch.float64:  # a scalar factor would be fused into a float32 attribute
        return (q * reshape(constant(scale, q.dtype), [1, 1])) @ k.mT
    product = (q @ k.mT).to(_scores_dtype(q.dtype))
    if not isinstance(scale, Tensor) and scale == 1:
        return product
    return product * constant(scale, product.dtype)  # ONNX Runtime makes one node of all three


def _scores_dtype(dtype: torch.dtype) -> torch.dtype:
    """Where the target adds in a wider type anyway, scores are not rounded between the steps."""
    return dtype if native("Add", dtype) else wide(dtype)


def scores(q: Tensor, k: Tensor, scale: Scalar, grouped: bool) -> Tensor:
    if grouped and _shares_heads(q, k):
        return _unfolded(_product(_folded(q, k.shape[-3]), k, scale), q)
    return _product(q, k, scale)


def weighted_sum(weights: Tensor, v: Tensor, grouped: bool) -> Tensor:
    weights = weights.to(v.dtype)
    if grouped and _shares_heads(weights, v):
        return _unfolded(_folded(weights, v.shape[-3]) @ v, weights)
    return weights @ v


def _hides_nothing(mask: Tensor) -> bool:
    return mask.value is not None and bool(mask.value.all())


def _may_hide_a_row(mask: Tensor) -> bool:
    if mask.value is not None:
        hidden = mask.value == -torch.inf if mask.is_float else ~mask.value
        return bool(hidden.all(-1).any())
    return not (mask.is_float and _never_minus_infinity(mask))


def _never_minus_infinity(x: Tensor) -> bool:
    if (known := x.weight if x.value is None else x.value) is not None:
        return not (known == -torch.inf).any()
    if choices := x.made_by("Where"):
        return all(map(_never_minus_infinity, choices[1:]))
    sources = map(x.made_by, ("Reshape", "Unsqueeze", "Expand", "Transpose", "Gather"))
    return any(source and _never_minus_infinity(source[0]) for source in sources)


def bias_and_guard(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The term to add to the scores, and a function that zeroes the rows that see no key.

    All but the guard's one node depends on the mask alone, and so is shared between layers.
    """
    mask = unexpanded(mask)
    if not _may_hide_a_row(mask):
        return as_bias(mask, dtype), _unchanged
    if mask.is_float:
        blind = reduce_max(mask, -1, keepdim=True) == -torch.inf
        return mask.to(dtype), lambda rows: where(blind, 0, rows)
    # A blind row attends to everything, which keeps it finite: Mul is faster than Where.
    sees = reduce_any(mask, -1, keepdim=True)
    hidden = where(sees, constant(-torch.inf, dtype), 0)
    return where(mask, 0, hidden), lambda rows: rows * sees.to(rows.dtype)


def _fits_one_node(q: Tensor, k: Tensor, v: Tensor, scale: Scalar, grouped: bool) -> bool:
    """Whether ONNX's Attention can say it."""
    return (
        opset() >= _ATTENTION_SINCE
        and q.dtype != torch.float64  # the scale is a float32 attribute
        and q.ndim == k.ndim == v.ndim == 4
        and q.shape[0] == k.shape[0] == v.shape[0]
        and k.shape[1] == v.shape[1]
        and (grouped or q.shape[1] == k.shape[1])
        and is_static(q.shape[1], k.shape[1], q.shape[3], v.shape[3])
        and 0 not in (*q.shape, *k.shape, *v.shape)
        and isinstance(scale, int | float)
        and scale > 0
    )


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
    """A boolean mask is true where a key is seen; a float one is added to the scores."""
    dtype, scale = working_dtype(q.dtype), default_scale(q) if scale is None else scale
    if q.ndim >= 3 and q.shape[-3:-2] == k.shape[-3:-2] == v.shape[-3:-2]:
        k, v, grouped = unrepeated(k), unrepeated(v), True
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if mask is not None and not mask.is_float and _hides_nothing(unexpanded(mask)):
        mask = None
    if causal and mask is not None:
        earlier = causal_mask(q.shape[-2], k.shape[-2])
        mask, causal = where(earlier, mask, -torch.inf) if mask.is_float else mask & earlier, False
    if on_weights is not None or not _fits_one_node(q, k, v, scale, grouped):
        return attend_in_steps(q, k, v, mask, causal, scale, grouped, on_weights)
    if mask is not None:  # Attention pads a mask that is short of keys, and kernels want each query
        mask = unexpanded(mask)
        mask = mask.to(dtype) if mask.is_float else mask
        mask = expand(mask, [*(1, 1, *mask.shape[:-2])[-2:], q.shape[2], k.shape[2]])
    shape = [*q.shape[:3], v.shape[3]]
    return op.Attention(q, k, v, mask, is_causal=int(causal), scale=scale, shape=shape)


def attend_in_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: Scalar,
    grouped: bool,
    on_weights: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """As two products and a softmax. It is causal or has a mask, not both."""
    dtype = _scores_dtype(q.dtype)
    bias, guard = (None, _unchanged) if mask is None else bias_and_guard(mask, dtype)
    if causal:
        bias = causal_bias(q.shape[-2], k.shape[-2], dtype)
    # Folded heads can stay folded throughout if every head and query has the same mask.
    same_mask = bias is None or all(size == 1 for size in bias.shape[-3:-1])
    if grouped and same_mask and on_weights is None and _shares_heads(q, k):
        if k.shape[-3:-2] == v.shape[-3:-2]:
            weights = _softmax(_product(_folded(q, k.shape[-3]), k, scale), bias)
            return _unfolded(guard(weights.to(v.dtype) @ v), q)
    weights = _softmax(scores(q, k, scale, grouped), bias)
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
