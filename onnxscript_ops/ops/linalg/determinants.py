"""Determinants, from the LU factorization."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Complex,
    Numeric,
    Tensor,
    full,
    op,
    reduce_prod,
    where,
)
from onnxscript_ops.numerics import norms
from onnxscript_ops.numerics.elementary import atan2
from onnxscript_ops.numerics.linalg import elimination
from onnxscript_ops.numerics.linalg.stacks import (
    ROWS,
    Batch,
    diagonal,
    nonzero,
    repeat,
    row,
    row_numbers,
    shaped,
    total,
)
from onnxscript_ops.ops import rounding
from onnxscript_ops.ops.linalg.factorizations import lu_factor_ex
from onnxscript_ops.registry import COMMON, NATIVE, aten, call, implements


def _signed_pivots(a: Numeric) -> Numeric:
    """The vector whose product is the determinant: each interchange negates its pivot."""
    factors, pivots, _ = elimination.lu(a)
    return where(pivots == row_numbers(a.shape[ROWS]), diagonal(factors), -diagonal(factors))


def _product(vector: Numeric) -> Numeric:
    if not isinstance(vector, Complex):
        return reduce_prod(vector, ROWS, keepdim=True)
    one = full(shaped(vector, 1, 1), 1, vector.dtype)
    return repeat(vector.shape[ROWS], lambda k, so_far: [so_far * row(vector, k)], [one])[0]


@implements(aten.linalg_det.default, aten.det.default, compute=COMMON, complex=NATIVE)
def det(a: Numeric) -> Numeric:
    batch = Batch(a)
    return batch.number(_product(_signed_pivots(batch.square(a))))


@implements(aten.linalg_slogdet.default, aten.slogdet.default, compute=COMMON, complex=NATIVE)
def slogdet(a: Numeric) -> tuple[Numeric, Tensor]:
    batch = Batch(a)
    pivots = _signed_pivots(batch.square(a))
    sizes = norms.magnitude(pivots)
    signs = pivots / nonzero(sizes) if isinstance(pivots, Complex) else rounding.sign(pivots)
    return batch.number(_product(signs)), batch.number(total(op.Log(sizes), ROWS))


@implements(aten.logdet.default, compute=COMMON, complex=NATIVE)
def logdet(a: Numeric) -> Numeric:
    sign, logarithm = slogdet(a)
    if isinstance(sign, Complex):
        return Complex(logarithm, atan2(sign.imag, sign.real))
    return where(sign < 0, torch.nan, logarithm)


def _saved_factors(a: Numeric) -> Sequence[Numeric]:
    """What PyTorch keeps for the gradient: the LU of the transpose, if that spares it a copy."""
    stride = call().fake_arguments["A"].stride(-1)
    by_rows = isinstance(stride, int) and stride == 1 and not isinstance(a, Complex)
    return lu_factor_ex(a.mT if by_rows else a)[:2]


@implements(aten._linalg_det.default, compute=COMMON, complex=NATIVE)
def det_with_factors(a: Numeric) -> Sequence[Numeric]:
    return det(a), *_saved_factors(a)


@implements(aten._linalg_slogdet.default, compute=COMMON, complex=NATIVE)
def slogdet_with_factors(a: Numeric) -> Sequence[Numeric]:
    return *slogdet(a), *_saved_factors(a)
