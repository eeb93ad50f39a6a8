"""Integer arithmetic that is exact over the whole range, and wraps as PyTorch's does."""

from __future__ import annotations

import onnxscript
import torch

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    broadcast,
    broadcast_shape,
    composite,
    full_like,
    loop,
    op,
    reduce_any,
    where,
)
from onnxscript_ops.numerics.elementary import minus_one_if


@composite("Quotient", lambda a, b: [(a.dtype, broadcast_shape(a.shape, b.shape))])
def _by_constant(a: Tensor, b: Tensor) -> Tensor:
    """Truncating division by a constant that holds no 0, 1 or -1."""
    return a / b


def truncating_divide(a: Tensor, b: Tensor) -> Tensor:
    if b.value is not None and (abs(b.value) > 1).all():
        return _by_constant(a, b)
    if not a.dtype.is_signed or b.literal not in (None, -1):
        return a / b
    # The processor traps on the most negative integer over -1, so both sides are negated there.
    sign = minus_one_if(b == -1, a.dtype)
    return (a * sign) / (b * sign)


def truncating_remainder(a: Tensor, b: Tensor) -> Tensor:
    return a - truncating_divide(a, b) * b


def flooring_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_signed:
        return truncating_divide(a, b)
    if b.literal is not None and b.literal > 0:
        quotient = a / b
        return quotient - (a < quotient * b).to(a.dtype)
    quotient = truncating_divide(a, b)
    return quotient - ((quotient * b != a) & ((a < 0) ^ (b < 0))).to(a.dtype)


def gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's algorithm, until every element is done."""

    def step(_: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        done = a == 0
        return [truncating_remainder(b, where(done, 1, a)), where(done, b, a)]

    return loop(None, step, broadcast(abs(a), abs(b)), proceed=lambda a, b: reduce_any(a))[1]


def repeated_product(x: Numeric, count: int) -> Numeric:
    """x to a power that is known and not negative, by squaring. x may be of any dtype."""
    if count < 2:
        return x if count else full_like(x, 1)
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


@onnxscript.script()
def _times_power(total, factor, exponent):  # type: ignore[no-untyped-def]  # of any dtype
    """`total * factor ** exponent`, by squaring until every element is done."""
    going = op.ReduceSum(op.Sign(exponent), keepdims=0) > 0
    while going:
        total = op.Where(exponent % 2 == 1, total * factor, total)
        factor = factor * factor
        exponent = exponent / 2
        going = op.ReduceSum(op.Sign(exponent), keepdims=0) > 0
    return total


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """An integer power. A negative exponent gives 0, unless the base is 1 or -1."""
    if exponent.literal is not None and exponent.literal >= 0:
        return repeated_product(base, exponent.literal)
    base, exponent = broadcast(base, exponent.to(torch.int64))
    negative = exponent < 0
    total = _times_power(full_like(base, 1), base, where(negative, exponent % 2, exponent))
    total.refine(base.shape)
    return where(negative & (abs(base) != 1), 0, total)
