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
    convert,
    expand,
    isfinite,
    item,
    loop,
    op,
    reduce_max,
    reduce_sum,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.elementary import complex_exp
from onnxscript_ops.numerics.linalg.stacks import magnitude, spoiled
from onnxscript_ops.ops.linalg.solving import inv
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, aten, implements

_RADIUS = 2.0
#: So many terms leave the next, radius^terms / terms!, below rounding.
_TERMS = {torch.float32: 16, torch.float64: 24}


def _identity_like(a: Numeric) -> Numeric:
    return convert(unsqueeze(arange(a.shape[-2]), 1) == arange(a.shape[-1]), a.dtype)


@implements(
    aten.linalg_matrix_power.default, aten.matrix_power.default, compute=RESULT, complex=NATIVE
)
def matrix_power(a: Numeric, n: int) -> Numeric:
    if n == 0:
        return expand(_identity_like(a), a.shape)
    squares = [inv(a) if n < 0 else a]
    while 1 << len(squares) <= abs(n):
        squares.append(matmul(squares[-1], squares[-1]))
    return functools.reduce(matmul, [x for bit, x in enumerate(squares) if abs(n) >> bit & 1])


def _taylor_series(a: Numeric, terms: int) -> Numeric:
    """Paterson and Stockmeyer's scheme: Horner's rule in a⁴, with cubics as coefficients."""
    powers = [_identity_like(a), a, a @ a]
    powers.append(powers[2] @ a)
    fourth, result = powers[2] @ powers[2], None
    for first in reversed(range(0, terms, 4)):
        parts = [powers[i] * (1 / math.factorial(first + i)) for i in (3, 2, 1, 0)]
        result = sum(parts[1:], parts[0] if result is None else result @ fourth + parts[0])
    return result


@implements(aten.linalg_matrix_exp.default, aten.matrix_exp.default, compute=WIDE, complex=NATIVE)
def matrix_exp(a: Numeric) -> Numeric:
    """Each matrix is halved until the series converges quickly, and the result squared as often."""
    if a.shape[-1] == 1 or 0 in a.shape:
        return complex_exp(a) if isinstance(a, Complex) else op.Exp(a)
    terms = _TERMS[a.dtype.to_real()]
    sums = reduce_sum(magnitude(a), -2, keepdim=True)
    broken = ~isfinite(reduce_sum(sums, -1, keepdim=True))
    norm = reduce_max(sums, -1, keepdim=True)
    halvings = where(~broken & (norm > _RADIUS), op.Ceil(op.Log(norm / _RADIUS) / math.log(2)), 0)

    def square(step: Tensor, x: Numeric) -> Sequence[Numeric]:
        return [where(step.to(halvings.dtype) < halvings, x @ x, x)]

    most = item(op.Max(reduce_max(halvings), 0).to(torch.int64))
    return spoiled(loop(most, square, [_taylor_series(a * 0.5**halvings, terms)])[0], broken)
