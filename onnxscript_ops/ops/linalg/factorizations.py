"""LU, Cholesky, LDL and QR, with LAPACK's pivots and signs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    conj,
    convert,
    full,
    narrow,
    pad,
    reshape,
    size_min,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.indices import within
from onnxscript_ops.numerics.linalg import elimination, householder, symmetric
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Batch,
    below_diagonal,
    identity,
    row_numbers,
    spoiled,
    transposed,
    unit_lower,
)
from onnxscript_ops.registry import COMMON, NATIVE, Index, aten, if_present, implements


@implements(aten.linalg_lu_factor_ex.default, compute=COMMON, complex=NATIVE)
def lu_factor_ex(a: Numeric, pivot: bool = True, check_errors: bool = False) -> Sequence[Numeric]:
    batch = Batch(a)
    factors, pivots, info = elimination.lu(batch.stack(a), pivot)
    factors = spoiled(factors, info > 0) if check_errors else factors
    return batch.matrix(factors), batch.vector(pivots + 1), batch.number(info)


@implements(aten.linalg_lu_factor.default, compute=COMMON, complex=NATIVE)
def lu_factor(a: Numeric, pivot: bool) -> Sequence[Numeric]:
    return lu_factor_ex(a, pivot, check_errors=True)[:2]


@implements(aten._lu_with_info.default, compute=COMMON, complex=NATIVE)
def lu_with_info(a: Numeric, pivot: bool, check_errors: bool) -> Sequence[Numeric]:
    """PyTorch ignores `check_errors` here."""
    return lu_factor_ex(a, pivot)


@implements(aten.linalg_lu.default, compute=COMMON, complex=NATIVE)
def lu(a: Numeric, pivot: bool) -> Sequence[Numeric]:
    factors, pivots, _ = lu_factor_ex(a, pivot)
    return lu_unpack(factors, pivots, True, pivot)


@implements(aten.lu_unpack.default, compute=COMMON, complex=NATIVE)
def lu_unpack(
    factors: Numeric, pivots: Index, unpack_data: bool, unpack_pivots: bool
) -> Sequence[Numeric]:
    batch, (m, n) = Batch(factors), factors.shape[-2:]
    p = lower = upper = full([0], 0, factors.dtype)
    if unpack_pivots:
        order = elimination.row_order(batch.stack(unsqueeze(within(pivots, 1, m + 1), -1)) - 1, m)
        p = convert(batch.matrix(row_numbers(m) == transposed(order)), factors.dtype)
    if unpack_data:
        left, top = (narrow(batch.stack(factors), at, 0, size_min(m, n)) for at in (COLUMNS, ROWS))
        lower = batch.matrix(unit_lower(left))
        upper = batch.matrix(where(below_diagonal(top), 0, top))
    return p, lower, upper


@implements(aten.linalg_cholesky_ex.default, compute=COMMON, complex=NATIVE)
def cholesky_ex(a: Numeric, upper: bool, check_errors: bool = False) -> tuple[Numeric, Tensor]:
    batch = Batch(a)
    lower, info = elimination.cholesky(batch.square(a.mT if upper else a))
    return batch.matrix(transposed(lower) if upper else lower), batch.number(info)


@implements(aten.linalg_cholesky.default, *if_present("cholesky"), compute=COMMON, complex=NATIVE)
def cholesky(a: Numeric, upper: bool) -> Numeric:
    # `torch.cholesky` takes an empty tensor of any shape.
    return reshape(cholesky_ex(a, upper)[0], a.shape)


@implements(aten.linalg_ldl_factor_ex.default, compute=COMMON, complex=NATIVE)
def ldl_factor_ex(a: Numeric, hermitian: bool, check_errors: bool) -> Sequence[Numeric]:
    batch = Batch(a)
    factors, pivots, info = symmetric.ldl(batch.square(a), hermitian)
    factors = spoiled(factors, info > 0) if check_errors else factors
    return batch.matrix(factors), batch.vector(pivots), batch.number(info)


@implements(aten.linalg_ldl_factor.default, compute=COMMON, complex=NATIVE)
def ldl_factor(a: Numeric, hermitian: bool) -> Sequence[Numeric]:
    return ldl_factor_ex(a, hermitian, check_errors=True)[:2]


@implements(aten.geqrf.default, compute=COMMON, complex=NATIVE)
def geqrf(a: Numeric) -> tuple[Numeric, Numeric]:
    batch = Batch(a)
    v, tau, r = householder.qr(batch.stack(a))
    return batch.matrix(elimination.packed(v, r)), batch.vector(tau)


@implements(aten.linalg_qr.default, compute=COMMON, complex=NATIVE)
def qr(a: Numeric, mode: str) -> tuple[Numeric, Numeric]:
    batch, m = Batch(a), a.shape[-2]
    v, tau, r = householder.qr(batch.stack(a))
    if mode == "r":
        return full([0], 0, a.dtype), batch.matrix(r)
    if mode == "complete":
        r = pad(r, {ROWS: (0, m - r.shape[ROWS])})
    return batch.matrix(householder.q_times(v, tau, identity(v, m, r.shape[ROWS]))), batch.matrix(r)


@implements(*if_present("qr"), compute=COMMON, complex=NATIVE)
def old_qr(a: Numeric, some: bool) -> tuple[Numeric, Numeric]:
    return qr(a, "reduced" if some else "complete")


@implements(
    aten.linalg_householder_product.default, aten.orgqr.default, compute=COMMON, complex=NATIVE
)
def householder_product(a: Numeric, tau: Numeric) -> Numeric:
    batch = Batch(a)
    v, tau = unit_lower(batch.stack(a)), batch.stack(unsqueeze(tau, -1))
    return batch.matrix(householder.q_times(v, tau, identity(v, *a.shape[-2:])))


@implements(aten.ormqr.default, compute=COMMON, complex=NATIVE)
def ormqr(a: Numeric, tau: Numeric, b: Numeric, left: bool, transpose: bool) -> Numeric:
    if not left:  # b q is (q* b*)*
        return conj(ormqr(a, tau, conj(b.mT), True, not transpose).mT)
    batch = Batch(a, b)
    v, tau = unit_lower(batch.stack(a)), batch.stack(unsqueeze(tau, -1))
    b = batch.stack(b, rows=a.shape[-2])
    return batch.matrix(householder.q_times(v, tau, b, adjoint=transpose))
