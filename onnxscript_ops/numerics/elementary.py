"""Elementary functions that ONNX lacks, accurate to a few units in the last place.

They serve float32 and float64, and keep NaN, infinities and the sign of zero. Arithmetic and Clip
are preferred to Where, which costs ten times as much.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Complex,
    Tensor,
    broadcast_shape,
    composite,
    constant,
    isinf,
    isnan,
    op,
    where,
)
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.dtypes import INTEGER_OF_WIDTH
from onnxscript_ops.numerics.facts import may_hold_nan


def maximum(a: Tensor, b: Any) -> Tensor:
    """The elementwise maximum, which is NaN if either operand is."""
    if not a.is_float:
        return a | b if a.dtype == torch.bool else op.Max(a, b)
    return passing_nan_on(a, constant(b, a.dtype), op_type="Max")


def minimum(a: Tensor, b: Any) -> Tensor:
    """The elementwise minimum, which is NaN if either operand is."""
    if not a.is_float:
        return a & b if a.dtype == torch.bool else op.Min(a, b)
    return passing_nan_on(a, constant(b, a.dtype), op_type="Min")


def of_broadcast_shape(*inputs: Tensor, **settings: Any) -> Any:
    """The kind of an elementwise composite's result, whose dtype is that of the last input."""
    return [(inputs[-1].dtype, broadcast_shape(*(x.shape for x in inputs)))]


@composite("PassingNaNOn", of_broadcast_shape)
def passing_nan_on(*operands: Tensor, op_type: str) -> Tensor:
    """Max, Min or Clip. The standard does not say what these make of NaN."""
    result = getattr(op, op_type)(*operands)
    for x in filter(may_hold_nan, operands):
        result = where(isnan(x), x, result)
    return result


@composite("Select", of_broadcast_shape)
def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Where, for a caller to whom the sign of a zero matters."""
    return where(condition, a, b)


def signbit(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0.

    A NaN's can be read only with BitCast, from opset 26.
    """
    if not x.is_float:
        return x.to(torch.int32) < 0 if x.dtype == torch.bool else x < 0
    return _sign_of_float(x)


@composite("SignBit", lambda x: [(torch.bool, x.shape)])
def _sign_of_float(x: Tensor) -> Tensor:
    return op.BitCast(x, to=INTEGER_OF_WIDTH[x.dtype.itemsize], shape=x.shape) < 0


@_sign_of_float.without("BitCast")
def sign_by_reciprocal(x: Tensor) -> Tensor:
    return x + op.Reciprocal(x) < 0


def minus_one_if(condition: Tensor, dtype: torch.dtype) -> Tensor:
    """-1 where the condition holds, and 1 elsewhere."""
    return 1 - 2 * condition.to(dtype)


def copysign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return abs(magnitude) * minus_one_if(signbit(sign), magnitude.dtype)


def trunc(x: Tensor) -> Tensor:
    return op.Floor(abs(x)) * minus_one_if(signbit(x), x.dtype)


def is_odd(whole: Tensor) -> Tensor:
    """Whether each float, which holds an integer, is odd."""
    half = whole * 0.5
    return op.Floor(half) < half


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def odd_series_near_zero(x: Tensor, coefficients: Sequence[float], elsewhere: Tensor) -> Tensor:
    """A series in x, x³ and x⁵ where |x| < 1 / 16, which is enough for float32, or `elsewhere`."""
    return where(abs(x) < 1 / 16, x * polynomial(x * x, coefficients), elsewhere)


def log1p(x: Tensor) -> Tensor:
    # What rounding adds to 1 + x is taken off again. Outside these bounds it does not matter.
    near = op.Clip(x, -0.5, 2.0)
    rounded = 1 + near
    excess = (-near - (1 - rounded)) / rounded
    return -(excess - op.Log(1 + x))  # this order keeps the sign of zero


def expm1(x: Tensor) -> Tensor:
    return op.Tanh(x * 0.5) * (op.Exp(x) + 1)


