"""Workarounds for elementwise kernels on integers and truth values, and for activations."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import INTEGERS, Tensor, constant, extremes, op, opset, take, where
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics import integers
from onnxscript_ops.numerics.elementary import odd_series_near_zero, softplus
from onnxscript_ops.numerics.facts import may_hold_nan
from onnxscript_ops.numerics.special.error_functions import erf

#: Each factor of a power adds a rounding.
_MOST_FACTORS = 32


@workaround("Where", torch.bool)
def where_on_bool(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (condition & a) | (~condition & b)


@workaround("Where", torch.uint64)
def where_on_uint64(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return b + (a - b) * condition.to(a.dtype)


@workaround("Relu", torch.int64, torch.uint8)
def relu(x: Tensor) -> Tensor:
    return op.Max(x, 0)


@workaround("Relu", torch.float32)
def relu_keeping_nan(x: Tensor) -> Tensor:
    return op.Max(x, 0.0) if may_hold_nan(x) else kernel("Relu", x)


@workaround("HardSigmoid", torch.float32)
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return op.Clip(x * alpha + beta, 0, 1)


@workaround("Pow", torch.float32)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Pow.

    The kernel is exact for a square and a power of 2, and any other exponent needs float64.
    """
    if exponent.dtype != base.dtype:
        return NotImplemented
    known = exponent.literal
    if known == 2 or base.literal == 2:
        return kernel("Pow", base, exponent)
    if known is None or not math.isfinite(known):
        return NotImplemented
    if known % 1:
        at_zero, at_infinity = (0.0, math.inf) if known > 0 else (math.inf, 0.0)
        plain = where(base == 0, at_zero, kernel("Pow", base, exponent))
        return where(abs(base) == math.inf, at_infinity, plain)
    if not 0 < known <= _MOST_FACTORS:
        return NotImplemented
    return integers.repeated_product(base, int(known))


@workaround("Log", torch.float32)
def log(x: Tensor) -> Tensor:
    """The logarithm, which near 1 is computed as 2 atanh((x - 1) / (x + 1))."""
    return odd_series_near_zero((x - 1) / (x + 1), (2, 2 / 3, 2 / 5), kernel("Log", x))


@workaround("Pow", *INTEGERS)
def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.is_float:
        return base ** exponent.to(torch.int64 if opset() >= 12 else base.dtype)
    return kernel("Pow", base, exponent) if exponent.is_float else integers.power(base, exponent)


@workaround("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return (-1 if x.dtype.is_signed else extremes(x.dtype)[1]) - x


@workaround("BitwiseAnd")
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    """BitwiseAnd before opset 18: one hexadecimal digit at a time, from a table."""
    for x, mask in ((a, b.literal), (b, a.literal)):
        if mask is not None and 0 <= mask < extremes(x.dtype)[1] and mask & (mask + 1) == 0:
            return x % (mask + 1)
    table = constant([i & j for i in range(16) for j in range(16)], a.dtype)
    total = constant(0, a.dtype)
    for place in range(2 * a.dtype.itemsize):
        row, column = (a % 16).to(torch.int32), (b % 16).to(torch.int32)
        total = total + take(table, row * 16 + column, 0) * 16**place
        a, b = a // 16, b // 16
    return total


@workaround("BitwiseOr")
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return a - (a & b) + b


@workaround("BitwiseXor")
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return (a | b) - (a & b)


@workaround("Sigmoid", torch.float32, torch.float64)
def sigmoid(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Exp(-x) + 1)


@workaround("Gelu", torch.float32)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """GELU before opset 20, in the order that ONNX Runtime fuses."""
    if approximate == "tanh":
        return x * 0.5 * (op.Tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (kernel("Erf", x / math.sqrt(2)) + 1)


@workaround("HardSwish", torch.float32)
def hard_swish(x: Tensor) -> Tensor:
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@workaround("PRelu", torch.float64)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


@workaround("Erf", torch.float32)
def erf_keeping_nan(x: Tensor) -> Tensor:
    return where(op.IsNaN(x), math.nan, kernel("Erf", x))


@workaround("Sqrt", torch.float32)
def sqrt_keeping_infinity(x: Tensor) -> Tensor:
    return where(x == math.inf, math.inf, kernel("Sqrt", x))


workaround("Erf", torch.float64)(erf)
workaround("Softplus", torch.float64)(softplus)
