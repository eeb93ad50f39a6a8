"""Variances and covariances."""

from __future__ import annotations

import functools
import operator

import torch

from onnxscript_ops.graph import (
    Axes,
    Complex,
    Dim,
    Numeric,
    Scalar,
    Tensor,
    abs_squared,
    arange,
    checks,
    conj,
    constant,
    flatten,
    full,
    is_static,
    isfinite,
    op,
    partwise,
    real_part,
    reduce_mean,
    reduce_sum,
    reshape,
    rough_sum,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.accumulation import count_over, reduced_shape
from onnxscript_ops.numerics.contraction import diagonal
from onnxscript_ops.numerics.elementary import maximum, minimum
from onnxscript_ops.ops.arithmetic import times
from onnxscript_ops.ops.scan import accumulating
from onnxscript_ops.registry import NATIVE, RESULT, AsIs, aten, call, implements


def _freedom(count: Scalar, correction: Scalar, dtype: torch.dtype) -> Tensor:
    """What a sum of squares is divided by. It stops at 0."""
    if isinstance(count, int) and isinstance(correction, int | float):
        return constant(max(count - correction, 0), dtype)
    left = constant(count, dtype) - constant(correction, dtype)
    return where(left > 0, left, 0)


def _corrected(mean_square: Tensor, count: Dim, correction: Scalar) -> Tensor:
    """`mean_square * count / freedom`, in a form that holds where float16 cannot hold the count."""
    if isinstance(count, int) and isinstance(correction, int | float):
        factor = count / (count - correction) if count > correction else torch.inf
        return mean_square if factor == 1 else mean_square * factor
    freedom = _freedom(count, correction, mean_square.dtype)
    return mean_square * (1 + constant(correction, mean_square.dtype) / freedom)


def _overloads(packet: AsIs) -> list[AsIs]:
    return [packet.default, packet.dim, packet.correction]


def _moments(
    x: Numeric, dim: Axes, unbiased: bool, keepdim: bool, correction: Scalar
) -> tuple[Tensor, Tensor, Numeric]:
    """The variance in units of a scale, that scale, and the mean.

    PyTorch works in float64. To come as close in float32, the mean's own error is taken off in a
    second pass, and the scale keeps the squares from overflowing or vanishing.
    """
    shape, count = reduced_shape(x.shape, dim, keepdim), count_over(x, dim)
    if x.dtype == torch.float32:
        rough = rough_sum(x * (1 / count) if is_static(count) and count else x / count, dim, True)
        rest = reduce_mean(x - rough, dim, True)
        centred, mean = x - rough - rest, where(isfinite(rough), rough + rest, rough)
        scale = op.Clip(reduce_mean(abs(centred), dim, True), 2.0**-120, 2.0**120)
        centred, scale = centred / scale, reshape(scale, shape)
    else:
        x = accumulating(x)
        mean, scale = reduce_mean(x, dim, True), constant(1, x.dtype.to_real())
        centred = x - mean
    squares = reduce_mean(abs_squared(centred), dim, keepdim)
    correction = int(unbiased) if correction is None else correction
    return _corrected(squares, count, correction), scale, reshape(mean, shape)


@implements(*_overloads(aten.var_mean), compute=RESULT, complex=NATIVE)
def var_mean(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> tuple[Tensor, Numeric]:
    variance, scale, mean = _moments(x, dim, unbiased, keepdim, correction)
    return times(times(variance, scale), scale), mean


@implements(*_overloads(aten.std_mean), compute=RESULT, complex=NATIVE)
def std_mean(
    x: Numeric,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Scalar = None,
) -> tuple[Tensor, Numeric]:
    variance, scale, mean = _moments(x, dim, unbiased, keepdim, correction)
    return times(op.Sqrt(variance), scale), mean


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
    """The covariance of variables in rows, in float64: a matrix product drifts as a sum does."""
    x = accumulating(unsqueeze(x, *range(2 - x.ndim)))
    real = x.dtype.to_real()
    given = [flatten(weights).to(real) for weights in (fweights, aweights) if weights is not None]
    weight = functools.reduce(operator.mul, given, full(x.shape[1:], 1, real))
    total = reduce_sum(weight)
    centred = x - reduce_sum(x * weight, 1, True) / total
    lost: Scalar = correction
    if aweights is not None and correction:
        lost = correction * reduce_sum(weight * given[-1]) / total
    products = centred @ conj(centred * weight).mT
    if isinstance(products, Complex):  # a variance is real, however its terms were rounded
        place = arange(x.shape[0])
        products = Complex(products.real, products.imag * (place[:, None] != place).to(real))
    return products / _freedom(total, lost, real)


def _squeezed(matrix: Numeric) -> Numeric:
    if not call().fake_result.ndim:
        checks.require_equal(matrix.shape[0], 1)
        return reshape(matrix, [])
    checks.require_unequal(matrix.shape[0], 1)
    return matrix


@implements(aten.cov.default, compute=RESULT, complex=NATIVE)
def cov(x: Numeric, correction: int, fweights: AsIs, aweights: AsIs) -> Numeric:
    return _squeezed(_covariance(x, correction, fweights, aweights))


@implements(aten.corrcoef.default, compute=RESULT, complex=NATIVE)
def corrcoef(x: Numeric) -> Numeric:
    covariance = _covariance(x, 1, None, None)
    deviation = op.Sqrt(diagonal(real_part(covariance)))
    correlation = covariance / unsqueeze(deviation, 1) / deviation
    return _squeezed(partwise(lambda r: minimum(maximum(r, -1), 1))(correlation))
