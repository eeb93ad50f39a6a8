"""Logic on truth values and on the bits of integers."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, constant, op, take, where
from onnxscript_ops.ops.comparison import tensor_and_scalar
from onnxscript_ops.registry import NATIVE, RESULT, Mask, aten, implements


@implements(aten.logical_not.default, complex=NATIVE)
def logical_not(x: Mask) -> Tensor:
    return ~x


@implements(aten.logical_and.default, complex=NATIVE)
def logical_and(a: Mask, b: Mask) -> Tensor:
    return bitwise_and(a, b)


@implements(aten.logical_or.default, complex=NATIVE)
def logical_or(a: Mask, b: Mask) -> Tensor:
    return bitwise_or(a, b)


@implements(aten.logical_xor.default, complex=NATIVE)
def logical_xor(a: Mask, b: Mask) -> Tensor:
    return a ^ b


@implements(aten.bitwise_not.default, compute=RESULT)
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@implements(
    *tensor_and_scalar(aten.bitwise_and, aten.__and__),
    aten.bitwise_and.Scalar_Tensor,
    compute=RESULT,
)
def bitwise_and(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@implements(
    *tensor_and_scalar(aten.bitwise_or, aten.__or__), aten.bitwise_or.Scalar_Tensor, compute=RESULT
)
def bitwise_or(a: Tensor, b: Tensor) -> Tensor:
    return b if a.literal is False else a if b.literal is False else a | b


@implements(
    *tensor_and_scalar(aten.bitwise_xor, aten.__xor__),
    aten.bitwise_xor.Scalar_Tensor,
    compute=RESULT,
)
def bitwise_xor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


def _power_of_two(count: Tensor, dtype: torch.dtype) -> Tensor:
    """1 << count, or 0 if the count is negative or as large as the type is wide."""
    bits = 8 * dtype.itemsize
    table = torch.tensor([1 << n if n < 63 else -(1 << n) for n in range(bits)] + [0]).to(dtype)
    if count.literal is not None:
        return constant(table[min(max(count.literal, -1), bits)])
    return take(constant(table), op.Clip(count.to(torch.int64), -1, bits), 0)


# BitShift takes no signed type before opset 28, and leaves a count out of range undefined.
@implements(
    aten.bitwise_left_shift.Tensor,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.bitwise_left_shift.Scalar_Tensor,
    *tensor_and_scalar(aten.__lshift__),
    compute=RESULT,
)
def shift_left(x: Tensor, count: Tensor) -> Tensor:
    return x * _power_of_two(count, x.dtype)


@implements(
    aten.bitwise_right_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.bitwise_right_shift.Scalar_Tensor,
    *tensor_and_scalar(aten.__rshift__),
    compute=RESULT,
)
def shift_right(x: Tensor, count: Tensor) -> Tensor:
    divisor = _power_of_two(count, x.dtype)
    if divisor.literal is not None and divisor.literal > 0:
        return x // divisor
    only_sign_is_left = divisor <= 0
    return where(only_sign_is_left, 0 - (x < 0).to(x.dtype), x // op.Max(divisor, 1))
