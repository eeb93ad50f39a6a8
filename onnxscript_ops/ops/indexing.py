"""Reading and writing with index tensors and masks, as in `x[i, :, j]`."""

from __future__ import annotations

import dataclasses

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric, Tensor, checks, op, product, replaced
from onnxscript_ops.graph.size import at_most
from onnxscript_ops.numerics.facts import counts_from_zero, unexpanded
from onnxscript_ops.numerics.gathering import (
    gather_slices,
    linear_index,
    row_index,
    true_positions,
)
from onnxscript_ops.numerics.indices import from_zero, provided
from onnxscript_ops.numerics.scattering import scatter_slices
from onnxscript_ops.registry import (
    NATIVE,
    PARTWISE,
    RESULT,
    AsIs,
    Index,
    Mask,
    aten,
    implements,
)


@dataclasses.dataclass
class _Selection:
    """`x[indices]` as one index along one axis of `merged`, which is `x` rearranged."""

    merged: Numeric
    axis: int
    index: Tensor
    order: list[int]
    unmerged_shape: tuple[Dim, ...]

    def restore(self, merged: Numeric) -> Numeric:
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return g.permute(g.reshape(merged, self.unmerged_shape), inverse)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _select(x: Numeric, indices: list[Tensor | None]) -> _Selection:
    by_axis: dict[int, Tensor] = {}
    for axis, index in enumerate(indices):
        if index is not None and _is_mask(index):  # it spans several axes, or none
            stop = axis + index.ndim
            x = g.reshape(x, [*x.shape[:axis], product(x.shape[axis:stop]), *x.shape[stop:]])
            by_axis[axis] = true_positions(index.to(torch.bool))
        elif index is not None:
            by_axis[axis] = index
    axes, order = list(by_axis), list(range(x.ndim))
    index = linear_index(list(by_axis.values()), [x.shape[axis] for axis in axes])
    first = axes[0]
    if axes[-1] - first >= len(axes):  # indexed axes that are not neighbours go to the front
        first, order = 0, axes + [axis for axis in order if axis not in axes]
    x = g.permute(x, order)
    return _Selection(g.flatten(x, first, first + len(axes) - 1), first, index, order, x.shape)


@implements(aten.index.Tensor, aten._unsafe_index.Tensor, complex=NATIVE)
def index(x: Numeric, indices: list[Index | None]) -> Numeric:
    if (corner := _corner(x, indices)) is not None:
        return corner
    chosen = _select(x, indices)
    return gather_slices(chosen.merged, chosen.index, chosen.axis)


def _corner(x: Numeric, indices: list[Tensor | None]) -> Numeric | None:
    """`x[arange(m)[:, None], arange(n)]` is `x[:m, :n]`. It is how transformers reads its masks."""
    ranges = [index for index in indices if index is not None and counts_from_zero(index)]
    if len(ranges) < len(indices):
        return None
    spread = [[back for back, n in enumerate(index.shape[::-1]) if n != 1] for index in ranges]
    if any(len(backs) != 1 for backs in spread) or any(a <= b for a, b in zip(spread, spread[1:])):
        return None
    shape = g.broadcast_shape(*(index.shape for index in ranges))
    for axis, index in enumerate(ranges):
        x = _leading(x, axis, index)
    return g.reshape(x, [*shape, *x.shape[len(ranges) :]])


def _leading(x: Numeric, axis: int, index: Tensor) -> Numeric:
    """The slices that a range picks. Slice alone would end quietly at the end of the axis."""
    count, size = index.numel, x.shape[axis]
    if at_most(count, size):
        return g.narrow(x, axis, 0, count)
    if not isinstance(x, Tensor) or not x.is_float:  # a mask is too small to be worth a check
        return gather_slices(x, g.flatten(index), axis)
    text = f"{checks.formula(count)} <= {checks.formula(size)}"
    stop = provided(g.constant(count) <= size, g.constant([count]), text)
    return op.Slice(x, [0], stop, [axis], shape=replaced(x.shape, axis, count))


@implements(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten._index_put_impl.default,
    compute=RESULT,
    complex=NATIVE,
)
def index_put(
    x: Numeric, indices: list[Index | None], values: Numeric, accumulate: bool, unsafe: bool = False
) -> Numeric:
    chosen = _select(x, indices)
    axis, merged = chosen.axis, chosen.merged
    shape = replaced(merged.shape, axis, *chosen.index.shape)
    values = g.reshape(values, ([1] * len(shape) + list(values.shape))[values.ndim :])
    given = [index for index in indices if index is not None]
    if len(given) == 1 and _is_mask(given[0]) and values.shape[axis] == 1 and not accumulate:
        mask = given[0].to(torch.bool)
        mask = g.unsqueeze(mask, *range(mask.ndim, x.ndim - axis))
        values = g.reshape(values, replaced(values.shape, axis, *[1] * given[0].ndim))
        return g.where(mask, values, x)
    updates = g.reshape(g.expand(values, shape), replaced(merged.shape, axis, chosen.index.numel))
    reduction = "add" if accumulate else None
    written = scatter_slices(merged, g.flatten(chosen.index), updates, axis, reduction)
    return g.reshape(chosen.restore(written), x.shape)


