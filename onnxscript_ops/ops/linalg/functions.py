"""Powers and the exponential of square matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Complex,
    Numeric,
    Tensor,
    arange,
    constant,
    convert,
    expand,
    isfinite,
    item,
    loop,
    op,
    reduce_max,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.elementary import complex_exp
from onnxscript_ops.numerics.linalg.stacks import (
    COLUMNS,
    ROWS,
    Batch,
    magnitude,
    on_diagonal,
    spoiled,
    times,
    total,
)
from onnxscript_ops.ops.linalg.solving import inv
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, aten, implements

_RADIUS = 2.0
#: The number of terms that leaves the next, radius^terms / terms!, below rounding.
_TERMS = {torch.float32: 16, torch.float64: 24}


@implements(
    aten.linalg_matrix_power.default, aten.matrix_power.default, compute=RESULT, complex=NATIVE
)
def matrix_power(a: Numeric, n: int) -> Numeric:
    if n == 0:
        ones = unsqueeze(arange(a.shape[-2]), 1) == arange(a.shape[-1])
        return expand(convert(ones, a.dtype), a.shape)
    squares = [inv(a) if n < 0 else a]
    while 1 << len(squares) <= abs(n):
        squares.append(matmul(squares[-1], squares[-1]))
    return functools.reduce(matmul, [x for bit, x in enumerate(squares) if abs(n) >> bit & 1])


def _taylor_series(a: Numeric, terms: int) -> Numeric:
    """Paterson and Stockmeyer's scheme: Horner's rule in a⁴, with cubics as coefficients."""

    def coefficient(degree: int) -> Tensor:
        """1 / degree!, at full rank: ONNX Runtime broadcasts rank 0 slowly against an axis of 1."""
        return constant([[[[1 / math.factorial(degree)]]]], a.dtype.to_real())

    square = times(a, a)
    powers = [convert(on_diagonal(a), a.dtype), a, square, times(square, a)]
    fourth, result = times(square, square), None
    for first in reversed(range(0, terms, 4)):
        parts = [powers[i] * coefficient(first + i) for i in (3, 2, 1, 0)]
        result = sum(parts[1:], parts[0] if result is None else times(result, fourth) + parts[0])
    return result


@implements(aten.linalg_matrix_exp.default, aten.matrix_exp.default, compute=WIDE, complex=NATIVE)
def matrix_exp(a: Numeric) -> Numeric:
    """Each matrix is halved until the series converges quickly, and the result squared as often."""
    if a.shape[-1] == 1 or 0 in a.shape:
        return complex_exp(a) if isinstance(a, Complex) else op.Exp(a)
    batch = Batch(a)
    a = batch.square(a)
    sums = total(magnitude(a), ROWS)
    norm, broken = reduce_max(sums, COLUMNS, keepdim=True), ~isfinite(total(sums, COLUMNS))
    halvings = where(~broken & (norm > _RADIUS), op.Ceil(op.Log(norm / _RADIUS) / math.log(2)), 0)

    def square(step: Tensor, x: Numeric) -> Sequence[Numeric]:
        return [where(step.to(halvings.dtype) < halvings, times(x, x), x)]

    most = item(op.Max(reduce_max(halvings), 0).to(torch.int64))
    series = _taylor_series(a * 0.5**halvings, _TERMS[a.dtype.to_real()])
    return batch.matrix(spoiled(loop(most, square, [series])[0], broken))
