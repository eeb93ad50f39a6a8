"""Variances and covariances."""

from __future__ import annotations

import torch
from onnxscript_ops.graph import (
    Axes,
    Numeric,
    Scalar,
    Tensor,
    abs_squared,
    constant,
    op,
    reduce_mean,
    reduce_sum,
    reshape,
    where,
)
from onnxscript_ops.numerics.folding import count_over, reduced_shape
from onnxscript_ops.ops.scan import accumulating
from onnxscript_ops.registry import NATIVE, RESULT, AsIs, aten, implements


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
