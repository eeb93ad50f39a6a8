"""What the graph proves about a tensor's elements, so that a guard can be left out.

Translations ask here, and do not look at a tensor's producer themselves. No answer depends on the
target. Only constants are looked into. A parameter or a buffer may be replaced after the export.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import Dim, Tensor, assumes_finite, item, non_negative, reshape
from onnxscript_ops.graph.builder import RESHAPES
from onnxscript_ops.graph.context import current

_REARRANGING = ("Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose", "Gather")
#: Operators whose result's elements are among those of their first operand.
_PICKING = (*RESHAPES, "Expand", "Gather", "GatherElements", "Slice", "Split", "Tile", "Transpose")
#: Operators that find positions, each with the index of the result that holds them.
_FINDING = {"ArgMax": 0, "ArgMin": 0, "NonZero": 0, "Extreme": 1, "Ranking": 1, "TopK": 1}
_DEEPEST = 12


def _behind(x: Tensor, *op_types: str) -> Tensor:
    """The tensor that a chain of such nodes starts from."""
    while operands := next(filter(None, map(x.made_by, op_types)), None):
        x = operands[0]
    return x


def _source_of_elements(x: Tensor) -> Tensor:
    """The tensor that `x` only picks from."""
    return _behind(x, *_REARRANGING)


def may_hold_nan(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if not x.is_float or assumes_finite() or x.made_by("DequantizeLinear"):
        return False
    if x.value is not None:
        return bool(x.value.isnan().any())
    cast = x.made_by("Cast")
    return may_hold_nan(cast[0]) if cast else True


def may_hold_minus_infinity(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if x.value is not None:
        return bool((x.value == -torch.inf).any())
    if choices := x.made_by("Where") or x.made_by("Select"):
        return any(map(may_hold_minus_infinity, choices[1:]))
    return True


def may_be_negative(x: Tensor) -> bool:
    return not any(map(x.made_by, ("Relu", "Abs", "Exp")))


def may_be_negative_zero(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if x.made_by("Abs") or x.made_by("Exp") or any(t.literal for t in x.made_by("Add") or ()):
        return False
    if not x.is_float or ((cast := x.made_by("Cast")) and not cast[0].is_float):
        return False
    return x.value is None or bool((x.value.signbit() & (x.value == 0)).any())


def is_zero(x: Tensor) -> bool:
    known = _behind(x, "Expand", "Slice").value
    return known is not None and not known.any()


def repeated_literal(x: Tensor) -> object:
    """The Python number that `x` is, or was broadcast from; otherwise None."""
    return _behind(x, "Expand").literal


def unexpanded(x: Tensor) -> Tensor:
    """What `x` was broadcast from, at the same rank: its size is 1 wherever `x` just repeats."""
    source = _behind(x, "Expand")
    return reshape(source, [1] * (x.ndim - source.ndim) + list(source.shape))


def before_transposing(x: Tensor) -> tuple[Tensor, list[int] | None]:
    """The tensor that `x` is a transpose of, and the permutation; or else `x` and None."""
    source = x.made_by("Transpose")
    return (source[0], list(x.attribute("perm") or range(x.ndim)[::-1])) if source else (x, None)


def last_write(x: Tensor, window: object) -> tuple[Tensor, ...] | None:
    """The tensor that was written to and what was written, if `x` is that write to this window."""
    operands = x.made_by("Write")
    return operands[:2] if operands and x.attribute("window") == window else None


def counts_from_zero(x: Tensor) -> bool:
    """Whether `x` is provably 0, 1, 2 and so on, in whatever shape."""
    bounds = _behind(x, "Reshape", "Unsqueeze").made_by("Range")
    return bounds is not None and (bounds[0].literal, bounds[2].literal) == (0, 1)


def as_range(x: Tensor) -> tuple[Dim, ...] | None:
    """The start, stop and step of the range of integers that `x` is."""
    while (cast := x.made_by("Cast")) and not cast[0].is_float:
        x = cast[0]
    operands = x.made_by("Range")
    return tuple(map(item, operands)) if operands and not x.is_float else None


def span(index: Tensor) -> tuple[Dim, Dim] | None:
    """The least and the greatest integer of an index, where sizes decide them."""
    if index.entries is not None and len(index.entries) == 1:
        return index.entries[0], index.entries[0]
    if sources := next(filter(None, map(index.made_by, (*RESHAPES, "Expand"))), None):
        return span(sources[0])
    if index.value is not None and index.value.numel():
        return int(index.value.min()), int(index.value.max())
    if (bounds := index.made_by("Range")) and bounds[2].literal == 1:
        start, stop = span(bounds[0]), span(bounds[1])
        return (start[0], stop[0] - 1) if start and stop else None
    terms = index.made_by("Add") or ()
    for offset, other in zip(terms, terms[::-1]):
        if offset.shape == () and (shift := span(offset)) and (ends := span(other)):
            return ends[0] + shift[0], ends[1] + shift[0]
    return None


def is_non_negative(x: Tensor, depth: int = _DEEPEST) -> bool:
    """Whether `x >= 0` is provable. The depth bounds the search, whose paths may meet again."""
    if x.value is not None:
        return bool((x.value >= 0).all())
    if x.entries is not None:
        return all(map(non_negative, x.entries))
    if x.dtype in (torch.bool, torch.uint8):
        return True
    node = x.ir.producer()
    if node is None or node not in current().requests or depth == 0:
        return False
    if _FINDING.get(node.op_type) == x.ir.index():
        return True
    sources = _sources_of_sign(x, node.op_type, current().operands(node))
    depth = depth // 2 if len(sources) > 1 else depth - 1
    return bool(sources) and all(is_non_negative(source, depth) for source in sources)


def _sources_of_sign(x: Tensor, op_type: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Operands such that `x` is not negative if none of them is."""
    if op_type in _PICKING:
        return operands[:1]
    if op_type == "Range":
        return operands[0], operands[2]
    if op_type == "Where":
        return operands[1:]
    if op_type in ("Add", "Mul", "Div", "Concat", "Cast") and x.dtype == torch.int64:
        return () if operands[0].is_float else operands
    return ()
