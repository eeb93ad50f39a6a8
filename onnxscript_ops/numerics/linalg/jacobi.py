"""Jacobi's method: eigenvalues of Hermitian matrices, and singular values (Hestenes's form).

In round `r` each row `i` is paired with row `(r - i) mod n`, and all pairs are rotated at once.
`n` rounds are a sweep, in which every two rows meet once, whether `n` is odd, even or dynamic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    abs_squared,
    arange,
    conj,
    constant,
    full,
    loop,
    op,
    pad,
    real_part,
    reduce_any,
    reshape,
    take,
    where,
)
from onnxscript_ops.numerics.linalg import householder
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Step,
    adjoint,
    diagonal,
    entries,
    identity,
    length,
    magnitude,
    mirrored,
    nonzero,
    normalized,
    repeat,
    rows_at,
    shaped,
    spoiled,
    total,
    transposed,
)
from onnxscript_ops.numerics.ordering import sort

#: A matrix that still changes after so many sweeps gives NaN.
MOST_SWEEPS = 60


class _Rotation:
    """The plane rotations that make each 2 x 2 block of a Hermitian matrix `g` diagonal."""

    def __init__(self, partner: Tensor, own: Tensor, shared: Numeric) -> None:
        """`own` holds `g[i, i]`, and `shared` holds `g[i, partner[i]]`."""
        self.partner, eps = partner, torch.finfo(own.dtype).eps
        n = partner.shape[0]
        side = reshape(op.Sign((partner - arange(n)).to(own.dtype)), [1, n, 1, 1])
        # Both rows of a pair must see the very same number, or the rotation is not unitary.
        coupling = (shared + conj(self._across(shared))) * abs(side)
        size = op.Sqrt(abs(own)) + eps**1.5  # rows of mere rounding noise must settle too
        self.error = magnitude(coupling) / (size * self._across(size))

        gap = own - self._across(own)
        scale = abs(gap) + magnitude(coupling)
        gap, coupling = gap / scale, coupling / scale
        root = op.Sqrt(gap * gap + abs_squared(coupling))
        tangent = coupling / (gap + op.Sign(where(gap == 0, side, gap)) * root)
        tangent = where(self.error > eps, tangent, 0)
        secant = op.Sqrt(1 + abs_squared(tangent))
        self.sine = tangent / secant
        # A cosine that rounds to 1 would lengthen the rows a little in every round.
        self.versine = abs_squared(tangent) / (secant * (1 + secant))

    def _across(self, x: Numeric) -> Numeric:
        return take(x, self.partner, ROWS)

    def __call__(self, a: Numeric) -> Numeric:
        return a + (self._across(a) * self.sine - a * self.versine)


def _sweep_until_settled(
    a: Numeric,
    turn: Callable[[Numeric, Tensor], tuple[Numeric, _Rotation]],
    vectors: bool,
    tidy: Callable[[Numeric], Numeric] = lambda a: a,
) -> tuple[Numeric, Numeric, Tensor]:
    """The last `a`, the product of the rotations if `vectors`, and which did not settle."""
    n, real = a.shape[ROWS], a.dtype.to_real()
    tolerance = op.Sqrt(constant(a.shape[COLUMNS], real)) * (4 * torch.finfo(real).eps)

    def one_round(r: Step, moving: Tensor, a: Numeric, *basis: Numeric) -> Sequence[Numeric]:
        a, rotation = turn(a, (r + 1 + n - arange(n)) % n)
        return moving | (rotation.error > tolerance), a, *map(rotation, basis)

    def sweep(_: Tensor, moving: Tensor, a: Numeric, *basis: Numeric) -> Sequence[Numeric]:
        still = full(moving.shape, False, torch.bool)
        return repeat(1 if n == 2 else n, one_round, [still, tidy(a), *basis])

    state = [full(shaped(a, n, 1), True, torch.bool), a] + [identity(a, n, n)] * vectors
    if 0 not in a.shape:
        state = loop(MOST_SWEEPS, sweep, state, proceed=lambda moving, *_: reduce_any(moving))
        unsettled = reduce_any(state[0], ROWS, keepdim=True)
    else:
        unsettled = constant(False)
    return state[1], state[2] if vectors else None, unsettled


def eigh(a: Numeric, vectors: bool = True) -> tuple[Tensor, Numeric]:
    """Ascending eigenvalues, and eigenvectors as columns, from the lower triangle."""
    a, scale, broken = normalized(mirrored(a))

    def turn(a: Numeric, partner: Tensor) -> tuple[Numeric, _Rotation]:
        shared = entries(a, arange(a.shape[ROWS]), partner)
        rotation = _Rotation(partner, diagonal(real_part(a)), shared)
        return rotation(adjoint(rotation(a))), rotation

    a, basis, unsettled = _sweep_until_settled(a, turn, vectors, lambda a: (a + adjoint(a)) * 0.5)
    values, order = sort(diagonal(real_part(a)), ROWS, False)
    failed = broken | unsettled
    basis = spoiled(adjoint(rows_at(basis, order)), failed) if vectors else None
    return spoiled(values * scale, failed), basis


def orthogonalize_rows(a: Numeric, vectors: bool) -> tuple[Tensor, Numeric, Numeric]:
    """`a = basis* diag(values) rows`, with descending values, for `a` no taller than wide.

    `basis` is unitary. `rows` are orthonormal, except where a value is zero or rounding noise.
    """
    a, scale, broken = normalized(a)

    def turn(a: Numeric, partner: Tensor) -> tuple[Numeric, _Rotation]:
        shared = total(a * conj(take(a, partner, ROWS)), COLUMNS)
        rotation = _Rotation(partner, total(abs_squared(a), COLUMNS), shared)
        return rotation(a), rotation

    a, basis, unsettled = _sweep_until_settled(a, turn, vectors)
    values, order = sort(length(a, COLUMNS), ROWS, True)
    failed = broken | unsettled
    rows = spoiled(rows_at(a, order) / nonzero(values), failed)
    basis = spoiled(rows_at(basis, order), failed) if vectors else None
    return spoiled(values * scale, failed), basis, rows


def completed(rows: Numeric, count: Dim) -> Numeric:
    """`count` orthonormal rows, which begin with those of `rows` that are so already."""
    k, n = rows.shape[1:3]
    v, tau, r = householder.qr(transposed(rows))
    signs = where(diagonal(real_part(r)) < 0, -1, constant(1, r.dtype.to_real()))
    q = householder.q_times(v, tau, identity(rows, n, count))
    return transposed(q) * pad(signs, {ROWS: (0, count - k)}, 1)
