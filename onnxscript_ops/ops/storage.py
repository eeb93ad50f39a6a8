"""Operators that see a tensor as memory: by strides, by its length, or as another dtype."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Numeric, Tensor, op
from onnxscript_ops.graph.dtypes import INTEGER_OF_WIDTH
from onnxscript_ops.numerics.gathering import gather_slices
from onnxscript_ops.numerics.scattering import scatter
from onnxscript_ops.registry import NATIVE, RESULT, AsIs, aten, call, implements
from onnxscript_ops.torch_compat.symbols import typical


def _memory_order() -> list[int]:
    """The axes of the call's first argument, from the outermost in memory to the innermost."""
    fake = call().fake_arguments["self"]
    sizes, strides = ([typical(n) for n in numbers] for numbers in (fake.shape, fake.stride()))
    order = sorted(range(fake.ndim), key=lambda axis: -strides[axis])
    expected = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != expected and 0 not in sizes:
            raise Refusal("self", "its memory has gaps or overlaps", "call .contiguous() on it")
        expected *= sizes[axis]
    return order


@implements(aten.sym_stride.int, complex=NATIVE)
def stride(x: AsIs, dim: int) -> Dim:
    order = _memory_order()
    return g.product([x.shape[axis] for axis in order[order.index(dim % x.ndim) + 1 :]])


def _addresses(x: Numeric, size: list[Dim], stride: list[Dim], offset: Dim | None) -> Tensor:
    """Where each element of a strided view lies, counted from the first element of `x`."""
    own = call().fake_arguments["self"].storage_offset()
    if offset is not None and not isinstance(own, int) and not str(own).isdigit():
        raise Refusal("self", "it begins at a dynamic place in its memory", "clone it first")
    start = 0 if offset is None else offset - int(own)
    stop = start + sum((length - 1) * step for length, step in zip(size, stride)) + 1
    outside = any(isinstance(room, int) and room < 0 for room in (start, x.numel - stop))
    if outside and 0 not in size:
        raise Refusal("size", "it reaches memory outside the tensor", "call it on the base tensor")
    addresses = g.constant(start, torch.int64)
    for axis, step in enumerate(stride):
        addresses = addresses + g.positions(size, axis) * step
    return addresses


@implements(aten.as_strided.default, complex=NATIVE)
def as_strided(
    x: Numeric, size: list[Dim], stride: list[Dim], storage_offset: Dim | None
) -> Numeric:
    memory = g.flatten(g.permute(x, _memory_order()))
    return gather_slices(memory, _addresses(x, size, stride, storage_offset), 0)


@implements(aten.as_strided_scatter.default, compute=RESULT, complex=NATIVE)
def as_strided_scatter(
    x: Numeric, src: Numeric, size: list[Dim], stride: list[Dim], storage_offset: Dim | None
) -> Numeric:
    order = _memory_order()
    laid_out, addresses = g.permute(x, order), _addresses(x, size, stride, storage_offset)
    memory = scatter(g.flatten(laid_out), g.flatten(addresses), g.flatten(g.expand(src, size)), 0)
    return g.permute(g.reshape(memory, laid_out.shape), [order.index(a) for a in range(x.ndim)])


@implements(aten.resize.default, complex=NATIVE)
def resize(x: Numeric, size: list[Dim], memory_format: Any) -> Numeric:
    """New elements, which PyTorch leaves uninitialised, are zeros."""
    if memory_format not in (None, torch.contiguous_format):
        raise Refusal("memory_format", f"{memory_format} is not implemented", "leave it out")
    if tuple(size) == x.shape:
        return x
    memory, count = g.flatten(g.permute(x, _memory_order())), g.product(size)
    memory = g.pad(memory, {0: (0, g.size_max(count - x.numel, 0))})
    return g.reshape(g.narrow(memory, 0, 0, count), size)


@implements(aten.resize_as.default, complex=NATIVE)
def resize_as(x: Numeric, the_template: AsIs, memory_format: Any) -> Numeric:
    return resize(x, list(the_template.shape), memory_format)


@implements(aten.view.dtype, torch.ops.prims.view_of_dtype.default, complex=NATIVE)
def view_dtype(x: Numeric, dtype: torch.dtype) -> Numeric:
    """Bytes are in little-endian order."""
    if dtype == x.dtype:
        return x
    if isinstance(x, g.Complex):
        pairs = view_dtype(g.flatten(x.pack(), -2 if x.ndim else -1), dtype)
        return pairs if x.ndim else g.reshape(pairs, [])
    if dtype.is_complex:
        parts = view_dtype(x if x.ndim else g.flatten(x), dtype.to_real())
        count = [parts.shape[-1] // 2] if x.ndim else []
        return g.Complex.unpack(g.reshape(parts, [*parts.shape[:-1], *count, 2]))
    bits = _reinterpreted(x, INTEGER_OF_WIDTH[x.dtype.itemsize])
    return _reinterpreted(_regrouped(bits, INTEGER_OF_WIDTH[dtype.itemsize]), dtype)


def _reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits as another dtype of the same width. A cast between integers wraps."""
    if not x.is_float and not dtype.is_floating_point:
        return x.to(dtype)
    return op.BitCast(x, to=dtype, shape=x.shape)


def _regrouped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes along the last axis as integers of another width."""
    have, want = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    if have == want:
        return x
    narrow, wide = sorted((have, want))
    place_values = g.constant([1 << shift for shift in range(0, wide, narrow)], torch.int64)
    x, count = x.to(torch.int64), wide // narrow
    if want < have:
        return g.flatten((g.unsqueeze(x, -1) // place_values).to(dtype), -2)
    digits = g.reshape(x % (1 << narrow), [*x.shape[:-1], x.shape[-1] // count, count])
    terms = digits * place_values
    return sum((terms[..., i] for i in range(1, count)), terms[..., 0]).to(dtype)
