"""Gaussian elimination: triangular solves, LU and Cholesky.

A graph cannot write in place, so rows are never moved and finished parts are never masked. Each
step subtracts one outer product from the whole matrix, and hands out the row or column that it
finished; what the product does to finished parts is not read again.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    concat,
    expand,
    item,
    narrow,
    op,
    pad,
    real_part,
    size_min,
    where,
)
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Step,
    adjoint,
    below_diagonal,
    column,
    diagonal,
    first_failure,
    largest_at,
    magnitude,
    nonzero,
    on_diagonal,
    repeat,
    row,
    row_numbers,
    rows_at,
    shaped,
    spoiled,
    transposed,
    transposition,
)


def substitute(a: Numeric, b: Numeric, *, upper: bool, unit: bool = False) -> Numeric:
    """Solve `a x = b`, reading one triangle of `a`, and not its diagonal if that is `unit`."""

    def step(k: Step, b: Numeric) -> Sequence[Numeric]:
        coefficients = column(a, k)
        x = row(b, k) if unit else row(b, k) / row(coefficients, k)
        return b - coefficients * x, x

    return repeat(a.shape[ROWS], step, [b], backwards=upper)[1]


def solve(a: Numeric, b: Numeric) -> tuple[Numeric, Tensor]:
    """`x` with `a x = b`, by partial pivoting, and `info`. A zero pivot leaves no row finite."""
    n = a.shape[ROWS]

    def step(k: Step, system: Numeric) -> Sequence[Numeric]:
        # A row that has been a pivot is exactly zero, so it is not chosen again.
        candidates = column(system, k)
        chosen = largest_at(magnitude(candidates))
        pivot_row = rows_at(system, chosen)
        multipliers = candidates / column(pivot_row, k)
        if isinstance(multipliers, Complex):  # whose z / z may miss 1
            multipliers = where(row_numbers(n) == chosen, 1, multipliers)
        return system - multipliers * pivot_row, pivot_row

    _, reduced = repeat(n, step, [concat([a, b], COLUMNS)])
    x = substitute(reduced, narrow(reduced, COLUMNS, n, b.shape[COLUMNS]), upper=True)
    return x, first_failure(magnitude(diagonal(reduced)) == 0)


def lu(a: Numeric, pivot: bool = True) -> tuple[Numeric, Tensor, Tensor]:
    """LAPACK's `getrf`: both factors in one matrix, the pivots counted from 0, and `info`."""
    m, n = a.shape[1:3]
    steps = size_min(m, n)

    def step(k: Step, a: Numeric, order: Tensor) -> Sequence[Numeric]:
        candidates = column(a, k)
        if pivot:
            unused = narrow(rows_at(magnitude(candidates), order), ROWS, item(k), m - item(k))
            place = largest_at(unused) + k
            order = rows_at(order, transposition(m, k, place))
        else:
            place = row(order, k)
        chosen = row(order, k)
        pivot_row = rows_at(a, chosen)
        multipliers = where(row_numbers(m) == chosen, 1, candidates / nonzero(column(pivot_row, k)))
        return a - multipliers * pivot_row, order, multipliers, pivot_row, place

    _, order, lower, upper, pivots = repeat(steps, step, [a, _unmoved(a, m)])
    info = first_failure(magnitude(diagonal(upper)) == 0)
    return packed(rows_at(transposed(lower), order), upper), pivots, info


def packed(lower: Numeric, upper: Numeric) -> Numeric:
    """What lies below the diagonal of an m x k matrix, with the rest from a k x n one."""
    (m, k), n = lower.shape[1:3], upper.shape[COLUMNS]
    lower = pad(lower, {COLUMNS: (0, n - k)})
    return where(below_diagonal(lower), lower, pad(upper, {ROWS: (0, m - k)}))


def _unmoved(like: Numeric, count: Dim) -> Tensor:
    return expand(row_numbers(count), shaped(like, count, 1))


def row_order(pivots: Tensor, count: Dim, *, inverse: bool = False) -> Tensor:
    """The order in which a series of interchanges leaves `count` rows."""

    def step(k: Step, order: Tensor) -> Sequence[Tensor]:
        return [rows_at(order, transposition(count, k, row(pivots, k)))]

    return repeat(pivots.shape[ROWS], step, [_unmoved(pivots, count)], backwards=inverse)[0]


def lu_solve(factors: Numeric, pivots: Tensor, b: Numeric, *, of_adjoint: bool = False) -> Numeric:
    order = row_order(pivots, b.shape[ROWS], inverse=of_adjoint)
    if of_adjoint:
        y = substitute(adjoint(factors), b, upper=False)
        return rows_at(substitute(adjoint(factors), y, upper=True, unit=True), order)
    y = substitute(factors, rows_at(b, order), upper=False, unit=True)
    return substitute(factors, y, upper=True)


def cholesky(a: Numeric) -> tuple[Numeric, Tensor]:
    """The lower factor, from the lower triangle, and `info`. It is NaN unless `a` is definite."""

    def step(k: Step, a: Numeric) -> Sequence[Numeric]:
        root = op.Sqrt(real_part(row(column(a, k), k)))
        finished = column(a, k) / root
        return a - finished * adjoint(finished), finished, root

    _, columns, roots = repeat(a.shape[ROWS], step, [a])
    lower = where(below_diagonal(a), transposed(columns), where(on_diagonal(a), roots, 0))
    info = first_failure(~(roots > 0))
    return spoiled(lower, info > 0), info


def cholesky_solve(lower: Numeric, b: Numeric) -> Numeric:
    return substitute(adjoint(lower), substitute(lower, b, upper=False), upper=True)
