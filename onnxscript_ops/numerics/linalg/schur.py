"""Eigenvalues and eigenvectors of general matrices, by the shifted QR algorithm on complex ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Complex,
    Numeric,
    Tensor,
    abs_squared,
    concat,
    conj,
    convert,
    full,
    loop,
    narrow,
    op,
    reduce_any,
    reduce_max,
    size_max,
    take_along,
    where,
)
from onnxscript_ops.numerics.elementary import complex_sqrt
from onnxscript_ops.numerics.linalg import householder
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Step,
    adjoint,
    below_diagonal,
    column,
    column_numbers,
    diagonal,
    identity,
    length,
    magnitude,
    nonzero,
    normalized,
    on_diagonal,
    repeat,
    row,
    row_numbers,
    rows_at,
    shaped,
    spoiled,
    times,
    total,
    transposed,
)
from onnxscript_ops.numerics.ordering import argmax, argmin

#: A matrix that needs more steps than this for one eigenvalue gives NaN.
MOST_STEPS = 100
_BALANCING_PASSES = 8


def eig(a: Numeric) -> tuple[Complex, Complex]:
    """Eigenvalues in no particular order, and eigenvectors of length 1 as columns, for n > 0."""
    a, scale, broken = normalized(a)
    a, weights = _balanced(a)
    a, rescale, _ = normalized(a)
    h, basis = (convert(x, a.dtype.to_complex()) for x in _hessenberg(a))
    t, basis = _triangular(h, basis)
    left_over = total(where(below_diagonal(t), magnitude(t), 0), ROWS, COLUMNS)
    failed = broken | (left_over > 0)
    values = diagonal(t)
    vectors = _standardized(times(basis, _eigenvectors_of_triangle(t)) * weights)
    if not isinstance(a, Complex):
        values = _in_conjugate_pairs(values)
    return spoiled(values * rescale * scale, failed), spoiled(vectors, failed)


def _balanced(a: Numeric) -> tuple[Numeric, Tensor]:
    """`a[i, j] * w[j] / w[i]` and `w`, with each row about as long as its column (Osborne)."""

    def step(_: Tensor, a: Numeric, weights: Tensor) -> Sequence[Numeric]:
        sizes = magnitude(a)
        across, down = total(sizes, COLUMNS), transposed(total(sizes, ROWS))
        # All rows move at once, so each goes only half of its own way.
        exponent = op.Round((op.Log(across) - op.Log(down)) * (0.25 / math.log(2)))
        factor = 2.0 ** where((across > 0) & (down > 0), exponent, 0)
        return a / factor * transposed(factor), weights * factor

    ones = full(shaped(a, a.shape[ROWS], 1), 1, a.dtype.to_real())
    a, weights = loop(_BALANCING_PASSES, step, [a, ones])
    return a, weights


def _hessenberg(a: Numeric) -> tuple[Numeric, Numeric]:
    """`h` with zeros below its subdiagonal, and a unitary `basis`: `a = basis h basis*`."""
    n = a.shape[ROWS]

    def step(k: Step, a: Numeric, inverse: Numeric) -> Sequence[Numeric]:
        v, tau, _ = householder.reflector(column(a, k), k + 1)
        a = adjoint(
            householder.reflect(adjoint(householder.reflect(a, v, conj(tau))), v, conj(tau))
        )
        return a, householder.reflect(inverse, v, conj(tau))

    a, inverse = repeat(size_max(n - 2, 0), step, [a, identity(a, n, n)])
    return where(row_numbers(n) > column_numbers(n) + 1, 0, a), adjoint(inverse)


def _deflated(h: Complex) -> Complex:
    """`h` with zeros for what is negligible below the diagonal."""
    eps, n = torch.finfo(h.dtype).eps, h.shape[ROWS]
    sizes = magnitude(diagonal(h))
    small = magnitude(h) <= eps * (sizes + transposed(sizes) + eps)
    return where(below_diagonal(h) & (small | (row_numbers(n) > column_numbers(n) + 1)), 0, h)


def _shift(h: Complex, last: Tensor, attempt: Tensor) -> Complex:
    """Wilkinson's shift: the eigenvalue of the 2 x 2 block at `last` nearer to its corner."""
    (p, q), (r, s) = ((column(row(h, i), j) for j in (last - 1, last)) for i in (last - 1, last))
    half = (p - s) * 0.5
    root = complex_sqrt(half * half + q * r)
    root = where((conj(half) * root).real < 0, -root, root)
    # Now and then another shift, since some matrices, such as permutations, cycle under this one.
    return where(
        attempt % 10 == 9, s + magnitude(r) * (0.75 + 0.5j), s - q * r / nonzero(half + root)
    )


