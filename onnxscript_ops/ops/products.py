"""Products of matrices and vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Numeric,
    Scalar,
    Tensor,
    cond,
    conj,
    convert,
    flatten,
    is_static,
    op,
    reduce_sum,
    reshape,
    take,
    transpose,
    unsqueeze,
    where,
    wide,
)
from onnxscript_ops.numerics import contraction
from onnxscript_ops.numerics.contraction import times
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, aten, call, implements

#: What a dynamic size counts as when the order of a chain of products is chosen.
_NOMINAL_SIZE = 128


@implements(
    aten.matmul.default,
    aten.linalg_matmul.default,
    aten.mm.default,
    aten._int_mm.default,
    aten.bmm.default,
    aten.mv.default,
    aten.dot.default,
    compute=RESULT,
    complex=NATIVE,
)
def matmul(a: Numeric, b: Numeric) -> Numeric:
    return contraction.matmul(a, b)


@implements(aten.linear.default, compute=RESULT, complex=NATIVE)
def linear(x: Numeric, weight: Numeric, bias: Numeric | None = None) -> Numeric:
    if weight.ndim == 2 and _suits_gemm(x, weight) and (bias is None or bias.ndim <= 1):
        return contraction.linear(x, weight, bias)
    y = matmul(x, weight.mT if weight.ndim == 2 else weight)
    return y if bias is None else y + bias


def _suits_gemm(a: Numeric, b: Numeric, *factors: Scalar) -> bool:
    if not isinstance(a, Tensor) or not a.is_float or 0 in a.shape + b.shape:
        return False
    if not all(isinstance(factor, int | float) for factor in factors):
        return False
    # Gemm's factors are float32 attributes.
    return a.dtype != torch.float64 or torch.tensor(factors).float().tolist() == list(factors)


@implements(aten.addmm.default, aten._sparse_addmm.default, compute=RESULT, complex=NATIVE)
def addmm(c: Numeric, a: Numeric, b: Numeric, beta: Scalar = 1, alpha: Scalar = 1) -> Numeric:
    if not _suits_gemm(a, b, beta, alpha) or beta == 0:
        return _weighted_sum(c, matmul(a, b), beta, alpha)
    factors = {name: x for name, x in (("alpha", alpha), ("beta", beta)) if x != 1}
    return op.Gemm(a, b, c, **factors, shape=[a.shape[0], b.shape[1]])


def _weighted_sum(c: Numeric, product: Numeric, beta: Scalar, alpha: Scalar) -> Numeric:
    """`beta * c + alpha * product`. Where `beta` is 0, even a NaN in `c` is ignored."""
    if _equals(alpha, 1) and _equals(beta, 1):
        return product | c if c.dtype == torch.bool else product + c
    dtype = wide(product.dtype)

    def scaled(x: Numeric, factor: Scalar) -> Numeric:
        return x.to(dtype) if _equals(factor, 1) else times(x.to(dtype), convert(factor, dtype))

    if _equals(beta, 0):
        return scaled(product, alpha)
    c = scaled(c, beta)
    if not isinstance(beta, int | float | complex):
        c = where(convert(beta, torch.bool), c, 0)
    return _weighted_sum(c, scaled(product, alpha), 1, 1)


def _equals(factor: Scalar, number: int) -> bool:
    return isinstance(factor, int | float | complex) and factor == number


@implements(aten.baddbmm.default, aten.addmv.default, compute=RESULT, complex=NATIVE)
def baddbmm(c: Numeric, a: Numeric, b: Numeric, beta: Scalar, alpha: Scalar) -> Numeric:
    return _weighted_sum(c, matmul(a, b), beta, alpha)


@implements(aten.addbmm.default, compute=RESULT, complex=NATIVE)
def addbmm(c: Numeric, a: Numeric, b: Numeric, beta: Scalar, alpha: Scalar) -> Numeric:
    product = matmul(flatten(transpose(a, 0, 1), 1), flatten(b, 0, 1))
    return _weighted_sum(c, product, beta, alpha)


@implements(aten.mm.dtype, aten.bmm.dtype, compute=RESULT)
def mm_into(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return matmul(a, b)


@implements(aten.addmm.dtype, compute=RESULT)
def addmm_into(
    c: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, beta: Scalar, alpha: Scalar
) -> Tensor:
    return baddbmm(c, a, b, beta, alpha)


@implements(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    *,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
) -> Tensor:
    """A product of float8 matrices, summed in float32 whatever `use_fast_accum` allows."""
    if scale_a.dtype != torch.float32 or (scale_a.ndim == 2 and scale_a.shape[1] != 1):
        raise Refusal("scale_a", "blockwise scales are not implemented", "scale by tensor or row")
    y = matmul(a.to(torch.float32), b.to(torch.float32)) * scale_a * scale_b
    return (y if bias is None else y + bias.to(torch.float32)).to(call().dtype)


@implements(aten.outer.default, aten.ger.default, compute=RESULT, complex=NATIVE)
def outer(a: Numeric, b: Numeric) -> Numeric:
    return times(unsqueeze(a, 1), b)


@implements(aten.addr.default, compute=WIDE, complex=NATIVE)
def addr(c: Numeric, a: Numeric, b: Numeric, beta: Scalar, alpha: Scalar) -> Numeric:
    return _weighted_sum(c, outer(a, b), beta, alpha)


@implements(aten.vdot.default, compute=RESULT, complex=NATIVE)
def vdot(a: Numeric, b: Numeric) -> Numeric:
    return matmul(conj(a), b)


@implements(aten.linalg_vecdot.default, compute=WIDE, complex=NATIVE)
def vecdot(a: Numeric, b: Numeric, dim: int) -> Numeric:
    return reduce_sum(conj(a) * b, dim)


@implements(aten.kron.default, compute=RESULT, complex=NATIVE)
def kron(a: Numeric, b: Numeric) -> Numeric:
    rank = max(a.ndim, b.ndim)
    outside, inside = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = reshape(a, [n for size in outside for n in (size, 1)])
    b = reshape(b, [n for size in inside for n in (1, size)])
    return reshape(times(a, b), [m * n for m, n in zip(outside, inside)])


@implements(aten.linalg_cross.default, aten.cross.default, compute=WIDE, complex=NATIVE)
def cross(a: Numeric, b: Numeric, dim: int | None) -> Numeric:
    if dim is None:
        return _cross_on_first(
            a, b, [i for i, n in enumerate(a.shape) if n == 3 or not is_static(n)]
        )
    (a1, a2), (b1, b2) = ((take(x, [1, 2, 0], dim), take(x, [2, 0, 1], dim)) for x in (a, b))
    return a1 * b2 - a2 * b1


def _cross_on_first(a: Numeric, b: Numeric, axes: Sequence[int]) -> Numeric:
    """The cross product along the first of `axes` that has size 3 when the graph runs."""
    size = a.shape[axes[0]]
    fits = len(axes) == 1 or size == 3 or convert(size, torch.int64) == 3
    return cond(fits, lambda: cross(a, b, axes[0]), lambda: _cross_on_first(a, b, axes[1:]))


@implements(
    aten.linalg_multi_dot.default, aten.chain_matmul.default, compute=RESULT, complex=NATIVE
)
def multi_dot(factors: Sequence[Numeric]) -> Numeric:
    """A chain of products, in the order that takes the fewest multiplications."""
    sizes = [factors[0].shape[0] if factors[0].ndim == 2 else 1]
    sizes += [x.shape[-1] for x in factors[:-1]]
    sizes += [factors[-1].shape[1] if factors[-1].ndim == 2 else 1]
    if len(factors) > 2 and not is_static(*sizes):  # PyTorch's order may be another: round once
        factors = [x.to(wide(x.dtype)) for x in factors]
    sizes = [n if isinstance(n, int) else _NOMINAL_SIZE for n in sizes]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of the factors in a range, and where to split them."""
        area = sizes[start] * sizes[stop]
        splits = (
            (cheapest(start, at)[0] + cheapest(at, stop)[0] + area * sizes[at], at)
            for at in range(start + 1, stop)
        )
        return min(splits, default=(0, start))

    def chain(start: int, stop: int) -> Numeric:
        at = cheapest(start, stop)[1]
        return factors[start] if at == start else matmul(chain(start, at), chain(at, stop))

    return chain(0, len(factors))
