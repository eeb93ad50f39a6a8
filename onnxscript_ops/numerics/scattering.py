"""Writing at indices. Repeated indices are combined rightly at every opset and on any threads."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from onnxscript_ops.graph import (
    HALVES,
    Complex,
    Numeric,
    Tensor,
    arange,
    constant,
    expand,
    flatten,
    isnan,
    loop,
    op,
    opset,
    pad,
    positions,
    reduce_any,
    replaced,
    reshape,
    stack,
    take,
    take_along,
    where,
)
from onnxscript_ops.numerics.facts import may_hold_nan
from onnxscript_ops.numerics.gathering import row_index, true_positions

_SINCE_OPSET = {"add": 16, "mul": 16, "max": 18, "min": 18}
_COMBINE: dict[str, Callable[[Numeric, Numeric], Numeric]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda a, b: where(a > b, a, b),
    "min": lambda a, b: where(a < b, a, b),
}


def reduces_natively(reduction: str) -> bool:
    """Whether the opset's scatter operators have this reduction."""
    return opset() >= _SINCE_OPSET[reduction]


def scatter(
    x: Numeric, index: Tensor, updates: Numeric, axis: int, reduction: str | None = None
) -> Numeric:
    """`torch.scatter`: one update for each element of the index, to whose shape they broadcast.

    The reduction is None, "add", "mul", "max" or "min". The last two propagate NaN.
    """
    if 0 in index.shape:
        return x
    axis, updates = axis % x.ndim, expand(updates, index.shape)
    if isinstance(x, Complex):
        if reduction == "mul":
            return _scatter_by_sorting(x, index, updates, axis, reduction)
        return Complex(
            scatter(x.real, index, updates.real, axis, reduction),
            scatter(x.imag, index, updates.imag, axis, reduction),
        )
    if reduction is None:
        return _scatter_node(x, index, updates, axis, None)
    if x.dtype == torch.bool or x.dtype in HALVES:
        dtype = torch.float32 if x.is_float else torch.int32
        if not x.is_float:
            reduction = {"max": "add", "min": "mul"}.get(reduction, reduction)
        return scatter(x.to(dtype), index, updates.to(dtype), axis, reduction).to(x.dtype)
    if not reduces_natively(reduction):
        result = _scatter_by_sorting(x, index, updates, axis, reduction)
    else:
        result = _scatter_node(x, index, updates, axis, reduction)
    if reduction in ("max", "min") and (may_hold_nan(x) or may_hold_nan(updates)):
        # ONNX does not say what max and min make of NaN.
        return where(scatter(isnan(x), index, isnan(updates), axis, "add"), torch.nan, result)
    return result


def _scatter_node(
    x: Tensor, index: Tensor, updates: Tensor, axis: int, reduction: str | None
) -> Tensor:
    rows = row_index(index, x, axis)
    if rows is None:
        return op.ScatterElements(x, index, updates, axis=axis, reduction=reduction)
    leading = [positions(rows.shape, outer) for outer in range(axis)]
    coordinates = stack([expand(part, rows.shape) for part in (*leading, rows)], -1)
    return op.ScatterND(x, coordinates, updates, reduction=reduction)


def scatter_slices(
    x: Numeric, index: Tensor, updates: Numeric, axis: int, reduction: str | None = None
) -> Numeric:
    """`index_copy` and its kin: a whole slice for each entry of an index of rank 1."""
    return scatter(x, spread_over_slices(index, x, axis), updates, axis, reduction)


def spread_over_slices(index: Tensor, x: Numeric, axis: int) -> Tensor:
    """An index of slices as one of elements. `scatter` sees through it, so it costs nothing."""
    along_axis = reshape(index, replaced([1] * x.ndim, axis, index.numel))
    return expand(along_axis, replaced(x.shape, axis, index.numel))


def _scatter_by_sorting(
    x: Numeric, index: Tensor, updates: Numeric, axis: int, reduction: str
) -> Numeric:
    """A scatter with a reduction that ScatterElements lacks: the updates are combined first."""
    combine, flat = _COMBINE[reduction], flatten(x)
    targets = flatten(take_along(reshape(arange(x.numel), x.shape), index, axis))
    count = targets.shape[0]
    targets, order = op.TopK(targets, [count], largest=0, outputs=2, shape=[count])
    order.refine([count])
    totals = _running_totals(targets, take(flatten(updates), order, 0), combine)
    last = true_positions(targets != pad(targets, {0: (0, 1)}, -1)[1:])
    targets = take(targets, last, 0)
    combined = combine(take(flat, targets, 0), take(totals, last, 0))
    return reshape(scatter(flat, targets, combined, 0), x.shape)


def _running_totals(keys: Tensor, values: Numeric, combine: Callable[..., Numeric]) -> Numeric:
    """A scan that starts afresh at each new key. Every step doubles the distance that it covers."""
    here = arange(keys.shape[0])

    def partners(distance: Tensor) -> tuple[Tensor, Tensor]:
        there = op.Max(here - distance, 0)
        return there, (here >= distance) & (take(keys, there, 0) == keys)

    def double(_: Tensor, distance: Tensor, totals: Numeric) -> list[Numeric]:
        there, same_key = partners(distance)
        return [distance * 2, where(same_key, combine(take(totals, there, 0), totals), totals)]

    def unfinished(distance: Tensor, _: Numeric) -> Tensor:
        return reduce_any(partners(distance)[1])

    return loop(None, double, [constant(1), values], proceed=unfinished)[1]
