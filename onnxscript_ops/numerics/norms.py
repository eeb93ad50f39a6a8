"""Norms of vectors, real or complex."""

from __future__ import annotations

import math

from onnxscript_ops.graph import (
    Axes,
    Complex,
    Numeric,
    Tensor,
    abs_squared,
    op,
    reduce_sum,
    reshape,
    wide,
)
from onnxscript_ops.numerics.accumulation import count_over, reduced_shape
from onnxscript_ops.numerics.elementary import complex_abs
from onnxscript_ops.numerics.ordering import amax, amin


def magnitude(x: Numeric) -> Tensor:
    return complex_abs(x) if isinstance(x, Complex) else abs(x)


def vector_norm(x: Numeric, ord: float, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """`sum(|x| ** ord) ** (1 / ord)`, and its limits. As in PyTorch, the powers may overflow."""
    return _norm(x.to(wide(x.dtype)), ord, axes, keepdim).to(x.dtype.to_real())


def _norm(x: Numeric, ord: float, axes: Axes, keepdim: bool) -> Tensor:
    if ord == 0:
        return reduce_sum((magnitude(x) != 0).to(x.dtype.to_real()), axes, keepdim)
    if count_over(x, axes) == 1:
        return reshape(magnitude(x), reduced_shape(x.shape, axes, keepdim))
    if ord == 2:
        return op.Sqrt(reduce_sum(abs_squared(x), axes, keepdim))
    if ord == 1:
        return reduce_sum(magnitude(x), axes, keepdim)
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(magnitude(x), axes, keepdim)
    return reduce_sum(magnitude(x) ** float(ord), axes, keepdim) ** (1 / ord)
