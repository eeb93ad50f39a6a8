"""Stacks of matrices, and the steps that every algorithm on them shares.

A stack has the axes [before, rows, columns, after], and its batch lies on just one of the outer
two. Small matrices have it last, so that each node works on long runs of memory; large ones have it
first. An algorithm is written once for both. Vectors are stacks of one column, and numbers stacks
of 1 x 1 matrices, so that they broadcast as they do on paper.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    abs_squared,
    arange,
    broadcast_shape,
    concat,
    conj,
    convert,
    expand,
    flatten,
    flip,
    full,
    loop,
    narrow,
    op,
    partwise,
    product,
    reduce_max,
    reduce_min,
    reduce_sum,
    reshape,
    take,
    take_along,
    transpose,
    unsqueeze,
    where,
)

ROWS, COLUMNS = 1, 2
#: The most steps that are written out one after another, with no Loop.
UNROLLED = 4
_LARGEST_WITH_BATCH_LAST = 16

#: The number of a step: a Python int where it is unrolled, else a tensor of rank 0.
Step: TypeAlias = Any


class Batch:
    """The common leading axes of some matrices: turns them into stacks, and back."""

    def __init__(self, *matrices: Numeric) -> None:
        self.shape = broadcast_shape(*(x.shape[:-2] for x in matrices))
        sizes = [n for x in matrices for n in x.shape[-2:]]
        self._last = all(isinstance(n, int) and n <= _LARGEST_WITH_BATCH_LAST for n in sizes)

    def stack(self, x: Numeric, rows: Dim | None = None, columns: Dim | None = None) -> Numeric:
        """`x` as a stack. `rows` and `columns` rename dynamic sizes, to show which are equal."""
        m, n = x.shape[-2] if rows is None else rows, x.shape[-1] if columns is None else columns
        x, count = expand(x, [*self.shape, *x.shape[-2:]]), product(self.shape)
        if self._last:
            return reshape(transpose(reshape(x, [count, m * n]), 0, 1), [1, m, n, count])
        return reshape(x, [count, m, n, 1])

    def square(self, x: Numeric) -> Numeric:
        return self.stack(x, columns=x.shape[-2])

    def matrix(self, x: Numeric) -> Numeric:
        return self._unstack(x, x.shape[1:3])

    def vector(self, x: Numeric) -> Numeric:
        return self._unstack(x, [x.shape[ROWS] * x.shape[COLUMNS]])

    def number(self, x: Numeric) -> Numeric:
        return self._unstack(x, [])

    def _unstack(self, x: Numeric, sizes: Sequence[Dim]) -> Numeric:
        shape = [*self.shape, *sizes]
        if 0 in shape:
            return full(shape, 0, x.dtype)
        if self._last:
            x = transpose(reshape(x, [product(sizes), product(self.shape)]), 0, 1)
        return reshape(x, shape)


def shaped(like: Numeric, rows: Dim, columns: Dim) -> list[Dim]:
    return [like.shape[0], rows, columns, like.shape[3]]


def row_numbers(count: Dim) -> Tensor:
    return reshape(arange(count), [1, count, 1, 1])


def column_numbers(count: Dim) -> Tensor:
    return reshape(arange(count), [1, 1, count, 1])


def identity(like: Numeric, rows: Dim, columns: Dim) -> Numeric:
    ones = convert(row_numbers(rows) == column_numbers(columns), like.dtype)
    return expand(ones, shaped(like, rows, columns))


def below_diagonal(a: Numeric) -> Tensor:
    return row_numbers(a.shape[ROWS]) > column_numbers(a.shape[COLUMNS])


def on_diagonal(a: Numeric) -> Tensor:
    return row_numbers(a.shape[ROWS]) == column_numbers(a.shape[COLUMNS])


def unit_lower(a: Numeric) -> Numeric:
    """What a packed factorization keeps below its diagonal, with the ones that it implies."""
    return where(on_diagonal(a), 1, where(below_diagonal(a), a, 0))


def transposed(a: Numeric) -> Numeric:
    return transpose(a, ROWS, COLUMNS)


def adjoint(a: Numeric) -> Numeric:
    return conj(transposed(a))


def mirrored(a: Numeric, hermitian: bool = True) -> Numeric:
    """The symmetric or Hermitian matrix that has the lower triangle of `a`."""
    if hermitian and isinstance(a, Complex):
        below = where(below_diagonal(a), a.imag, 0)
        return Complex(mirrored(a.real), below - transposed(below))
    return where(below_diagonal(a), a, transposed(a))


def _line(a: Numeric, axis: int, k: Step) -> Numeric:
    return narrow(a, axis, k, 1) if isinstance(k, int) else take(a, reshape(k, [1]), axis)


def row(a: Numeric, k: Step) -> Numeric:
    return _line(a, ROWS, k)


def column(a: Numeric, k: Step) -> Numeric:
    return _line(a, COLUMNS, k)


def entries(a: Numeric, rows: Tensor, columns: Tensor) -> Numeric:
    """The vector of `a[rows[i], columns[i]]`, at the same places in every matrix."""
    m, n = a.shape[1:3]
    return take(reshape(a, shaped(a, m * n, 1)), rows * n + columns, ROWS)


def diagonal(a: Numeric, length: Dim | None = None) -> Numeric:
    numbers = arange(a.shape[ROWS] if length is None else length)
    return entries(a, numbers, numbers)


def rows_at(a: Numeric, index: Tensor) -> Numeric:
    """The rows that a vector names, which may be others in each matrix."""
    count, m, n, after = a.shape
    shape = shaped(a, index.shape[ROWS], n)
    if after != 1 or n == 1:
        return take_along(a, expand(index, shape), ROWS)
    if count == 1:
        return take(a, flatten(index), ROWS)
    starts = reshape(arange(count) * m, [count, 1, 1, 1])
    return reshape(take(reshape(a, [count * m, n]), starts + index, 0), shape)


def transposition(count: Dim, i: Step, j: Tensor) -> Tensor:
    """The order of rows in which the `i`th and the `j`th have changed places."""
    rows = row_numbers(count)
    return where(rows == i, j, where(rows == j, i, rows))


@partwise
def _without_last_axis(a: Numeric) -> Numeric:
    """Squeeze the last axis. The stock optimizer would wrongly drop a Reshape before a MatMul."""
    return op.Squeeze(a, [3], shape=a.shape[:3])


def times(a: Numeric, b: Numeric) -> Numeric:
    """The matrix product. MatMul is slow on many small matrices, and wants the batch first."""
    if a.shape[3] == 1 and b.shape[3] == 1:
        return unsqueeze(_without_last_axis(a) @ _without_last_axis(b), 3)
    return reduce_sum(unsqueeze(a, 3) * unsqueeze(b, 1), 2)


@partwise
def total(a: Numeric, *axes: int) -> Numeric:
    """The sum, with its axes kept. With the batch first, a product with ones is the faster way."""
    if a.shape[3] != 1 or 0 in a.shape:
        return reduce_sum(a, axes, keepdim=True)
    a = _without_last_axis(a)
    if COLUMNS in axes:
        a = a @ full([a.shape[COLUMNS], 1], 1, a.dtype)
    if ROWS in axes:
        a = full([1, a.shape[ROWS]], 1, a.dtype) @ a
    return unsqueeze(a, 3)


def magnitude(a: Numeric) -> Tensor:
    """|re| + |im|: within a factor of √2 of the modulus, and what LAPACK chooses pivots by."""
    return abs(a.real) + abs(a.imag) if isinstance(a, Complex) else abs(a)


def length(a: Numeric, axis: int) -> Tensor:
    """The Euclidean norm, of numbers that are scaled so that their squares are in range."""
    return op.Sqrt(total(abs_squared(a), axis))


def largest_at(vector: Tensor) -> Tensor:
    """The first row that holds the largest element."""
    return op.ArgMax(vector, axis=ROWS, keepdims=1, shape=shaped(vector, 1, 1))


def nonzero(a: Numeric) -> Numeric:
    """`a` with each 0 replaced by 1: a divisor for numerators that vanish with it."""
    return where(magnitude(a) == 0, 1, a)


def first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first true element of a vector, counted from 1, or else 0."""
    beyond = failed.shape[ROWS] + 1
    numbers = where(failed, row_numbers(failed.shape[ROWS]) + 1, beyond).to(torch.int32)
    first = reduce_min(numbers, ROWS, keepdim=True)
    return where(first < beyond, first, 0)


