"""Sums that neither drift nor round integers, and products where the kernel is missing or wrong."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_ops.graph import (
    HALVES,
    Dim,
    Tensor,
    axes_of,
    ceil_div,
    concat,
    constant,
    flatten,
    full,
    is_static,
    narrow,
    op,
    reduce_sum,
    replaced,
    reshape,
    rough_sum,
    size_max,
    size_min,
    sliced,
)
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics.accumulation import as_rows, count_over, fold, reduced_shape, running

#: The most terms that the float32 kernels may add up. Equal terms are the worst case, and are then
#: off by 4e-5. Along the last axes, the kernel keeps several partial sums and so drifts later.
_MOST_TERMS = 4096
_MOST_CONTIGUOUS_TERMS = 32768
#: Longer or dynamic sums go by blocks of blocks, which leaves `_MOST_TERMS` of 134 million terms.
_BLOCK, _LEVELS = 32, 3
#: The kernel is quicker on long rows, and float16 still holds the sum of so many bytes.
_LONGEST_ROW = 256


def listed_axes(x: Tensor, axes: Tensor | list[int] | None) -> list[int]:
    if isinstance(axes, Tensor):
        return axes_of([operator.index(axis) for axis in axes.entries or ()], x.ndim)
    return axes_of(axes, x.ndim)


def is_plain(axes: Tensor | list[int] | None, noop_with_empty_axes: int) -> bool:
    """Whether the axes are known now, and an empty list of them means all."""
    return not noop_with_empty_axes and (not isinstance(axes, Tensor) or axes.value is not None)


def bare_reduction(op_type: str, x: Tensor, axes: list[int], keepdims: int) -> Tensor:
    shape = reduced_shape(x.shape, axes, bool(keepdims))
    return kernel(op_type, x, axes, keepdims=keepdims, shape=shape)


def _stays_accurate(x: Tensor, axes: list[int]) -> bool:
    count = count_over(x, axes)
    contiguous = axes == list(range(x.ndim - len(axes), x.ndim))
    return isinstance(count, int) and count <= (
        _MOST_CONTIGUOUS_TERMS if contiguous else _MOST_TERMS
    )


def _in_blocks(x: Tensor, axis: int, block: Dim | None = None) -> Tensor:
    """One axis as two, of which the second is short. Zeros fill the last block."""
    length = x.shape[axis]
    if block is None and isinstance(length, int):  # blocks that come out even save a copy
        block = next((n for n in range(_BLOCK, _BLOCK // 4, -1) if length % n == 0), None)
    block = size_min(length, _BLOCK) if block is None else block
    count = ceil_div(length, block if isinstance(block, int) and block else _BLOCK)
    filler = full(replaced(x.shape, axis, count * block - length), 0, x.dtype)
    return reshape(concat([x, filler], axis), replaced(x.shape, axis, count, block))


def _runs_of(axes: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of neighbours, from the last run on."""
    axes = list(axes)
    while axes:
        first = last = axes.pop()
        while axes and axes[-1] == first - 1:
            first = axes.pop()
        yield first, last


def _sum_in_blocks(x: Tensor, axes: list[int]) -> Tensor:
    tails = (axes[start:] for start in range(len(axes)))
    if short := next((tail for tail in tails if _stays_accurate(x, tail)), None):
        x, axes = bare_reduction("ReduceSum", x, short, 1), axes[: -len(short)]
    for first, last in _runs_of(axes):
        x = flatten(x, first, last)
        for _ in range(_LEVELS):
            x = bare_reduction("ReduceSum", _in_blocks(x, first), [first + 1], 0)
        x = (reduce_sum if is_static(x.shape[first]) else rough_sum)(x, first, True)
    return x


def _mean_in_blocks(x: Tensor, axes: list[int]) -> Tensor:
    for first, last in _runs_of(axes):
        x = flatten(x, first, last)
        if _stays_accurate(x, [first]):
            x = bare_reduction("ReduceMean", x, [first], 1)
        else:
            x = _long_mean(x, first)
    return x


