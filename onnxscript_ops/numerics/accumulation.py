"""Reductions and scans by any associative function, in a logarithmic number of steps.

The steps are written out for a static length, and are a Loop for a dynamic one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Axes,
    Dim,
    Numeric,
    axes_of,
    concat,
    constant,
    full,
    item,
    loop,
    move_axis,
    narrow,
    permute,
    product,
    replaced,
    reshape,
)

#: A scan up to this length is not done in blocks, since fewer nodes then matter more than less
#: work.
_SHORT = 64
#: The length of a scan's blocks. A transposition with so few columns stays in the cache.
_BLOCK = 8


def reduced_shape(shape: Sequence[Dim], axes: Axes, keepdim: bool) -> list[Dim]:
    axes = axes_of(axes, len(shape))
    return [1 if a in axes else size for a, size in enumerate(shape) if keepdim or a not in axes]


def count_over(x: Numeric, axes: Axes) -> Dim:
    """How many elements go into each result of a reduction."""
    return product([x.shape[axis] for axis in axes_of(axes, x.ndim)])


def as_rows(x: Numeric, axes: Axes) -> Numeric:
    """A matrix with one row for each result of a reduction."""
    axes = axes_of(axes, x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = product([x.shape[axis] for axis in kept])
    return reshape(permute(x, kept + axes), [rows, count_over(x, axes)])


def fold(
    combine: Callable[[Numeric, Numeric], Numeric],
    neutral: int,
    x: Numeric,
    axes: Axes,
    keepdim: bool,
) -> Numeric:
    """Reduce by a commutative function, combining one half of each row with the other."""
    rows = as_rows(x, axes)
    height = rows.shape[0]

    def halved(rest: Numeric) -> Numeric:
        half, odd = rest.shape[1] // 2, rest.shape[1] % 2
        pairs = combine(narrow(rest, 1, 0, half), narrow(rest, 1, half, half))
        return concat([pairs, narrow(rest, 1, 2 * half, odd)], 1)

    if not isinstance(rows.shape[1], int) or rows.shape[1] == 0:
        rows = concat([rows, full([height, 1], neutral, x.dtype)], 1)
    if isinstance(rows.shape[1], int):
        while rows.shape[1] > 1:
            rows = halved(rows)
    else:
        (rows,) = loop(
            None,
            lambda _, rest: [halved(rest)],
            [rows],
            proceed=lambda rest: rest.shape[1] > 1,
            resizes=True,
        )
    return reshape(rows, reduced_shape(x.shape, axes, keepdim))


def scan(
    combine: Callable[..., Sequence[Numeric]], state: Sequence[Numeric], axis: int
) -> list[Numeric]:
    """Running results of `combine(*earlier, *later)` along an axis of tensors of one shape.

    After each step, every element covers twice as many of those before it (Hillis and Steele).
    """
    if state[0].ndim == 0 or 0 in state[0].shape:
        return list(state)
    length = state[0].shape[axis]

    def doubled(reach: Dim, parts: Sequence[Numeric]) -> list[Numeric]:
        earlier = [narrow(x, axis, 0, length - reach) for x in parts]
        later = [narrow(x, axis, reach, length - reach) for x in parts]
        joined = zip(parts, combine(*earlier, *later), strict=True)
        return [concat([narrow(x, axis, 0, reach), tail], axis) for x, tail in joined]

    if isinstance(length, int) and length > _SHORT:
        return _scan_in_blocks(combine, state, axis % state[0].ndim)
    if isinstance(length, int):
        for step in range((length - 1).bit_length()):
            state = doubled(1 << step, state)
        return list(state)
    return loop(
        None,
        lambda _, reach, *parts: [2 * reach, *doubled(item(reach), parts)],
        [constant(1, torch.int64), *state],
        proceed=lambda reach, *_: reach < length,
    )[1:]


def _scan_in_blocks(
    combine: Callable[..., Any], state: Sequence[Numeric], axis: int
) -> list[Numeric]:
    """A scan of a static axis in linear work: of the blocks' totals, and then of each block."""
    shape, length = state[0].shape, int(state[0].shape[axis])
    blocks, padding = -(-length // _BLOCK), -length % _BLOCK

    def columns(x: Numeric) -> list[Numeric]:
        """The first element of each block, the second, and so on."""
        x = concat([x, narrow(x, axis, 0, padding)], axis) if padding else x  # reaches no result
        x = move_axis(reshape(x, replaced(shape, axis, blocks, _BLOCK)), axis + 1, 0)
        return [narrow(x, 0, place, 1) for place in range(_BLOCK)]

    def joined(*columns: Numeric) -> Numeric:
        x = move_axis(concat(columns, 0), 0, axis + 1)
        return narrow(reshape(x, replaced(shape, axis, length + padding)), axis, 0, length)

    def step(earlier: Sequence[Numeric], later: Sequence[Numeric]) -> Any:
        return combine(*earlier, *later)

    first, *others = zip(*map(columns, state))
    totals = scan(combine, functools.reduce(step, others, first), axis + 1)
    carried = step(
        [narrow(x, axis + 1, 0, blocks - 1) for x in totals],
        [narrow(x, axis + 1, 1, blocks - 1) for x in first],
    )
    starts = [
        concat([narrow(x, axis + 1, 0, 1), rest], axis + 1) for x, rest in zip(first, carried)
    ]
    return list(map(joined, *itertools.accumulate(others[:-1], step, initial=starts), totals))


def running(combine: Callable[[Numeric, Numeric], Numeric], x: Numeric, axis: int) -> Numeric:
    """`scan` of one tensor."""
    return scan(lambda earlier, later: [combine(earlier, later)], [x], axis)[0]