def _givens_qr(h: Complex) -> tuple[Complex, Complex]:
    """The QR factorization of a Hessenberg matrix, in which each step touches only two rows."""
    n = h.shape[ROWS]
    system = concat([h, identity(h, n, n)], COLUMNS)

    def step(k: Step, above: Complex) -> Sequence[Numeric]:
        below = row(system, k + 1)
        x, y = column(above, k), column(below, k)
        x = where(magnitude(y) == 0, 1, x)
        radius = op.Sqrt(abs_squared(x) + abs_squared(y))
        cosine, sine = x / radius, y / radius
        return cosine * below - sine * above, conj(cosine) * above + conj(sine) * below

    last, others = repeat(n - 1, step, [row(system, 0)])
    system = concat([others, last], ROWS)
    r, inverse = (narrow(system, COLUMNS, start, n) for start in (0, n))
    return adjoint(inverse), where(below_diagonal(r), 0, r)


def _triangular(h: Complex, basis: Complex) -> tuple[Complex, Complex]:
    """The Schur form. Eigenvalues split off from the last row up."""
    n = h.shape[ROWS]

    def split_off(done: Tensor, h: Complex, basis: Complex) -> Sequence[Numeric]:
        last = n - 1 - done

        def attached(h: Complex) -> Tensor:
            return magnitude(column(row(h, last), last - 1)) > 0

        def step(attempt: Tensor, h: Complex, basis: Complex) -> Sequence[Numeric]:
            unit = identity(h, n, n)
            active = attached(h) & (row_numbers(n) <= last) & (column_numbers(n) <= last)
            shift = _shift(h, last, attempt)
            q, r = _givens_qr(where(active, where(on_diagonal(h), h - shift, h), unit))
            # As `r q`, the subdiagonal shrinks to nothing; as `q* h q` it stalls at rounding noise.
            block = times(r, q)
            block = where(on_diagonal(h), block + shift, block)
            return _deflated(where(active, block, times(adjoint(q), h))), times(basis, q)

        return loop(MOST_STEPS, step, [h, basis], proceed=lambda h, _: reduce_any(attached(h)))

    if n == 1:
        return h, basis
    h, basis = loop(size_max(n - 1, 0), split_off, [_deflated(h), basis])
    return h, basis


def _eigenvectors_of_triangle(t: Complex) -> Complex:
    n, values, eps = t.shape[ROWS], transposed(diagonal(t)), torch.finfo(t.dtype).eps
    closest = eps * (magnitude(values) + eps)

    def step(k: Step, x: Complex) -> Sequence[Numeric]:
        gap = values - column(values, k)
        found = times(row(t, k), x) / where(magnitude(gap) < closest, closest, gap)
        x = where((row_numbers(n) == k) & (column_numbers(n) > k), found, x)
        return [x / reduce_max(magnitude(x), ROWS, keepdim=True)]

    return repeat(n, step, [identity(t, n, n)], backwards=True)[0]


def _standardized(vectors: Complex) -> Complex:
    """Complex columns as LAPACK leaves them: of length 1, with the largest entry real."""
    vectors = vectors / take_along(vectors, argmax(magnitude(vectors), ROWS, True), ROWS)
    return vectors / length(vectors, ROWS)


def _in_conjugate_pairs(values: Complex) -> Complex:
    """The eigenvalues of a real matrix, made exactly real or exactly conjugate pairs again."""
    n, distances = values.shape[ROWS], abs_squared(values - adjoint(values))
    twin = transposed(argmin(distances, ROWS, True))
    mutual = rows_at(twin, twin) == row_numbers(n)
    values = where(mutual, (values + conj(rows_at(values, twin))) * 0.5, values)
    noise = torch.finfo(values.dtype).eps * reduce_max(magnitude(values), ROWS, keepdim=True) * n
    return Complex(values.real, where(abs(values.imag) <= noise, 0, values.imag))
