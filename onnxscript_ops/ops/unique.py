"""Distinct elements and slices. ONNX's Unique leaves NaN open, so these sort and compare."""

from __future__ import annotations

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Tensor,
    arange,
    concat,
    constant,
    flatten,
    full,
    loop,
    narrow,
    op,
    reduce_any,
    reshape,
    size_min,
    sliced,
    take,
    transpose,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.accumulation import as_rows
from onnxscript_ops.numerics.scattering import scatter
from onnxscript_ops.registry import aten, call, implements


def _slices(x: Tensor, dim: int) -> Tensor:
    """A matrix with one row for each slice along `dim`."""
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    return as_rows(x, others) if others else reshape(x, [x.numel, 1])


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each run of equal rows starts, the run that each row is in, and the runs' lengths."""
    length = rows.shape[0]
    changes = reduce_any(sliced(rows, 0, 1) != sliced(rows, 0, 0, -1), 1)
    is_start = concat([full([size_min(length, 1)], True, torch.bool), changes], 0)
    is_start.refine([length])
    starts = op.Compress(arange(length), is_start, axis=0, shape=[None])
    ends = narrow(concat([starts, constant([length])], 0), 0, 1, starts.shape[0])
    return starts, ordering.cumsum(is_start.to(torch.int64), 0) - 1, ends - starts


def _dictionary_order(rows: Tensor) -> Tensor:
    """The order that sorts the rows, by stable sorts of each column from the last to the first."""
    length, width = rows.shape
    if width == 1:
        return ordering.sort(flatten(rows), 0)[1]
    columns = transpose(rows, 0, 1)

    def by_column(step: Tensor, order: Tensor) -> list[Tensor]:
        _, moves = ordering.sort(take(columns[-1 - step], order, 0), 0)
        return [take(order, moves, 0)]

    return loop(width, by_column, [arange(length)])[0]


def _distinct(x: Tensor, dim: int | None, *, consecutive: bool) -> list[Tensor]:
    if dim is not None and call().fake_result[0].ndim != x.ndim:
        raise Refusal("dim", "PyTorch captured the wrong shape for it", f"pass dim={dim % x.ndim}")
    source, axis = (flatten(x), 0) if dim is None else (x, dim)
    rows = _slices(source, axis)
    if consecutive:
        firsts, inverse, counts = _runs(rows)
    else:
        order = _dictionary_order(rows)
        starts, run, counts = _runs(take(rows, order, 0))
        firsts, inverse = take(order, starts, 0), scatter(run, order, run, 0)
    results = [
        take(source, firsts, axis),
        reshape(inverse, x.shape) if dim is None else inverse,
        counts,
    ]
    # Which results PyTorch leaves empty when they are not asked for hangs on the device.
    return [
        full([0], 0, value.dtype) if _is_placeholder(fake) else value
        for value, fake in zip(results, call().fake_result)
    ]


def _is_placeholder(fake: torch.Tensor) -> bool:
    return fake.ndim == 1 and isinstance(fake.shape[0], int) and fake.shape[0] == 0


@implements(aten._unique.default, aten._unique2.default, aten.unique_dim.default)
def unique(
    x: Tensor,
    *,
    sorted: bool,
    return_inverse: bool,
    return_counts: bool = False,
    dim: int | None = None,
) -> list[Tensor]:
    return _distinct(x, dim, consecutive=False)


@implements(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> list[Tensor]:
    return _distinct(x, dim, consecutive=True)
