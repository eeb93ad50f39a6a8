"""The scatter and index_* operators, with all their reductions."""

from __future__ import annotations

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Numeric, Tensor, product, replaced
from onnxscript_ops.numerics.gathering import unexpanded
from onnxscript_ops.numerics.scattering import scatter, scatter_slices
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


def _slice_numbers(x: Numeric, index: Tensor, axis: int) -> Tensor | None:
    """The index as a vector, if it was only broadcast to cover whole slices of `x`."""
    compact = unexpanded(index)
    if replaced(x.shape, axis) != replaced(index.shape, axis):
        return None
    if product(replaced(compact.shape, axis)) != 1:
        return None
    return g.expand(g.flatten(compact), [index.shape[axis]])


def _write(x: Numeric, index: Tensor, updates: Numeric, axis: int, reduce: str | None) -> Numeric:
    """By slices for an index of rank 1; by elements for one of the rank of `x`."""
    function = scatter_slices if index.ndim == 1 else scatter
    return function(x, index, updates, axis, _REDUCTIONS[reduce])


def _reduce_into(
    x: Numeric, index: Tensor, updates: Numeric, axis: int, reduce: str | None, include_self: bool
) -> Numeric:
    if not include_self:
        x = _write(x, index, g.constant(_neutral(reduce, x.dtype), x.dtype), axis, None)
    result = _write(x, index, updates, axis, reduce)
    if reduce != "mean":
        return result
    shape = x.shape if index.ndim > 1 else replaced([1] * x.ndim, axis, x.shape[axis])
    counts = _write(
        g.full(shape, int(include_self), torch.int64), index, g.constant(1), axis, "add"
    )
    counts = g.op.Max(counts, 1)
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
    target, index = _with_an_axis(x), _with_an_axis(index)
    for axis in range(updates.ndim):  # the source may be larger than the index
        updates = g.narrow(updates, axis, 0, index.shape[axis])
    if (numbers := _slice_numbers(target, index, dim)) is not None:
        index = numbers
    return g.reshape(_reduce_into(target, index, updates, dim, reduce, include_self), x.shape)


@implements(aten.scatter_add.default, compute=WIDE, complex=NATIVE)
def scatter_add(x: Numeric, dim: int, index: Index, src: Numeric) -> Numeric:
    return scatter_reduce(x, dim, index, src, "add")


@implements(
    aten.index_copy.default,
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    compute=RESULT,
    complex=NATIVE,
)
@implements(aten.index_reduce.default, compute=WIDE, complex=NATIVE)
def index_reduce(
    x: Numeric,
    dim: int,
    index: Index,
    updates: Numeric,
    reduce: str | None = None,
    include_self: bool = True,
) -> Numeric:
    written = _reduce_into(_with_an_axis(x), g.flatten(index), updates, dim, reduce, include_self)
    return g.reshape(written, x.shape)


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