def _long_mean(x: Tensor, axis: int) -> Tensor:
    """A long mean by blocks, which holds even in a graph that is converted to float16.

    Neither the whole sum nor the count is ever formed. Both are scaled by the same powers of two,
    which leaves their quotient as it was.
    """
    length, block = x.shape[axis], _BLOCK
    while is_static(length) and length % (2 * block) == 0 and block < _LONGEST_ROW:
        block *= 2
    blocks = _in_blocks(x, axis, block if is_static(length) else None)
    x = bare_reduction("ReduceMean", blocks, [axis + 1], 0)
    scale: Dim = 1
    for level in range(_LEVELS):
        if (terms := x.shape[axis]) == 1:
            break
        # 1 for a single term, and _BLOCK for more.
        share = size_min(size_max(_BLOCK * (terms - 1), 1), _BLOCK)
        x, scale = x / share, scale * share
        if level < _LEVELS - 1 and not (is_static(terms) and terms <= _BLOCK):
            x = bare_reduction("ReduceSum", _in_blocks(x, axis), [axis + 1], 0)
        else:
            x = (reduce_sum if is_static(terms) else rough_sum)(x, axis, True)
    counted = size_max(length, block)  # the kernel has divided a lone block by its own length
    if isinstance(counted, int):
        return x / (counted / (block * scale))
    high, low = (constant(part, x.dtype) for part in (counted // block**2, counted % block**2))
    return x / (high * (block / constant(scale, x.dtype)) + low / block / scale)


def _without_drift(
    op_type: str, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not is_plain(axes, noop_with_empty_axes):
        return NotImplemented
    axes, dtype, x = listed_axes(x, axes), x.dtype, x.to(torch.float32)
    if _stays_accurate(x, axes):
        return bare_reduction(op_type, x, axes, keepdims).to(dtype)
    in_blocks = _mean_in_blocks if op_type == "ReduceMean" else _sum_in_blocks
    return reshape(in_blocks(x, axes), reduced_shape(x.shape, axes, bool(keepdims))).to(dtype)


for _op_type in ("ReduceSum", "ReduceMean"):
    workaround(_op_type, torch.float32, *HALVES)(functools.partial(_without_drift, _op_type))


@workaround("CumSum", torch.float32, *HALVES)
def running_sum_in_blocks(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if exclusive or reverse or axis.literal is None:
        return NotImplemented
    along = axis.literal % x.ndim
    is_short = is_static(x.shape[along]) and x.shape[along] <= _MOST_TERMS
    return _running_sum(x.to(torch.float32), along, 0 if is_short else _LEVELS).to(x.dtype)


def _running_sum(x: Tensor, axis: int, levels: int) -> Tensor:
    """Each block's own running sums, plus the total of the blocks before it."""
    if not levels:
        return kernel("CumSum", x, axis)
    within = kernel("CumSum", _in_blocks(x, axis), axis + 1)
    totals = bare_reduction("ReduceSum", sliced(within, axis + 1, -1), [axis + 1], 1)
    totals = concat([full(replaced(totals.shape, axis, 1), 0, x.dtype), totals], axis)
    before = narrow(_running_sum(totals, axis, levels - 1), axis, 0, within.shape[axis])
    return narrow(flatten(within + before, axis, axis + 1), axis, 0, x.shape[axis])


@workaround("CumSum")
def running_sum_by_doubling(
    x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    if exclusive or reverse or axis.literal is None:
        return NotImplemented
    return running(operator.add, x, axis.literal)


@workaround("ReduceSum", torch.int64)
def integer_sum(
    x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    """An integer sum as a product with a column of ones, since MatMul computes in integers."""
    if not is_plain(axes, noop_with_empty_axes):
        return NotImplemented
    axes = listed_axes(x, axes)
    if (source := x.made_by("Cast")) and source[0].dtype == torch.bool:
        return bare_reduction("ReduceSum", x, axes, keepdims)  # a count is far below 2 ** 53
    rows = as_rows(x, axes)
    sums = rows @ full([rows.shape[1], 1], 1, torch.int64)
    return reshape(sums, reduced_shape(x.shape, axes, bool(keepdims)))


@workaround("ReduceProd", torch.int64)
def integer_product(
    x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not is_plain(axes, noop_with_empty_axes):
        return NotImplemented
    return fold(operator.mul, 1, x, listed_axes(x, axes), bool(keepdims))


@workaround("CumProd")
def running_product(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if exclusive or reverse or axis.literal is None:
        return NotImplemented
    if x.is_float:
        # The scan multiplies later factors first. Were they to overflow, a zero would become NaN.
        # So from the first zero on, factors are zeros of their own sign, or NaN if not finite.
        x = x * (op.CumSum((x == 0).to(torch.int32), axis) == 0).to(x.dtype)
    return running(operator.mul, x, axis.literal)
