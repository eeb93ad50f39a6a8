"""Finding values in a sorted sequence, or in a set."""

from __future__ import annotations

from collections.abc import Callable

import torch

from onnxscript_ops.graph import (
    Tensor,
    flatten,
    full,
    loop,
    op,
    pad,
    reduce_any,
    take,
    take_along,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.registry import COMMON, Index, aten, implements

#: A set up to this size is compared with every element, and a larger one is sorted and searched.
_LARGEST_COMPARED_SET = 32


def bisect(sequence: Tensor, values: Tensor, precedes: Callable[[Tensor], Tensor]) -> Tensor:
    """For each value, how many elements of the sequence's last axis precede it.

    The sequence is a vector, or has the values' leading axes. `precedes` is given one element for
    each value.
    """
    length = sequence.shape[-1]
    padded = pad(sequence, {-1: (0, 1)})  # a search that has ended may stand past the end

    def halved(low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high) / 2
        element = take(padded, middle, 0) if padded.ndim == 1 else take_along(padded, middle, -1)
        onward = precedes(element)
        return [where(onward, op.Min(middle + 1, high), low), where(onward, high, middle)]

    bounds = [full(values.shape, end, torch.int64) for end in (0, length)]
    if not isinstance(length, int):
        unfinished = lambda low, high: reduce_any(low < high)  # noqa: E731
        return loop(None, lambda _, *state: halved(*state), bounds, proceed=unfinished)[0]
    for _ in range(length.bit_length()):
        bounds = halved(*bounds)
    return bounds[0]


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
