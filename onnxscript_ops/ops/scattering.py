"""The scatter and index_* operators, with all their reductions."""

from __future__ import annotations

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Numeric, Tensor, op
from onnxscript_ops.numerics.facts import unexpanded
from onnxscript_ops.numerics.indices import from_zero
from onnxscript_ops.numerics.scattering import scatter, scatter_slices, spread_over_slices
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, Index, aten, implements

_REDUCTIONS = {
    None: None,
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "max": "max",
    "amin": "min",
    "min": "min",
}


def _with_an_axis(x: Numeric) -> Numeric:
    return x if x.ndim else g.flatten(x)


def _counts(x: Numeric, index: Tensor, axis: int, initial: int) -> Tensor:
    """How many terms each element has, with a size of 1 where the index only repeats."""
    compact = unexpanded(index)
    shared = [
        other != axis and compact.shape[other] == 1 and index.shape[other] == x.shape[other]
        for other in range(x.ndim)
    ]
    index = g.expand(compact, [1 if same else size for same, size in zip(shared, index.shape)])
    shape = [1 if same else size for same, size in zip(shared, x.shape)]
    return scatter(g.full(shape, initial, torch.int64), index, g.constant(1), axis, "add")


def _reduce_into(
    x: Numeric, index: Tensor, updates: Numeric, dim: int, reduce: str | None, include_self: bool
) -> Numeric:
    axis = dim % x.ndim
    if not include_self:
        x = scatter(x, index, g.constant(_neutral(reduce, x.dtype), x.dtype), axis)
    result = scatter(x, index, updates, axis, _REDUCTIONS[reduce])
    if reduce != "mean":
        return result
    counts = op.Max(_counts(x, index, axis, int(include_self)), 1)
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return result / counts.to(x.dtype.to_real())
    return result.to(torch.int64) // counts


def _neutral(reduce: str | None, dtype: torch.dtype) -> float:
    reduction = _REDUCTIONS[reduce]
    if reduction in ("max", "min"):
        return g.extremes(dtype)[reduction == "min"]
    return 1 if reduction == "mul" else 0


@implements(aten.scatter.src, aten.scatter.value, compute=RESULT, complex=NATIVE)
@implements(aten.scatter.reduce, aten.scatter.value_reduce, compute=WIDE, complex=NATIVE)
@implements(aten.scatter_reduce.two, compute=WIDE, complex=NATIVE)
def scatter_reduce(
    x: Numeric,
    dim: int,
    index: Index,
    updates: Numeric,
    reduce: str | None = None,
    include_self: bool = True,
) -> Numeric:
    if 0 in index.shape:
        return x
    target = _with_an_axis(x)
    index = from_zero(_with_an_axis(index), target.shape[dim])
    for axis in range(updates.ndim):  # the source may be larger than the index
        updates = g.narrow(updates, axis, 0, index.shape[axis])
    return g.reshape(_reduce_into(target, index, updates, dim, reduce, include_self), x.shape)


@implements(aten.scatter_add.default, compute=WIDE, complex=NATIVE)
def scatter_add(x: Numeric, dim: int, index: Index, src: Numeric) -> Numeric:
    return scatter_reduce(x, dim, index, src, "add")


@implements(aten.index_copy.default, compute=RESULT, complex=NATIVE)
@implements(aten.index_reduce.default, compute=WIDE, complex=NATIVE)
def index_reduce(
    x: Numeric,
    dim: int,
    index: Index,
    updates: Numeric,
    reduce: str | None = None,
    include_self: bool = True,
) -> Numeric:
    target = _with_an_axis(x)
    index = spread_over_slices(from_zero(index, target.shape[dim]), target, dim)
    return g.reshape(_reduce_into(target, index, updates, dim, reduce, include_self), x.shape)


@implements(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, compute=RESULT, complex=NATIVE)
def index_fill(x: Numeric, dim: int, index: Index, value: Numeric) -> Numeric:
    """Unlike the other index_* operators, this counts a negative index from the end."""
    return g.reshape(scatter_slices(_with_an_axis(x), index, value, dim), x.shape)


@implements(aten.index_add.default, compute=WIDE, complex=NATIVE)
def index_add(x: Numeric, dim: int, index: Index, source: Numeric, alpha: Numeric) -> Numeric:
    if g.real_part(alpha).literal != 1 or (x.dtype.is_complex and alpha.imag.literal != 0):
        source = source & alpha if x.dtype == torch.bool else source * alpha
    return index_reduce(x, dim, index, source, "add")


@implements(aten.put.default, compute=RESULT, complex=NATIVE)
def put(x: Numeric, index: Index, source: Numeric, accumulate: bool) -> Numeric:
    reduction = "add" if accumulate else None
    written = scatter(g.flatten(x), g.flatten(index), g.flatten(source), 0, reduction)
    return g.reshape(written, x.shape)