@implements(aten.index_select.default, complex=NATIVE)
def index_select(x: Numeric, dim: int, index: AsIs) -> Numeric:
    if x.ndim == 0:
        return g.reshape(index_select(g.flatten(x), 0, index), [])
    return gather_slices(x, from_zero(g.flatten(index), x.shape[dim]), dim)


@implements(aten.take.default, complex=NATIVE)
def take(x: Numeric, index: Index) -> Numeric:
    return gather_slices(g.flatten(x), index, 0)


@implements(aten.gather.default, complex=PARTWISE)
def gather(x: Tensor, dim: int, index: Index) -> Tensor:
    return _gather(x, dim, from_zero(index, x.shape[dim] if x.ndim else 1))


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if has_other_rank := max(index.ndim, 1) != max(x.ndim, 1):
        checks.require_equal(index.numel, 0)  # PyTorch takes no other such index
    if has_other_rank or 0 in index.shape:
        return g.full(index.shape, 0, x.dtype)
    if x.ndim == 0 or index.ndim == 0:
        return take(x, index)
    axis = dim % x.ndim
    if (rows := row_index(index, x, axis)) is not None:
        leading = [g.positions(rows.shape, outer) for outer in range(axis)]
        linear = linear_index([*leading, rows], x.shape[: axis + 1])
        return gather_slices(g.flatten(x, 0, axis), linear, 0)
    return g.take_along(x, index, axis)


@implements(aten.take_along_dim.default, complex=PARTWISE)
def take_along_dim(x: Tensor, indices: Index, dim: int | None) -> Tensor:
    if dim is None:
        return take(x, from_zero(g.flatten(indices), x.numel))
    if x.ndim == 0:
        return x
    shape = g.broadcast_shape(replaced(x.shape, dim, 1), replaced(indices.shape, dim, 1))
    indices = indices % g.size_max(x.shape[dim], 1)  # unlike gather, it wraps any index
    x, indices = (g.expand(t, replaced(shape, dim, t.shape[dim])) for t in (x, indices))
    return _gather(x, dim, indices)


@implements(aten.masked_fill.Scalar, aten.masked_fill.Tensor, compute=RESULT, complex=NATIVE)
def masked_fill(x: Numeric, mask: Mask, value: Numeric) -> Numeric:
    return g.where(mask, value, x)


def _masked_rows(x: Numeric, mask: Tensor) -> tuple[Numeric, Tensor]:
    """`x` as rows along which the mask does not change, and the numbers of the chosen rows."""
    mask = unexpanded(g.expand(mask, x.shape))
    rank = max((axis + 1 for axis, size in enumerate(mask.shape) if size != 1), default=0)
    mask = g.expand(g.reshape(mask, mask.shape[:rank]), x.shape[:rank])
    return g.reshape(x, [mask.numel, product(x.shape[rank:])]), true_positions(mask)


@implements(aten.masked_select.default, complex=NATIVE)
def masked_select(x: Numeric, mask: Mask) -> Numeric:
    rows, chosen = _masked_rows(g.broadcast(x, mask)[0], mask)
    return g.flatten(gather_slices(rows, chosen, 0))


@implements(aten.masked_scatter.default, complex=NATIVE)
def masked_scatter(x: Numeric, mask: Mask, source: Numeric) -> Numeric:
    x = g.broadcast(x, mask)[0]
    rows, chosen = _masked_rows(x, mask)
    shape = [chosen.shape[0], rows.shape[1]]
    updates = g.reshape(g.narrow(g.flatten(source), 0, 0, product(shape)), shape)
    return g.reshape(scatter_slices(rows, chosen, updates, 0), x.shape)


@implements(aten.nonzero.default, aten.argwhere.default, complex=NATIVE)
def nonzero(x: Mask) -> Tensor:
    if x.ndim == 0:
        return g.full([true_positions(x).shape[0], 0], 0, torch.int64)
    return op.NonZero(x, shape=[x.ndim, None]).mT


@implements(aten.nonzero_numpy.default, aten.where.default, complex=NATIVE)
def nonzero_by_axis(x: Mask) -> list[Tensor]:
    if x.ndim <= 1:
        return [true_positions(x)]
    coordinates = nonzero(x).mT
    return [coordinates[axis] for axis in range(x.ndim)]


@implements(aten.nonzero_static.default, complex=NATIVE)
def nonzero_static(x: Mask, size: Dim, fill_value: int) -> Tensor:
    if x.ndim == 0:
        return g.full([size, 0], 0, torch.int64)
    filled = g.concat([nonzero(x), g.full([size, x.ndim], fill_value, torch.int64)], 0)
    return g.narrow(filled, 0, 0, size)
