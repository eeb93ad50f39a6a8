"""Reading at indices, in the form that copies the longest runs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    arange,
    flatten,
    non_negative,
    op,
    partwise,
    reshape,
    take,
)


@partwise
def gather_slices(x: Numeric, index: Tensor, axis: int) -> Numeric:
    """Whole slices along an axis; the index's shape takes the axis's place."""
    return take(x, index, axis)


def unexpanded(x: Tensor) -> Tensor:
    """What `x` was broadcast from, at the same rank: its size is 1 wherever `x` just repeats."""
    rank = x.ndim
    while source := x.made_by("Expand"):
        x = source[0]
    return reshape(x, [1] * (rank - x.ndim) + list(x.shape))


def true_positions(mask: Tensor) -> Tensor:
    """Where a mask is true, counted through all of its axes."""
    return flatten(op.NonZero(flatten(mask), shape=[1, None]))


def linear_index(indices: Sequence[Tensor], sizes: Sequence[Dim]) -> Tensor:
    """One index into merged axes. It is negative where the first index is."""
    linear = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        linear = linear * size + _from_start(index, size)
    return linear


def _from_start(index: Tensor, size: Dim) -> Tensor:
    """Unlike a remainder, a look-up fails on an index that is out of range, as PyTorch does."""
    if index.entries is not None and all(non_negative(entry) for entry in index.entries):
        return index
    return take(arange(size), index, 0)