def spoiled(a: Numeric, failed: Tensor) -> Numeric:
    """`a` with NaN for each matrix at which PyTorch would raise."""
    return where(failed, complex(torch.nan, torch.nan) if isinstance(a, Complex) else torch.nan, a)


def normalized(a: Numeric) -> tuple[Numeric, Tensor, Tensor]:
    """Matrices whose largest entry is near 1, the powers of 2 taken out, and which are not finite.

    Those that are not finite become zero, so that an iteration on them ends at once.
    """
    broken = op.IsNaN(total(magnitude(a * 0), ROWS, COLUMNS))
    a = where(broken, 0, a)
    tiny = 4 * torch.finfo(a.dtype).tiny  # a GPU takes a subnormal scale for 0
    largest = op.Max(reduce_max(magnitude(a * 0.5), [ROWS, COLUMNS], keepdim=True), tiny)
    scale = 2.0 ** op.Floor(op.Log(largest) * 1.4426950408889634 - 0.5)
    return a / scale, scale, broken


def repeat(
    count: Dim,
    body: Callable[..., Sequence[Numeric]],
    state: Sequence[Numeric],
    *,
    backwards: bool = False,
) -> list[Numeric]:
    """`state = body(k, *state)` for each `k` below `count`.

    The body may return vectors beyond the state. Each becomes row `k` of a matrix, and these
    follow the state in the result.
    """
    kept = len(state)
    shapes: list[list[Dim]] = []

    def step(number: Step, *state: Numeric) -> list[Numeric]:
        results = body(count - 1 - number if backwards else number, *state)
        shapes[:] = [shaped(x, 1, x.shape[ROWS] * x.shape[COLUMNS]) for x in results[kept:]]
        return [*results[:kept], *map(reshape, results[kept:], shapes)]

    if isinstance(count, int) and 0 < count <= UNROLLED:
        history = []
        for number in range(count):
            results = step(number, *state)
            state = results[:kept]
            history.append(results[kept:])
        return [*state, *(concat(x[::-1] if backwards else x, ROWS) for x in zip(*history))]

    results = loop(count, step, state)
    matrices = []
    for x, (before, _, width, after) in zip(results[kept:], shapes):
        if count == 0:
            matrices.append(full([before, 0, width, after], 0, x.dtype))
            continue
        x = reshape(flip(x, [0]) if backwards else x, [count, before, width, after])
        matrices.append(transpose(x, 0, ROWS))
    return [*(state if count == 0 else results[:kept]), *matrices]
