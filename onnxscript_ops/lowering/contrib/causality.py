"""Proves, from the nodes that compute it, that a mask of attention is causal."""

from __future__ import annotations

from onnxscript_ops.graph import Dim, Tensor
from onnxscript_ops.graph.builder import RESHAPES
from onnxscript_ops.lowering.fusions import either_way


def hides_later_keys(mask: Tensor, queries: Dim, keys: Dim) -> bool:
    """Whether no query sees a key after its own, when the queries are the last of the keys."""
    if queries == 1:
        return True
    if mask.shape[-2:] != (queries, keys):
        return False
    if terms := mask.made_by("And"):
        return any(hides_later_keys(term, queries, keys) for term in terms)
    for op_type in ("Expand", *RESHAPES):
        if source := mask.made_by(op_type):
            return hides_later_keys(source[0], queries, keys)
    compared = mask.made_by("LessOrEqual") or (mask.made_by("GreaterOrEqual") or ())[::-1]
    if not compared or compared[0].numel != keys or compared[1].numel != queries:
        return False
    if compared[0].shape[-1:] != (keys,) or compared[1].shape[-2:] != (queries, 1):
        return False
    first_key, first_query = map(_start, compared)
    if first_key is None or first_query is None:
        return False
    return first_query - first_key == keys - queries


def _size(x: Tensor) -> Dim | None:
    return x.entries[0] if x.entries is not None and len(x.entries) == 1 else None


def _start(x: Tensor) -> Dim | None:
    """The first element of `x`, if each element is one more than the one before."""
    if x.value is not None:
        counts = x.value.numel() and bool((x.value.flatten().diff() == 1).all())
        return int(x.value.flatten()[0]) if counts and not x.is_float else None
    if bounds := x.made_by("Range"):
        return _size(bounds[0]) if _size(bounds[2]) == 1 else None
    for op_type in RESHAPES:
        if source := x.made_by(op_type):
            return _start(source[0])
    for counted, offset in either_way(x, "Add"):
        if (shift := _size(offset)) is not None and (start := _start(counted)) is not None:
            return start + shift
    return None
