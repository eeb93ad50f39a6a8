"""Variances and covariances."""

from __future__ import annotations

import functools
import operator

import torch

from onnxscript_ops.graph import (
    Axes,
    Numeric,
    Scalar,
    Tensor,
    abs_squared,
    conj,
    constant,
    flatten,
    full,
    op,
    partwise,
    real_part,
    reduce_mean,
    reduce_sum,
    reshape,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.accumulation import count_over, reduced_shape
from onnxscript_ops.numerics.contraction import diagonal
from onnxscript_ops.ops.scan import accumulating
from onnxscript_ops.registry import NATIVE, RESULT, AsIs, aten, call, implements


def _freedom(count: Scalar, correction: Scalar, dtype: torch.dtype) -> Tensor:
    """What a sum of squares is divided by. It stops at 0."""
    if isinstance(count, int) and isinstance(correction, int | float):
        return constant(max(count - correction, 0), dtype)
    left = constant(count, dtype) - constant(correction, dtype)
    return where(left > 0, left, 0)


def _overloads(packet: AsIs) -> list[AsIs]:
    return [packet.default, packet.dim, packet.correction]


@implements(*_overloads(aten.var_mean), compute=RESULT, complex=NATIVE)
def var_mean(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> tuple[Tensor, Numeric]:
    x = accumulating(x)
    mean = reduce_mean(x, dim, True)
    squares = reduce_sum(abs_squared(x - mean), dim, keepdim)
    correction = int(unbiased) if correction is None else correction
    variance = squares / _freedom(count_over(x, dim), correction, squares.dtype)
    return variance, reshape(mean, reduced_shape(x.shape, dim, keepdim))


@implements(*_overloads(aten.std_mean), compute=RESULT, complex=NATIVE)
def std_mean(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> tuple[Tensor, Numeric]:
    variance, mean = var_mean(x, dim, unbiased, keepdim, correction)
    return op.Sqrt(variance), mean


@implements(*_overloads(aten.var), compute=RESULT, complex=NATIVE)
def var(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> Tensor:
    return var_mean(x, dim, unbiased, keepdim, correction)[0]


@implements(*_overloads(aten.std), compute=RESULT, complex=NATIVE)
def std(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> Tensor:
    return std_mean(x, dim, unbiased, keepdim, correction)[0]


def _covariance(x: Numeric, correction: int, fweights: AsIs, aweights: AsIs) -> Numeric:
    """Of variables in rows, in float64: a product of matrices drifts as a sum does."""
    x = accumulating(unsqueeze(x, *range(2 - x.ndim)))
    real = x.dtype.to_real()
    given = [flatten(weights).to(real) for weights in (fweights, aweights) if weights is not None]
    weight = functools.reduce(operator.mul, given, full(x.shape[1:], 1, real))
    total = reduce_sum(weight)
    centred = x - reduce_sum(x * weight, 1, True) / total
    lost: Scalar = correction
    if aweights is not None and correction:
        lost = correction * reduce_sum(weight * given[-1]) / total
    return centred @ conj(centred * weight).mT / _freedom(total, lost, real)


def _squeezed(matrix: Numeric) -> Numeric:
    return matrix if call().fake_result.ndim else reshape(matrix, [])


@implements(aten.cov.default, compute=RESULT, complex=NATIVE)
def cov(x: Numeric, correction: int, fweights: AsIs, aweights: AsIs) -> Numeric:
    return _squeezed(_covariance(x, correction, fweights, aweights))


@implements(aten.corrcoef.default, compute=RESULT, complex=NATIVE)
def corrcoef(x: Numeric) -> Numeric:
    covariance = _covariance(x, 1, None, None)
    deviation = op.Sqrt(diagonal(real_part(covariance)))
    correlation = covariance / unsqueeze(deviation, 1) / deviation
    return _squeezed(partwise(op.Clip)(correlation, -1, 1))
