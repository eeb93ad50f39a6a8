"""Eigenvalues and singular values, and what is computed from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from onnxscript_ops.graph import (
    Numeric,
    Scalar,
    Tensor,
    checks,
    cond,
    conj,
    convert,
    full,
    is_static,
    non_negative,
    op,
    reduce_max,
    reduce_sum,
    reshape,
    size_max,
    size_min,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.linalg import jacobi, schur
from onnxscript_ops.numerics.linalg.stacks import Batch, adjoint
from onnxscript_ops.registry import COMMON, NATIVE, aten, implements


@implements(aten.linalg_eigh.default, aten._linalg_eigh.default, compute=COMMON, complex=NATIVE)
def eigh(a: Numeric, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Numeric]:
    batch = Batch(a)
    values, vectors = jacobi.eigh(batch.square(a if UPLO in "Ll" else conj(a.mT)), compute_v)
    return batch.vector(values), batch.matrix(vectors) if compute_v else full([0], 0, a.dtype)


@implements(aten.linalg_eigvalsh.default, compute=COMMON, complex=NATIVE)
def eigvalsh(a: Numeric, UPLO: str = "L") -> Tensor:
    return eigh(a, UPLO, False)[0]


@implements(aten.linalg_eig.default, compute=COMMON, complex=NATIVE)
def eig(a: Numeric) -> Sequence[Numeric]:
    def of_nothing() -> Sequence[Numeric]:
        return [full(shape, 0, a.dtype.to_complex()) for shape in (a.shape[:-1], a.shape)]

    def of_something() -> Sequence[Numeric]:
        batch = Batch(a)
        values, vectors = schur.eig(batch.square(a))
        return batch.vector(values), batch.matrix(vectors)

    empty = 0 in a.shape or (not is_static(a.numel) and a.numel < 1)
    return cond(empty, of_nothing, of_something)


@implements(
    aten.linalg_eigvals.default, aten._linalg_eigvals.default, compute=COMMON, complex=NATIVE
)
def eigvals(a: Numeric) -> Numeric:
    return eig(a)[0]


def _by_shape(a: Numeric, of_wide: Callable[[Numeric], Any], of_tall: Callable[[Any], Any]) -> Any:
    """`of_wide(a)` if `a` is no taller than wide, or else `of_tall(of_wide(a.mT))`."""
    m, n = a.shape[-2:]
    wide = non_negative(n - m) or (not non_negative(m - n) and m <= n)
    return cond(wide, lambda: of_wide(a), lambda: of_tall(of_wide(a.mT)))


@implements(aten.linalg_svdvals.default, compute=COMMON, complex=NATIVE)
def svdvals(a: Numeric, driver: str | None = None) -> Tensor:
    """`driver` chooses among cuSOLVER's algorithms for the same result."""

    def of_wide(a: Numeric) -> Tensor:
        batch = Batch(a)
        return batch.vector(jacobi.orthogonalize_rows(batch.stack(a), False)[0])

    values = _by_shape(a, of_wide, lambda values: values)
    values.refine([*a.shape[:-2], size_min(*a.shape[-2:])])
    return values


def _svd(a: Numeric, columns: Literal["all", "thin", "needed"]) -> Sequence[Numeric]:
    """The SVD. With "needed", singular vectors are left unfinished where their value is zero."""

    def of_wide(a: Numeric) -> Sequence[Numeric]:
        batch = Batch(a)
        values, basis, rows = jacobi.orthogonalize_rows(batch.stack(a), True)
        if columns != "needed":
            rows = jacobi.completed(rows, a.shape[-1 if columns == "all" else -2])
        return batch.matrix(adjoint(basis)), batch.vector(values), batch.matrix(rows)

    u, s, vh = _by_shape(a, of_wide, lambda factors: (factors[2].mT, factors[1], factors[0].mT))
    *batch, m, n = a.shape
    k = size_min(m, n)
    left, right = (m, n) if columns == "all" else (k, k)
    return reshape(u, [*batch, m, left]), reshape(s, [*batch, k]), reshape(vh, [*batch, right, n])


