"""Takes out work that is needless on any target. No bit of a result changes."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import (
    Tensor,
    broadcast_shape,
    expand,
    full,
    permute,
    product,
    reshape,
    take,
)
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.numerics import attention
from onnxscript_ops.numerics.facts import counts_from_zero, unexpanded
from onnxscript_ops.numerics.gathering import LONG_RUN, is_below

simplify = Rules("simplify")


@simplify.replacing("GreaterOrEqual")
def _positions_from_zero(a: Tensor, b: Tensor) -> Tensor | None:
    """`arange >= 0` as a constant. transformers spells a mask that hides nothing so."""
    x = a
    while source := x.made_by("Reshape") or x.made_by("Unsqueeze") or x.made_by("Slice"):
        x = source[0]
    return full(a.shape, True, torch.bool) if b.literal == 0 and counts_from_zero(x) else None


@simplify.replacing("And")
def _without_idle_operand(a: Tensor, b: Tensor) -> Tensor | None:
    for x, other in ((a, b), (b, a)) if a.has_shape and b.has_shape else ():
        if (known := unexpanded(other).value) is not None and known.all():
            return expand(x, broadcast_shape(a.shape, b.shape))
    return None


@simplify.replacing("DotProductAttention")
def _without_idle_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **settings: Any
) -> Tensor | None:
    if mask is None or not attention.hides_nothing(mask):
        return None
    return attention.attention(q, k, v, None, **settings)


@simplify.replacing("Transpose")
def _gathered_in_order(x: Tensor, perm: list[int] | None = None) -> Tensor | None:
    """A transposed Gather, as a Gather by the transposed index, which saves a copy."""
    gathered = (x.made_by("Reshape") or (x,))[0]
    operands = gathered.made_by("Gather")
    if perm is None or operands is None or not all(y.has_shape for y in (x, *operands)):
        return None
    (source, index), start = operands, (gathered.attribute("axis") or 0) % operands[0].ndim
    later, order = source.shape[start + 1 :], list(perm)
    stop = x.ndim - len(later)
    if stop - start < 2 or x.shape[:start] != source.shape[:start] or x.shape[stop:] != later:
        return None
    if order[:start] + order[stop:] != [*range(start), *range(stop, x.ndim)]:
        return None
    if is_below(product(later), LONG_RUN) or product(x.shape[start:stop]) != index.numel:
        return None
    index = reshape(index, x.shape[start:stop])
    return take(source, permute(index, [axis - start for axis in order[start:stop]]), start)
