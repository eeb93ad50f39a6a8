"""Sums, products, quotients and remainders."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import (
    HALVES,
    Complex,
    Numeric,
    Tensor,
    op,
    where,
)
from onnxscript_ops.numerics import elementary, integers
from onnxscript_ops.numerics.facts import repeated_literal
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, aten, call, implements


def literal(x: Numeric) -> Any:
    """The Python number that a real or complex constant of rank 0 holds; otherwise None."""
    if not isinstance(x, Complex):
        return x.literal
    real, imag = x.real.literal, x.imag.literal
    return None if real is None or imag is None else complex(real, imag) if imag else real


def real_if_promoted(x: Numeric) -> Numeric:
    """A real operand as it was before promotion gave it an imaginary part of zeros."""
    if isinstance(x, Complex) and repeated_literal(x.imag) == 0:
        return x.real
    return x


def rounded_on_cpu(x: Numeric) -> Numeric:
    """`x` rounded to the result's half type, as PyTorch's CPU sums and powers round a number."""
    result = call().fake_result
    if x.ndim == 0 and result.dtype in HALVES and result.device.type == "cpu":
        return x.to(result.dtype).to(x.dtype)
    return x


def times(a: Numeric, b: Numeric) -> Numeric:
    if literal(b) == 1:
        return a
    if a.dtype == torch.bool:
        return a & b
    if isinstance(real := real_if_promoted(b), Tensor):
        return a * real
    return real_if_promoted(a) * b


@implements(aten.add.Tensor, aten.add.Scalar, compute=WIDE, complex=NATIVE)
def add(a: Numeric, b: Numeric, alpha: Numeric) -> Numeric:
    if a.dtype == torch.int64 and literal(b) == 0:  # for a float, -0.0 + 0 is 0.0
        return a
    a, b = rounded_on_cpu(a), rounded_on_cpu(b)
    return a | times(b, alpha) if a.dtype == torch.bool else a + times(b, alpha)


@implements(
    aten.sub.Tensor,
    aten.sub.Scalar,
    aten.subtract.Tensor,
    aten.subtract.Scalar,
    compute=WIDE,
    complex=NATIVE,
)
def sub(a: Numeric, b: Numeric, alpha: Numeric) -> Numeric:
    a, b = rounded_on_cpu(a), rounded_on_cpu(b)
    return a - times(b, alpha)


@implements(aten.rsub.Tensor, aten.rsub.Scalar, compute=WIDE, complex=NATIVE)
def rsub(a: Numeric, b: Numeric, alpha: Numeric) -> Numeric:
    return sub(b, a, alpha)


@implements(
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.multiply.Tensor,
    aten.multiply.Scalar,
    compute=WIDE,
    complex=NATIVE,
)
def mul(a: Numeric, b: Numeric) -> Numeric:
    return times(a, b)


@implements(aten.neg.default, aten.negative.default, compute=RESULT, complex=NATIVE)
def neg(x: Numeric) -> Numeric:
    return -x


@implements(aten.positive.default, compute=RESULT, complex=NATIVE)
def positive(x: Numeric) -> Numeric:
    return x


@implements(
    aten.div.Tensor,
    aten.div.Scalar,
    aten.divide.Tensor,
    aten.divide.Scalar,
    aten.true_divide.Tensor,
    aten.true_divide.Scalar,
    compute=WIDE,
    complex=NATIVE,
)
def true_divide(a: Numeric, b: Numeric) -> Numeric:
    if literal(b) == 1:
        return a
    return a / real_if_promoted(b)


@implements(
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    aten.divide.Tensor_mode,
    aten.divide.Scalar_mode,
    compute=WIDE,
    complex=NATIVE,
)
def div(a: Numeric, b: Numeric, rounding_mode: str | None) -> Numeric:
    if rounding_mode is None:
        return true_divide(a, b)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if not a.is_float:
        return integers.truncating_divide(a, b)
    # What is truncated is the quotient in the tensors' own dtype, unless the divisor is a number.
    return elementary.trunc(
        a / b if b.numel == 1 else (a / b).to(call().fake_result.dtype).to(a.dtype)
    )


@implements(aten.floor_divide.default, aten.floor_divide.Scalar, compute=WIDE)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float:
        return integers.flooring_divide(a, b)
    # Python's rule. Floor(a / b) is one too high where the quotient rounds up to an integer.
    rest = op.Mod(a, b, fmod=1)
    nearly = (a - rest) / b - _opposes(rest, b).to(a.dtype)
    whole = op.Floor(nearly)
    whole = elementary.copysign(whole + (nearly - whole > 0.5).to(a.dtype), a / b)
    return where(b == 0, a / b, whole)


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest * op.Sign(divisor) < 0


@implements(aten.fmod.Tensor, aten.fmod.Scalar, compute=RESULT)
def fmod(a: Tensor, b: Tensor) -> Tensor:
    return op.Mod(a, b, fmod=1) if a.is_float else integers.truncating_remainder(a, b)


@implements(
    aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, compute=RESULT
)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float:
        return a % b
    rest = op.Mod(a, b, fmod=1)
    return where(_opposes(rest, b), rest + b, rest)


@implements(aten.gcd.default, compute=RESULT)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    return integers.gcd(a, b)


@implements(aten.lcm.default, compute=RESULT)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = integers.gcd(a, b)
    dtype = torch.promote_types(a.dtype, torch.int32)  # as in C, a narrow product wraps last
    divisor = where(divisor == 0, 1, divisor).to(dtype)
    return abs(integers.truncating_divide(a.to(dtype), divisor) * b.to(dtype))


@implements(aten.addcmul.default, compute=WIDE, complex=NATIVE)
def addcmul(x: Numeric, a: Numeric, b: Numeric, value: Numeric) -> Numeric:
    return x + times(a, value) * b


@implements(aten.addcdiv.default, compute=WIDE, complex=NATIVE)
def addcdiv(x: Numeric, a: Numeric, b: Numeric, value: Numeric) -> Numeric:
    return x + times(a, value) / b


@implements(aten.lerp.Scalar, aten.lerp.Tensor, compute=WIDE, complex=NATIVE)
def lerp(start: Numeric, end: Numeric, weight: Numeric) -> Numeric:
    """Measured from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    span = end - start
    if (known := literal(weight)) is not None:
        return start + weight * span if abs(known) < 0.5 else end - span * (1 - weight)
    near = (elementary.complex_abs(weight) if isinstance(weight, Complex) else abs(weight)) < 0.5
    return where(near, start + weight * span, end - span * (1 - weight))
