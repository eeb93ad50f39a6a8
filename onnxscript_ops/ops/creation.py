"""Tensors made from numbers and sizes. Those that PyTorch leaves uninitialised hold zeros."""

from __future__ import annotations

import cmath
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Complex, Dim, Numeric, Scalar, Size, Tensor, op
from onnxscript_ops.numerics.indices import from_zero
from onnxscript_ops.registry import NATIVE, PARTWISE, RESULT, AsIs, Index, aten, call, implements

prims = torch.ops.prims


def _creates(*overloads: Any) -> Any:
    return implements(*overloads, compute=RESULT, complex=NATIVE)


@_creates(aten.full.default)
def full(size: list[Dim], value: Numeric) -> Numeric:
    return g.full(size, value, call().dtype)


@_creates(aten.zeros.default, aten.empty.memory_format, aten._efficientzerotensor.default)
def zeros(size: list[Dim]) -> Numeric:
    return full(size, 0)


@_creates(aten.empty_strided.default, aten.empty_permuted.default, prims.empty_strided.default)
def empty_laid_out(sizes: list[Dim], arrangement: list[Dim]) -> Numeric:
    return full(sizes, 0)


@_creates(aten.ones.default)
def ones(size: list[Dim]) -> Numeric:
    return full(size, 1)


@_creates(aten.scalar_tensor.default, prims.scalar_tensor.default)
def scalar_tensor(value: Numeric) -> Numeric:
    return full([], value)


@_creates(aten.full_like.default, prims.fill.default)
def full_like(x: AsIs, number: Scalar) -> Numeric:
    return full(x.shape, number)


@_creates(aten.zeros_like.default, aten.empty_like.default, aten.zero.default)
def zeros_like(x: AsIs) -> Numeric:
    return full(x.shape, 0)


@_creates(aten.ones_like.default)
def ones_like(x: AsIs) -> Numeric:
    return full(x.shape, 1)


@_creates(aten.new_full.default)
def new_full(x: AsIs, size: list[Dim], fill_value: Scalar) -> Numeric:
    return full(size, fill_value)


@_creates(aten.new_zeros.default, aten.new_empty.default, aten.new_empty_strided.default)
def new_zeros(x: AsIs, size: list[Dim], stride: list[Dim] | None = None) -> Numeric:
    return full(size, 0)


@_creates(aten.new_ones.default)
def new_ones(x: AsIs, size: list[Dim]) -> Numeric:
    return full(size, 1)


@_creates(aten.eye.default, aten.eye.m)
def eye(n: Dim, m: Dim | None = None) -> Tensor:
    return g.unsqueeze(g.arange(n), 1) == g.arange(n if m is None else m)


@implements(aten.one_hot.default, compute=RESULT)
def one_hot(x: Index, num_classes: Dim) -> Tensor:
    count = g.item(g.reduce_max(x)) + 1 if num_classes == -1 else num_classes
    classes = g.arange(count)
    found = g.take(classes, from_zero(x, count), 0)  # it is x, unless it fails
    return g.unsqueeze(found, -1) == classes


def _triangle_indices(row: Dim, col: Dim, offset: Dim, upper: int) -> Tensor:
    inside = op.Trilu(g.full([row, col], True, torch.bool), g.constant(offset), upper=upper)
    return op.NonZero(inside, shape=[2, None])


@implements(aten.tril_indices.default, compute=RESULT)
def tril_indices(row: Dim, col: Dim, offset: Dim) -> Tensor:
    return _triangle_indices(row, col, offset, upper=0)


@implements(aten.triu_indices.default, compute=RESULT)
def triu_indices(row: Dim, col: Dim, offset: Dim) -> Tensor:
    return _triangle_indices(row, col, offset, upper=1)


@implements(aten.arange.default, aten.arange.start, aten.arange.start_step, compute=RESULT)
def arange(*, end: Scalar, start: Scalar = 0, step: Scalar = 1) -> Tensor:
    if all(isinstance(number, int | Size) for number in (start, end, step)):
        return op.Range(g.constant(start, torch.int64), end, step, shape=[_count(start, end, step)])
    length = call().fake_result.shape[0]
    if not isinstance(length, int):
        exact = torch.float64 if call().dtype != torch.int64 else torch.int64
        first, last, stride = (g.constant(n, exact).to(torch.float64) for n in (start, end, step))
        length = g.item(op.Ceil((last - first) / stride))
    return _progression(start, step, length)


def _count(start: Dim, end: Dim, step: Dim) -> Dim | None:
    if isinstance(step, Size):
        return (end - start) // step if (end - start) % step == 0 else None
    return g.ceil_div(end - start, step) if step > 0 else g.ceil_div(start - end, -step)


@implements(prims.iota.default, compute=RESULT)
def iota(length: Dim, start: Dim, step: Dim) -> Tensor:
    return op.Range(g.constant(start), start + length * step, step, shape=[length])


def _progression(start: Scalar, step: Scalar, length: Dim) -> Tensor:
    """`start + i * step` for each i. Range would add up its steps, and so drift."""
    exact = torch.float64 if call().dtype.is_floating_point else torch.int64
    return g.arange(length).to(exact) * g.constant(step, exact) + g.constant(start, exact)


@implements(
    aten.linspace.default,
    aten.linspace.Tensor_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Scalar_Tensor,
    compute=RESULT,
    complex=PARTWISE,
)
def linspace(start: Tensor, end: Tensor, steps: Dim) -> Tensor:
    """Each half is counted from its own end, so that both ends are exact."""
    start, end = start.to(torch.float64), end.to(torch.float64)
    step = (end - start) / g.size_max(steps - 1, 1)
    index = g.arange(steps).to(torch.float64)
    in_first_half = index < g.size_max(steps // 2, 1)
    return g.where(in_first_half, start + step * index, end - step * (steps - 1 - index))


@_creates(
    aten.logspace.default,
    aten.logspace.Tensor_Tensor,
    aten.logspace.Tensor_Scalar,
    aten.logspace.Scalar_Tensor,
)
def logspace(start: Numeric, end: Numeric, steps: Dim, base: float) -> Numeric:
    if not call().dtype.is_complex:
        return op.Pow(g.constant(base, torch.float64), linspace(start, end, steps))
    exponent = Complex(linspace(start.real, end.real, steps), linspace(start.imag, end.imag, steps))
    z = exponent * cmath.log(base)
    return Complex(op.Cos(z.imag), op.Sin(z.imag)) * op.Exp(z.real)
