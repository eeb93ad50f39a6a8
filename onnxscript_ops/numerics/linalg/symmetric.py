"""`L D L^T` of symmetric and Hermitian matrices that need not be definite (Bunch and Kaufman).

The storage is that of LAPACK's `sytrf` for a lower triangle. Pivots count from 1; a pair of
negative ones marks a 2 x 2 block of `D`. An interchange does not move the columns before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    arange,
    conj,
    constant,
    convert,
    full,
    op,
    real_part,
    reduce_max,
    where,
)
from onnxscript_ops.numerics.linalg.stacks import (
    ROWS,
    Step,
    column,
    diagonal,
    entries,
    first_failure,
    largest_at,
    magnitude,
    mirrored,
    nonzero,
    repeat,
    row,
    row_numbers,
    rows_at,
    shaped,
    total,
    transposed,
    transposition,
)

#: The threshold that bounds the growth of the entries best.
_ALPHA = (1 + 17**0.5) / 8


def _mirror(hermitian: bool) -> Callable[[Numeric], Numeric]:
    """What an entry becomes across the diagonal."""
    return conj if hermitian else lambda x: x


def _choose_pivot(a: Numeric, k: Step, idle: Tensor) -> tuple[Tensor, Tensor]:
    """The row to bring forward, and whether it makes a 2 x 2 block with row `k`."""
    rows = row_numbers(a.shape[ROWS])
    sizes = magnitude(column(a, k))
    below = where(rows > k, sizes, 0)
    rival = largest_at(below)
    own, column_max = row(sizes, k), rows_at(below, rival)
    rival_sizes = transposed(magnitude(rows_at(a, rival)))
    row_max = reduce_max(where((rows >= k) & (rows != rival), rival_sizes, 0), ROWS, keepdim=True)
    moves = (own < _ALPHA * column_max) & (own < _ALPHA * column_max * (column_max / row_max))
    moves = moves & ~idle
    return where(moves, rival, k), moves & (rows_at(rival_sizes, rival) < _ALPHA * row_max)


def _solve_block(
    own: Numeric, other: Numeric, across: Numeric, back: Numeric, x: Numeric, y: Numeric
) -> Numeric:
    """The first unknown of `[[own, across], [back, other]] z = [x, y]`, where `across` is large."""
    ratio = other / across
    return (ratio * x - y) / (ratio * own - back)


def ldl(a: Numeric, hermitian: bool) -> tuple[Numeric, Tensor, Tensor]:
    """The factors, the pivots and `info`."""
    n, mirror = a.shape[ROWS], _mirror(hermitian)
    rows, last = row_numbers(n), constant(n - 1)

    def on_diagonal(x: Numeric) -> Numeric:
        return convert(real_part(x), x.dtype) if hermitian else x

    def step(k: Step, a: Numeric, waiting: Numeric, previous: Tensor) -> Sequence[Numeric]:
        """One step.

        `previous` is negative if the last began a block, and left `waiting` for this.
        """
        idle, following = previous < 0, op.Min(last, k + 1)
        place, block = _choose_pivot(a, k, idle)
        order = transposition(n, block.to(torch.int64) + k, place)
        a = transposed(rows_at(transposed(rows_at(a, order)), order))
        u, w = column(a, k), column(a, following)
        p, q, r = on_diagonal(row(u, k)), row(u, following), on_diagonal(row(w, following))

        first = where(block, _solve_block(p, r, q, mirror(q), u, w), u / nonzero(p))
        first = where((rows > block.to(torch.int64) + k) & ~idle, first, 0)
        second = where(block & (rows > k + 1), _solve_block(r, p, mirror(q), q, w, u), 0)
        a = a - first * mirror(transposed(u)) - second * mirror(transposed(w))

        finished = where(rows == k, p, where(block & (rows == k + 1), q, first))
        pivot = where(block, -1 - place, place + 1)
        singular = ~(idle | block | (magnitude(p) > 0))
        state = a, where(rows == k + 1, r, second), pivot
        return *state, where(idle, waiting, finished), where(idle, previous, pivot), singular

    waiting, previous = full(shaped(a, n, 1), 0, a.dtype), full(shaped(a, 1, 1), 0, torch.int64)
    *_, columns, pivots, singular = repeat(n, step, [mirrored(a, hermitian), waiting, previous])
    return transposed(columns), pivots, first_failure(singular)


def ldl_solve(factors: Numeric, pivots: Tensor, b: Numeric, hermitian: bool) -> Numeric:
    n, mirror = factors.shape[ROWS], _mirror(hermitian)
    rows, in_block = row_numbers(n), pivots < 0
    opens = in_block & (op.CumSum(in_block.to(torch.int64), ROWS) % 2 == 1)
    closes = in_block & ~opens
    moved = rows + opens.to(torch.int64)
    places = where(closes, rows, abs(pivots) - 1)
    lower = where(rows > transposed(moved), factors, 0)

    def interchanged(b: Numeric, k: Step) -> Numeric:
        return rows_at(b, transposition(n, row(moved, k), row(places, k)))

    def forward(k: Step, b: Numeric) -> Sequence[Numeric]:
        b = interchanged(b, k)
        return [b - column(lower, k) * row(b, k)]

    def backward(k: Step, b: Numeric) -> Sequence[Numeric]:
        return [interchanged(b - where(rows == k, total(mirror(column(lower, k)) * b, ROWS), 0), k)]

    (b,) = repeat(n, forward, [b])
    partner, d = moved - closes.to(torch.int64), diagonal(factors)
    under = entries(factors, op.Min(arange(n) + 1, n - 1), arange(n))
    across = where(opens, mirror(under), rows_at(under, partner))
    paired = _solve_block(d, rows_at(d, partner), across, mirror(across), b, rows_at(b, partner))
    return repeat(n, backward, [where(in_block, paired, b / d)], backwards=True)[0]
