"""Operators, and forms of operators, that came with opsets 12 to 14."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops.graph import (
    Tensor,
    arange,
    constant,
    full,
    item,
    move_axis,
    narrow,
    op,
    where,
)
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics.facts import may_hold_nan


@workaround("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return (a > b) | (a == b) if a.is_float else ~(a < b)


@workaround("LessOrEqual")
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return greater_or_equal(b, a)


def _integer_extreme(op_type: str, *operands: Tensor) -> Tensor:
    if operands[0].is_float:
        return NotImplemented
    return functools.reduce(
        lambda a, b: where(a > b if op_type == "Max" else a < b, a, b), operands
    )


for _op_type in ("Max", "Min"):
    workaround(_op_type)(functools.partial(_integer_extreme, _op_type))


@workaround("Clip")
@workaround("Clip", torch.float32)
def clip_in_two_steps(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if x.dtype == torch.float32 and not may_hold_nan(x):
        return kernel("Clip", x, low, high)
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@workaround("Pow")
def power_of_one_dtype(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.is_float or exponent.dtype == base.dtype:
        return NotImplemented
    dtype = torch.promote_types(base.dtype, exponent.dtype)
    return (base.to(dtype) ** exponent.to(dtype)).to(base.dtype)


def _along_last_axis(op_type: str, x: Tensor, *, axis: int = -1) -> Tensor:
    if axis in (-1, x.ndim - 1):
        return NotImplemented
    return move_axis(getattr(op, op_type)(move_axis(x, axis, -1), axis=-1), -1, axis)


for _op_type in ("Hardmax", "LogSoftmax", "Softmax"):
    workaround(_op_type)(functools.partial(_along_last_axis, _op_type))


@workaround("Resize")
def resize_with_every_input(x: Tensor, *given: Tensor | None, **settings: Any) -> Tensor:
    if all(operand is not None for operand in given):
        return NotImplemented
    nothing = constant(torch.empty(0, dtype=torch.float32, device="cpu"))
    return op.Resize(x, *(nothing if operand is None else operand for operand in given), **settings)


@workaround("Reshape")
def reshape_without_allowzero(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    """Reshape without `allowzero`.

    A 0 would copy the input's size, so the first is inferred, and others expand from 1.
    """
    sizes = shape.entries
    if not allowzero or sizes is None:
        return NotImplemented
    if 0 in sizes:
        return full(sizes, 0, x.dtype)
    if all(isinstance(size, int) for size in sizes):
        return op.Reshape(x, shape, shape=sizes)
    is_zero = (shape == 0).to(torch.int64)
    is_first = is_zero * (op.CumSum(is_zero, 0) == 1).to(torch.int64)
    y = op.Reshape(
        x, shape + is_zero - 2 * is_first, shape=[n if isinstance(n, int) else None for n in sizes]
    )
    return op.Expand(y, shape, shape=sizes)


@workaround("Split")
def split_as_slices(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, **others: int) -> Any:
    if sizes is None:
        return NotImplemented
    parts, start = [], 0
    for length in sizes.entries or [item(sizes[index]) for index in range(sizes.shape[0])]:
        parts.append(narrow(x, axis, start, length))
        start = start + length
    return parts


@workaround("Trilu")
def triangle_by_mask(x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    offsets = arange(x.shape[-1]) - arange(x.shape[-2])[:, None]
    limit = 0 if diagonal is None else diagonal
    return where(offsets < limit if upper else offsets > limit, constant(0, x.dtype), x)
