"""Finding values in a sorted sequence, or in a set."""

from __future__ import annotations

from collections.abc import Callable

import torch

from onnxscript_ops.graph import (
    Tensor,
    constant,
    flatten,
    full,
    loop,
    op,
    pad,
    reduce_any,
    reshape,
    take,
    take_along,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.indices import from_zero
from onnxscript_ops.registry import COMMON, Index, aten, implements

#: A set up to this size is compared with every element, and a larger one is sorted and searched.
_LARGEST_COMPARED_SET = 32
#: Up to this static length, a search is written out with its tables. Beyond it, it is a Loop.
_LONGEST_TREE = 4096


def bisect(sequence: Tensor, values: Tensor, precedes: Callable[[Tensor], Tensor]) -> Tensor:
    """For each value, how many elements of the sequence's last axis precede it.

    The sequence is a vector, or has the values' leading axes. `precedes` is given one element for
    each value. It is asked about the same elements as in PyTorch, which matters if one is NaN.
    """
    length = sequence.shape[-1]
    if isinstance(length, int) and length <= _LONGEST_TREE:
        return _descend(sequence, values, precedes, length)
    padded = pad(sequence, {-1: (0, 1)})  # a search that has ended may stand past the end

    def halved(_: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high) / 2
        onward = precedes(_look_up(padded, middle))
        return [where(onward, op.Min(middle + 1, high), low), where(onward, high, middle)]

    bounds = [full(values.shape, end, torch.int64) for end in (0, length)]
    return loop(None, halved, bounds, proceed=lambda low, high: reduce_any(low < high))[0]


def _descend(
    sequence: Tensor, values: Tensor, precedes: Callable[[Tensor], Tensor], length: int
) -> Tensor:
    """A bisection whose every course is worked out now, so that the graph only numbers its own."""
    spans, course = [(0, length)], full(values.shape, 0, torch.int64)
    for _ in range(length.bit_length()):
        middles = [(low + high) // 2 for low, high in spans]
        level = take(sequence, [min(middle, length - 1) for middle in middles], -1)
        course = course + course + precedes(_look_up(level, course)).to(torch.int64)
        spans = [
            half
            for (low, high), middle in zip(spans, middles)
            for half in ((low, middle), (min(middle + 1, high), high))
        ]
    return _look_up(constant([low for low, _ in spans]), course)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    if table.ndim > 1:
        return take_along(table, index, -1)
    return reshape(take_along(table, flatten(index), 0), index.shape)


@implements(aten.searchsorted.Tensor, aten.searchsorted.Scalar, compute=COMMON)
def searchsorted(
    sorted_sequence: Tensor,
    values: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Index | None = None,
) -> Tensor:
    if sorter is not None:
        sorter = from_zero(sorter, sorted_sequence.shape[-1])
        sorted_sequence = take_along(sorted_sequence, sorter, -1)
    # The negations send NaN to the end.
    if right or side == "right":
        return bisect(sorted_sequence, values, lambda element: ~(element > values))
    return bisect(sorted_sequence, values, lambda element: ~(element >= values))


@implements(aten.bucketize.Tensor, aten.bucketize.Scalar, compute=COMMON)
def bucketize(values: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, right=right)


@implements(
    aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor, compute=COMMON
)
def isin(x: Tensor, members: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    members, count = flatten(members), members.numel
    if isinstance(count, int) and count <= _LARGEST_COMPARED_SET:
        found = reduce_any(unsqueeze(x, -1) == members, -1)
    else:
        members, _ = ordering.sort(members, 0)
        place = bisect(members, x, lambda member: member < x)
        found = (place < count) & (take(pad(members, {0: (0, 1)}), place, 0) == x)
    return ~found if invert else found