def logarithm(x: Tensor, base: float) -> Tensor:
    """A logarithm that is exact at the powers of its base, since it is often rounded next."""
    limit = math.floor(-math.log(torch.finfo(x.dtype).tiny, base))
    whole = op.Clip(op.Round(op.Log(x) / math.log(base)), -limit, limit)
    return whole + op.Log(x / base**whole) / math.log(base)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return op.Max(a, b) + log1p(op.Exp(-distance(a, b)))


def softplus(x: Tensor) -> Tensor:
    return op.Max(x, 0.0) + log1p(op.Exp(-abs(x)))


def distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, which is 0 for equal infinities."""
    return where(a == b, 0.0, abs(a - b))


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa, in [0.5, 1), and the exponent as a float. That of 0, inf and NaN is 0."""
    info, size = torch.finfo(x.dtype), abs(x)
    lowest, highest = math.log2(info.tiny * info.eps), math.frexp(info.max)[1] - 1
    guess = op.Clip(op.Round(op.Log(size) / math.log(2)), lowest, highest)
    scaled = x / 2.0**guess
    carry = (abs(scaled) >= 1).to(x.dtype)
    return scaled / (1 + carry), where((size > 0) & (size < math.inf), guess + carry, 0.0)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    scaled, scale = scaled_hypot(a, b)
    return scaled / scale


def scaled_hypot(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """hypot(a, b) times a power of two that keeps the squares in range, and that power."""
    limit, step = (2.0**500, 2.0**600) if a.dtype == torch.float64 else (2.0**50, 2.0**100)
    size = op.Max(abs(a), abs(b))
    scale = (size > limit).to(a.dtype) * (1 / step) + (size < 1 / limit).to(a.dtype) * step
    scale = scale + (scale == 0).to(a.dtype)
    x, y = a * scale, b * scale
    return where(isinf(a) | isinf(b), math.inf, op.Sqrt(x * x + y * y)), scale


def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = abs(y), abs(x)
    acute = op.Atan(where(rise == run, op.Sign(rise), rise / run))  # 0 / 0 and inf / inf
    return copysign(signbit(x).to(x.dtype) * math.pi - acute, y)


def complex_abs(z: Complex) -> Tensor:
    size = hypot(z.real, z.imag)
    current().memo[complex_abs, size.ir] = z
    return size


def square(x: Tensor) -> Tensor:
    """x², without the square root if x is the modulus of a complex tensor."""
    if (z := current().memo.get((complex_abs, x.ir))) is not None:
        return z.real * z.real + z.imag * z.imag
    return x**2 if x.is_float else x * x  # ONNX Runtime's norm fusions look for Pow


def complex_sqrt(z: Complex) -> Complex:
    """The principal root. On the negative axis the sign of the imaginary zero picks the side."""
    x, y = z.real, z.imag
    # Exact scaling keeps |x| + |z| from overflowing, and subnormal parts from losing digits.
    scale = where(op.Max(abs(x), abs(y)) > 1, constant(0.25, x.dtype), 2.0**30)
    u, v = x * scale * scale, y * scale * scale
    major = op.Sqrt((abs(u) + hypot(u, v)) * 0.5) / scale
    minor = where(major == 0, 0.0, abs(y) / (2 * major))
    real, imag = where(x < 0, minor, major), where(x < 0, major, minor)
    return Complex(where(isinf(y), math.inf, real), copysign(where(isinf(y), math.inf, imag), y))


def product_or_zero(a: Tensor, b: Tensor) -> Tensor:
    """a * b, except that zero times an infinity or NaN is zero."""
    product = a * b
    return where(isnan(product) & ((a == 0) | (b == 0)), 0.0, product)


def complex_exp(z: Complex) -> Complex:
    size = op.Exp(z.real)
    return Complex(product_or_zero(size, op.Cos(z.imag)), product_or_zero(size, op.Sin(z.imag)))
