"""Matrix norms and condition numbers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    full,
    isnan,
    permute,
    reduce_sum,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.elementary import maximum
from onnxscript_ops.numerics.norms import vector_norm
from onnxscript_ops.numerics.ordering import amax, amin
from onnxscript_ops.ops.linalg.solving import inv
from onnxscript_ops.ops.linalg.spectra import svdvals
from onnxscript_ops.registry import NATIVE, WIDE, aten, implements


@implements(
    aten.linalg_matrix_norm.default, aten.linalg_matrix_norm.str_ord, compute=WIDE, complex=NATIVE
)
def matrix_norm(
    a: Numeric, ord: float | str, dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Tensor:
    if ord == "fro":
        return vector_norm(a, 2, dim, keepdim)
    axes = [axis % a.ndim for axis in dim]
    a = permute(a, [axis for axis in range(a.ndim) if axis not in axes] + axes)
    if isinstance(ord, str):
        norm = reduce_sum(svdvals(a), -1)
    else:
        sizes = svdvals(a) if abs(ord) == 2 else vector_norm(a, 1, -2 if abs(ord) == 1 else -1)
        norm = maximum(amax(sizes, -1), 0) if ord > 0 else amin(sizes, -1)
    return unsqueeze(norm, *axes) if keepdim else norm


@implements(aten.linalg_norm.default, aten.linalg_norm.ord_str, compute=WIDE, complex=NATIVE)
def norm(x: Numeric, ord: float | str | None, dim: Sequence[int] | None, keepdim: bool) -> Tensor:
    axes = dim or range(x.ndim)
    if isinstance(ord, str) or (ord is not None and len(axes) == 2):
        return matrix_norm(x, ord, axes, keepdim)
    return vector_norm(x, 2 if ord is None else ord, dim, keepdim)


@implements(aten.nuclear_norm.default, aten.nuclear_norm.dim, compute=WIDE, complex=NATIVE)
def nuclear_norm(a: Numeric, *, dim: Sequence[int] = (-2, -1), keepdim: bool) -> Tensor:
    return matrix_norm(a, "nuc", dim, keepdim)


@implements(aten.frobenius_norm.dim, compute=WIDE, complex=NATIVE)
def frobenius_norm(a: Numeric, dim: Sequence[int], keepdim: bool) -> Tensor:
    return vector_norm(a, 2, dim, keepdim)


@implements(aten.linalg_cond.default, aten.linalg_cond.p_str, compute=WIDE, complex=NATIVE)
def condition_number(a: Numeric, p: float | str | None) -> Tensor:
    if 0 in a.shape:
        return full(a.shape[:-2], 0, a.dtype.to_real())
    if p is None or p in (2, -2):
        values = svdvals(a)
        largest, smallest = amax(values, -1), amin(values, -1)
        ratio = smallest / largest if p == -2 else largest / smallest
    else:
        ratio = matrix_norm(a, p) * matrix_norm(inv(a), p)
        ratio = where(isnan(ratio), torch.inf, ratio)
    return where(a.shape[-2] * a.shape[-1] > 0, ratio, 0)
