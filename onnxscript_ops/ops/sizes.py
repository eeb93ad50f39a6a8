"""Sizes and the Python arithmetic on them that torch.export records."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from onnxscript_ops.graph import (
    Dim,
    Scalar,
    Size,
    Tensor,
    constant,
    op,
    reshape,
    size_max,
    size_min,
    where,
)
from onnxscript_ops.graph import item as item_of
from onnxscript_ops.graph.size import at_most
from onnxscript_ops.registry import NATIVE, AsIs, aten, implements


@implements(aten.sym_size.int, complex=NATIVE)
def sym_size(x: AsIs, dim: int) -> Dim:
    return x.shape[dim]


@implements(aten.sym_numel.default, complex=NATIVE)
def sym_numel(x: AsIs) -> Dim:
    return x.numel


@implements(aten.item.default, aten._local_scalar_dense.default)
def item(x: AsIs) -> Any:
    is_known = isinstance(x, Tensor) and x.value is not None
    return x.value.item() if is_known else reshape(x, [])


def _is_integer(x: Scalar) -> bool:
    return isinstance(x, int | Size)


def _number(x: Scalar, dtype: torch.dtype) -> Tensor:
    return constant(x, dtype).weakened()


def _alike(a: Scalar, b: Scalar) -> tuple[Tensor, Tensor]:
    """Two numbers as tensors of one dtype, as Python would compare or combine them."""
    real = any(isinstance(x, float) or getattr(x, "is_float", False) for x in (a, b))
    dtype = torch.float64 if real else torch.int64
    return constant(a, dtype), constant(b, dtype)


def _arithmetic(function: Any) -> None:
    @implements(function)
    def on_numbers(a: Scalar, b: Scalar) -> Scalar:
        return function(a, b) if _is_integer(a) and _is_integer(b) else function(*_alike(a, b))


def _comparison(function: Any) -> None:
    @implements(function)
    def compare(a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int | float) and isinstance(b, int | float):
            return function(a, b)  # ONNX Runtime can break a nested If whose condition is constant
        if _is_integer(a) and _is_integer(b):
            outcomes = {function(sign, 0) for sign in _possible_signs(a, b)}
            if len(outcomes) == 1:
                return outcomes.pop()
        return function(*_alike(a, b))


def _possible_signs(a: Dim, b: Dim) -> list[int]:
    """The signs that `a - b` may have."""
    low = 1 if at_most(b + 1, a) else 0 if at_most(b, a) else -1
    high = -1 if at_most(a + 1, b) else 0 if at_most(a, b) else 1
    return list(range(low, high + 1))


def _logic(function: Any) -> None:
    @implements(function)
    def combine(a: Scalar, b: Scalar) -> Scalar:
        is_known = isinstance(a, int) and isinstance(b, int)
        return function(a, b) if is_known else function(constant(a), constant(b))


for _function in (operator.add, operator.sub, operator.mul, operator.truediv):
    _arithmetic(_function)
for _function in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    _comparison(_function)
for _function in (operator.and_, operator.or_, operator.xor):
    _logic(_function)


@implements(operator.floordiv)
def floordiv(a: Scalar, b: Scalar) -> Scalar:
    if _is_integer(a) and _is_integer(b):
        return a // b
    return op.Floor(operator.truediv(*_alike(a, b)))


@implements(operator.mod)
def mod(a: Scalar, b: Scalar) -> Scalar:
    if _is_integer(a) and _is_integer(b):
        return a % b
    a, b = _alike(a, b)
    return a - b * op.Floor(a / b)


@implements(operator.pow, math.pow)
def power(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Size) and isinstance(b, int):
        return a**b
    # It is exact up to 2**53, and Python's is a float if the exponent is negative.
    return constant(a, torch.float64) ** constant(b, torch.float64)


@implements(operator.lshift)
def shift_left(a: Scalar, b: Scalar) -> Scalar:
    return a * _power_of_two(b)


@implements(operator.rshift)
def shift_right(a: Scalar, b: Scalar) -> Scalar:
    return a // _power_of_two(b)


def _power_of_two(exponent: Dim) -> Dim:
    return (
        item_of(power(2, exponent).to(torch.int64)) if isinstance(exponent, Size) else 2**exponent
    )


@implements(torch.sym_max, max)
def larger(a: Scalar, b: Scalar) -> Scalar:
    return size_max(a, b) if _is_integer(a) and _is_integer(b) else op.Max(*_alike(a, b))


@implements(torch.sym_min, min)
def smaller(a: Scalar, b: Scalar) -> Scalar:
    return size_min(a, b) if _is_integer(a) and _is_integer(b) else op.Min(*_alike(a, b))


@implements(operator.abs, abs)
def magnitude(x: Scalar) -> Scalar:
    return larger(x, -x)


@implements(torch.sym_sum)
def total(*terms: Any) -> Scalar:
    return sum(terms[0] if isinstance(terms[0], list) else terms)


@implements(torch.sym_ite)
def choose(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return where(constant(condition), *_alike(a, b))


@implements(round)
def rounded(x: Scalar, digits: int | None = None) -> Scalar:
    unit = 10.0 ** (digits or 0)
    return x if _is_integer(x) else op.Round(x * unit) / unit


implements(operator.neg)(lambda x: -x)
implements(operator.pos)(lambda x: x)
implements(torch.sym_not, operator.not_)(
    lambda x: not x if isinstance(x, int) else ~constant(x, torch.bool)
)
implements(torch.sym_float)(lambda x: _number(x, torch.float64))
implements(torch.sym_int, math.trunc)(lambda x: x if _is_integer(x) else _number(x, torch.int64))
implements(math.floor)(lambda x: x if _is_integer(x) else op.Floor(x))
implements(math.ceil)(lambda x: x if _is_integer(x) else op.Ceil(x))
implements(torch.sym_sqrt, math.sqrt)(lambda x: op.Sqrt(_number(x, torch.float64)))
implements(torch._sym_log2)(lambda x: _log2(_number(x, torch.float64)))  # type: ignore[attr-defined]


def _log2(x: Tensor) -> Tensor:
    """log2, exact at powers of two, since a size's is often rounded next."""
    estimate = op.Log(x) / math.log(2)
    return where(2.0 ** op.Round(estimate) == x, op.Round(estimate), estimate)
