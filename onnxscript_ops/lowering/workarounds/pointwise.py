"""Workarounds for elementwise kernels on integers and truth values, and for activations."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import INTEGERS, Tensor, constant, extremes, op, opset, take, where
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics import integers
from onnxscript_ops.numerics.elementary import softplus
from onnxscript_ops.numerics.special.error_functions import erf


@workaround("Where", torch.bool)
def where_on_bool(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (condition & a) | (~condition & b)


@workaround("Where", torch.uint64)
def where_on_uint64(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return b + (a - b) * condition.to(a.dtype)


@workaround("Relu", torch.int64, torch.uint8)
def relu(x: Tensor) -> Tensor:
    return op.Max(x, 0)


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
    """Before opset 18: one hexadecimal digit at a time, from a table."""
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
    """Before opset 20, in the order that ONNX Runtime fuses."""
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
