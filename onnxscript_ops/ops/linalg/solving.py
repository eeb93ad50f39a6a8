"""Inverses and systems of equations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    broadcast_shape,
    conj,
    constant,
    expand,
    flatten,
    move_axis,
    permute,
    product,
    reshape,
    squeeze,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.indices import within
from onnxscript_ops.numerics.linalg import elimination, symmetric
from onnxscript_ops.numerics.linalg.stacks import COLUMNS, ROWS, Batch, identity
from onnxscript_ops.ops.linalg.factorizations import lu_factor_ex
from onnxscript_ops.registry import COMMON, NATIVE, Index, aten, call, implements


def _solved(
    algorithm: Callable[..., Numeric], a: Numeric, b: Numeric, *pivots: Tensor, left: bool = True
) -> Numeric:
    """`algorithm(a, *pivots, b)` on stacks. Unless `left`, the caller has transposed `a`."""
    if not left:
        return _solved(algorithm, a, b.mT, *pivots).mT
    n, shape = a.shape[-2], broadcast_shape(a.shape[:-2], b.shape[:-2])
    if product(a.shape[:-2]) == 1 and b.ndim > 2:  # one matrix for all: factor it once
        columns = flatten(move_axis(b, -2, 0), 1)
        x = _solved(algorithm, reshape(a, a.shape[-2:]), columns, *map(flatten, pivots))
        return move_axis(reshape(x, [n, *shape, b.shape[-1]]), 0, -2)
    batch = Batch(a, b)
    vectors = [batch.stack(unsqueeze(x, -1), rows=n) for x in pivots]
    return batch.matrix(algorithm(batch.square(a), *vectors, batch.stack(b, rows=n)))


# A graph cannot raise, whatever `check_errors` says: a singular matrix gives no finite result.
@implements(aten.linalg_inv_ex.default, compute=COMMON, complex=NATIVE)
def inv_ex(a: Numeric, check_errors: bool = False) -> tuple[Numeric, Tensor]:
    batch = Batch(a)
    a = batch.square(a)
    x, info = elimination.solve(a, identity(a, a.shape[ROWS], a.shape[COLUMNS]))
    return batch.matrix(x), batch.number(info)


@implements(aten.linalg_inv.default, aten.inverse.default, compute=COMMON, complex=NATIVE)
def inv(a: Numeric) -> Numeric:
    return inv_ex(a)[0]


def solve(a: Numeric, b: Numeric, left: bool = True) -> Numeric:
    return _solved(lambda a, b: elimination.solve(a, b)[0], a if left else a.mT, b, left=left)


def _on_vectors_too(solver: Callable[[Numeric], Numeric], a: Numeric, b: Numeric) -> Numeric:
    """Solve for vectors or for matrices, as PyTorch has decided from the traced sizes."""
    fake = call().fake_result
    rank = (fake[0] if isinstance(fake, list | tuple) else fake).ndim
    return squeeze(solver(unsqueeze(b, -1)), -1) if rank < a.ndim else solver(b)


@implements(aten.linalg_solve.default, compute=COMMON, complex=NATIVE)
def linalg_solve(a: Numeric, b: Numeric, left: bool) -> Numeric:
    return _on_vectors_too(lambda b: solve(a, b, left), a, b)


@implements(aten._linalg_solve_ex.default, compute=COMMON, complex=NATIVE)
def solve_with_factors(a: Numeric, b: Numeric, left: bool, check_errors: bool) -> Sequence[Numeric]:
    factors, pivots, info = lu_factor_ex(a)
    return (
        _on_vectors_too(lambda b: lu_solve(factors, pivots, b, left), a, b),
        factors,
        pivots,
        info,
    )


@implements(aten.linalg_solve_ex.default, compute=COMMON, complex=NATIVE)
def solve_ex(a: Numeric, b: Numeric, left: bool, check_errors: bool) -> tuple[Numeric, Tensor]:
    x, *_, info = solve_with_factors(a, b, left, check_errors)
    return x, info


@implements(aten.linalg_lu_solve.default, compute=COMMON, complex=NATIVE)
def lu_solve(
    factors: Numeric, pivots: Index, b: Numeric, left: bool = True, adjoint: bool = False
) -> Numeric:
    if not left:  # x a = b is a* x* = b*
        return conj(lu_solve(factors, pivots, conj(b.mT), True, not adjoint).mT)

    def algorithm(factors: Numeric, pivots: Tensor, b: Numeric) -> Numeric:
        return elimination.lu_solve(factors, pivots - 1, b, of_adjoint=adjoint)

    # With nothing to solve PyTorch does not look at the pivots, so they may be out of range.
    pivots = where(b.numel > 0, pivots, constant(1))
    return _solved(algorithm, factors, b, within(pivots, 1, factors.shape[-1] + 1))


@implements(aten.lu_solve.default, compute=COMMON, complex=NATIVE)
def old_lu_solve(b: Numeric, factors: Numeric, pivots: Index) -> Numeric:
    return lu_solve(factors, pivots, b)


@implements(aten.linalg_solve_triangular.default, compute=COMMON, complex=NATIVE)
def solve_triangular(
    a: Numeric, b: Numeric, upper: bool, left: bool, unitriangular: bool
) -> Numeric:
    def algorithm(a: Numeric, b: Numeric) -> Numeric:
        return elimination.substitute(a, b, upper=upper == left, unit=unitriangular)

    return _solved(algorithm, a if left else a.mT, b, left=left)


@implements(aten.triangular_solve.default, compute=COMMON, complex=NATIVE)
def triangular_solve(
    b: Numeric, a: Numeric, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Numeric, Numeric]:
    x = solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular)
    return x, expand(a, [*x.shape[:-2], *a.shape[-2:]])


@implements(aten.cholesky_solve.default, compute=COMMON, complex=NATIVE)
def cholesky_solve(b: Numeric, factor: Numeric, upper: bool) -> Numeric:
    return _solved(elimination.cholesky_solve, conj(factor.mT) if upper else factor, b)


@implements(aten.cholesky_inverse.default, compute=COMMON, complex=NATIVE)
def cholesky_inverse(factor: Numeric, upper: bool) -> Numeric:
    batch, n = Batch(factor), factor.shape[-2]
    lower = batch.square(conj(factor.mT) if upper else factor)
    inverse = batch.matrix(elimination.substitute(lower, identity(lower, n, n), upper=False))
    return matmul(conj(inverse.mT), inverse)


@implements(aten.linalg_ldl_solve.default, compute=COMMON, complex=NATIVE)
def ldl_solve(factors: Numeric, pivots: Index, b: Numeric, hermitian: bool) -> Numeric:
    return _solved(functools.partial(symmetric.ldl_solve, hermitian=hermitian), factors, b, pivots)


@implements(aten.linalg_tensorinv.default, compute=COMMON, complex=NATIVE)
def tensorinv(a: Numeric, ind: int) -> Numeric:
    n = product(a.shape[:ind])
    return reshape(inv(reshape(a, [n, n])), a.shape[ind:] + a.shape[:ind])


@implements(aten.linalg_tensorsolve.default, compute=COMMON, complex=NATIVE)
def tensorsolve(a: Numeric, b: Numeric, dims: Sequence[int] | None) -> Numeric:
    last = [axis % a.ndim for axis in dims or ()]
    a, n = permute(a, [axis for axis in range(a.ndim) if axis not in last] + last), b.numel
    return reshape(solve(reshape(a, [n, n]), reshape(b, [n, 1])), a.shape[b.ndim :])
