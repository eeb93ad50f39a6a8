"""Reading at indices, in the form that copies the longest runs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    arange,
    expand,
    flatten,
    op,
    partwise,
    product,
    replaced,
    reshape,
    take,
    take_along,
    unsqueeze,
)
from onnxscript_ops.numerics.facts import unexpanded

#: Gather pays as much for each slice as GatherElements does for about this many elements.
LONG_RUN = 16
#: Up to this many elements, the form with the fewest nodes is the fastest.
FEW = 512


def is_below(size: Dim, limit: int) -> bool:
    """Whether a size is static, and less than the limit."""
    return isinstance(size, int) and size < limit


@partwise
def gather_slices(x: Numeric, index: Tensor, axis: int) -> Numeric:
    """Whole slices along an axis; the index's shape takes the axis's place."""
    axis %= x.ndim
    shape, run = replaced(x.shape, axis, *index.shape), product(x.shape[axis + 1 :])
    if not is_below(run, LONG_RUN) or is_below(product(shape), FEW) or 0 in shape:
        return take(x, index, axis)
    elements = element_numbers(index, run)
    rows = flatten(x, axis)
    return reshape(take_along(rows, expand(elements, [*x.shape[:axis], elements.numel]), -1), shape)


def element_numbers(rows: Tensor, width: Dim) -> Tensor:
    """Where the elements of the given rows lie in a flattened matrix. Rows may be negative."""
    return flatten(rows if width == 1 else unsqueeze(flatten(rows) * width, 1) + arange(width))


def row_index(index: Tensor, x: Numeric, axis: int) -> Tensor | None:
    """The first `axis + 1` axes of an index that only repeats along the rest, and so picks rows."""
    compact, later = unexpanded(index), x.shape[axis + 1 :]
    if replaced(index.shape, axis) != replaced(x.shape, axis):
        return None
    if product(compact.shape[axis + 1 :]) != 1 or product(later) == 1:
        return None
    return expand(reshape(compact, compact.shape[: axis + 1]), index.shape[: axis + 1])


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
    """An index counted from the start, by a look-up that fails out of range, as PyTorch does."""
    if index.value is not None and isinstance(size, int):
        if ((index.value >= 0) & (index.value < size)).all():
            return index
    return gather_slices(arange(size), index, 0)
