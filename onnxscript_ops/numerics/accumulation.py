"""Reductions and scans by any associative function, in a logarithmic number of steps.

The steps are written out for a static length, and are a Loop for a dynamic one.
"""

from __future__ import annotations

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
    narrow,
    permute,
    product,
    reshape,
    sliced,
    unsqueeze,
)

#: Up to this length, fewer nodes matter more than less work.
_SHORT = 64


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
        front = sorted(range(state[0].ndim), key=lambda a: a != axis % state[0].ndim)
        results = _scan_by_pairs(combine, [permute(x, front) for x in state])
        return [permute(x, [front.index(a) for a in range(x.ndim)]) for x in results]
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


def _scan_by_pairs(combine: Callable[..., Any], state: Sequence[Numeric]) -> list[Numeric]:
    """Along a static first axis, in linear work: scan the pairs, then fill in between them."""
    pairs, has_last = divmod(int(state[0].shape[0]), 2)
    firsts, seconds = ([sliced(x, 0, start, 2 * pairs, 2) for x in state] for start in (0, 1))
    odd = scan(combine, combine(*firsts, *seconds), 0)
    count = pairs - 1 + has_last
    even = combine(
        *(narrow(x, 0, 0, count) for x in odd), *(sliced(x, 0, 2, None, 2) for x in state)
    )

    def interleaved(x: Numeric, odd: Numeric, even: Numeric) -> Numeric:
        both = concat([unsqueeze(narrow(odd, 0, 0, count), 1), unsqueeze(even, 1)], 1)
        middle = reshape(both, [2 * count, *x.shape[1:]])
        return concat([narrow(x, 0, 0, 1), middle, narrow(odd, 0, count, pairs - count)], 0)

    return list(map(interleaved, state, odd, even))


def running(combine: Callable[[Numeric, Numeric], Numeric], x: Numeric, axis: int) -> Numeric:
    """`scan` of one tensor."""
    return scan(lambda earlier, later: [combine(earlier, later)], [x], axis)[0]