@implements(aten.linalg_svd.default, aten._linalg_svd.default, compute=COMMON, complex=NATIVE)
def svd(
    a: Numeric, full_matrices: bool, compute_uv: bool = True, *, driver: str | None = None
) -> Sequence[Numeric]:
    if not compute_uv:
        return full([0], 0, a.dtype), svdvals(a), full([0], 0, a.dtype)
    return _svd(a, "all" if full_matrices else "thin")


@implements(aten.svd.default, compute=COMMON, complex=NATIVE)
def old_svd(a: Numeric, some: bool, compute_uv: bool) -> Sequence[Numeric]:
    if not compute_uv:
        u, v = (full([*a.shape[:-2], n, n], 0, a.dtype) for n in a.shape[-2:])
        return u, svdvals(a), v
    u, s, vh = svd(a, not some)
    return u, s, conj(vh.mT)


def _significant(a: Numeric, values: Tensor, atol: Scalar, rtol: Scalar) -> Tensor:
    """Which singular values or eigenvalues of `a` are above the tolerance."""
    dtype, sizes = values.dtype, abs(values)
    floor = convert(0 if atol is None else atol, dtype)
    if rtol is None:
        default = convert(size_max(*a.shape[-2:]), dtype) * torch.finfo(dtype).eps
        rtol = where(floor > 0, 0, default)
    largest = reduce_max(sizes, -1)
    kept = sizes > unsqueeze(op.Max(floor, largest * convert(rtol, dtype)), -1)
    if kept.shape == sizes.shape:
        return kept
    # The tolerances widen the batch, but not that of an empty tensor.
    if 0 in a.shape:
        return full(sizes.shape, False, torch.bool)
    if kept.ndim > sizes.ndim:
        checks.require_unequal(a.numel, 0)
        return kept
    widens = size_min(a.numel, 1)
    return reshape(kept, [n + (wide - n) * widens for n, wide in zip(sizes.shape, kept.shape)])


@implements(
    aten.linalg_matrix_rank.atol_rtol_float,
    aten.linalg_matrix_rank.atol_rtol_tensor,
    compute=COMMON,
    complex=NATIVE,
)
def matrix_rank(a: Numeric, atol: Scalar, rtol: Scalar, hermitian: bool) -> Tensor:
    """A matrix that is not finite, for which PyTorch raises, has rank 0."""
    values = eigvalsh(a) if hermitian else svdvals(a)
    return count(_significant(a, values, atol, rtol))


def count(kept: Tensor) -> Tensor:
    return reduce_sum(kept.to(torch.int64), -1)


@implements(
    aten.linalg_matrix_rank.default,
    aten.linalg_matrix_rank.tol_tensor,
    compute=COMMON,
    complex=NATIVE,
)
def matrix_rank_above(a: Numeric, tol: Scalar, hermitian: bool) -> Tensor:
    return matrix_rank(a, tol, 0, hermitian)


def pseudoinverse_factors(
    a: Numeric, atol: Scalar, rtol: Scalar, hermitian: bool
) -> tuple[Numeric, Numeric, Tensor, Tensor]:
    """Two factors of the pseudoinverse, the values of `a`, and which of those count."""
    if hermitian:
        values, u = eigh(a)
        vh = conj(u.mT)
    else:
        u, values, vh = _svd(a, "needed")
    kept = _significant(a, values, atol, rtol)
    return conj(vh.mT) / unsqueeze(where(kept, values, torch.inf), -2), conj(u.mT), values, kept


@implements(
    aten.linalg_pinv.atol_rtol_float,
    aten.linalg_pinv.atol_rtol_tensor,
    compute=COMMON,
    complex=NATIVE,
)
def pinv(a: Numeric, atol: Scalar, rtol: Scalar, hermitian: bool) -> Numeric:
    return matmul(*pseudoinverse_factors(a, atol, rtol, hermitian)[:2])


@implements(
    aten.linalg_pinv.default,
    aten.linalg_pinv.rcond_tensor,
    aten.pinverse.default,
    compute=COMMON,
    complex=NATIVE,
)
def pinv_above(a: Numeric, rcond: Scalar, hermitian: bool = False) -> Numeric:
    return pinv(a, 0, rcond, hermitian)
