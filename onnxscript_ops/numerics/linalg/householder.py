"""Householder reflectors `I - tau v v*`, with LAPACK's signs, and the QR factorization."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import (
    Complex,
    Numeric,
    Tensor,
    abs_squared,
    conj,
    op,
    real_part,
    size_min,
    where,
)
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Step,
    below_diagonal,
    column,
    magnitude,
    nonzero,
    on_diagonal,
    repeat,
    row,
    row_numbers,
    total,
    transposed,
)


def reflector(x: Numeric, k: Step) -> tuple[Numeric, Numeric, Tensor]:
    """LAPACK's `larfg`: `v`, `tau`, and the real number that is left of `x[k:]`."""
    rows = row_numbers(x.shape[ROWS])
    head, tail = row(x, k), where(rows > k, x, 0)
    excess = total(magnitude(tail), ROWS)
    if isinstance(head, Complex):
        excess = excess + abs(head.imag)
    scale = nonzero(excess + abs(real_part(head)))  # keeps the squares in range
    alpha, tail = head / scale, tail / scale
    norm = op.Sqrt(abs_squared(alpha) + total(abs_squared(tail), ROWS))
    beta, needless = where(real_part(alpha) < 0, norm, -norm), excess == 0
    v = where(rows == k, 1, tail / where(needless, 1, alpha - beta))
    return v, where(needless, 0, 1 - alpha / beta), where(needless, real_part(head), beta * scale)


def reflect(a: Numeric, v: Numeric, tau: Numeric) -> Numeric:
    return a - tau * v * total(conj(v) * a, ROWS)


def qr(a: Numeric) -> tuple[Numeric, Numeric, Numeric]:
    """The reflectors' `v` as columns, their `tau`, and `R`: min(m, n) of each."""

    def step(k: Step, a: Numeric) -> Sequence[Numeric]:
        v, tau, beta = reflector(column(a, k), k)
        a = reflect(a, v, conj(tau))
        return a, v, tau, beta, row(a, k)

    _, v, tau, beta, r = repeat(size_min(a.shape[ROWS], a.shape[COLUMNS]), step, [a])
    return transposed(v), tau, where(below_diagonal(r), 0, where(on_diagonal(r), beta, r))


def q_times(v: Numeric, tau: Numeric, b: Numeric, *, adjoint: bool = False) -> Numeric:
    """`Q b` or `Q* b`, where `Q` is the product of the reflectors."""
    tau = conj(tau) if adjoint else tau

    def step(k: Step, b: Numeric) -> Sequence[Numeric]:
        return [reflect(b, column(v, k), row(tau, k))]

    return repeat(tau.shape[ROWS], step, [b], backwards=not adjoint)[0]
