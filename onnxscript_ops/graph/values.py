"""Making tensors, and choosing between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph.builder import natural_dtype
from onnxscript_ops.graph.complex import Complex, convert
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.inference import broadcast_shape
from onnxscript_ops.graph.operators import op
from onnxscript_ops.graph.parts import Numeric
from onnxscript_ops.graph.shapes import expand, reshape
from onnxscript_ops.graph.size import Dim, Read, Size, of
from onnxscript_ops.graph.tensor import Scalar, Tensor

_LONGEST_STORED_RANGE = 256


def constant(contents: Any, dtype: torch.dtype | None = None) -> Numeric:
    """A number, a Size, a list of them, a numpy array or a torch tensor, as a tensor."""
    dtype = dtype or (
        torch.complex128 if isinstance(contents, complex) else natural_dtype(contents)
    )
    if isinstance(contents, torch.Tensor) and contents.is_complex():
        contents = contents.resolve_conj()
        contents = Complex(constant(contents.real), constant(contents.imag))
    return convert(contents, dtype)


def full(shape: Sequence[Dim], value: Scalar, dtype: torch.dtype) -> Numeric:
    return expand(convert(value, dtype), shape)


def full_like(x: Numeric, value: Scalar) -> Numeric:
    return full(x.shape, value, x.dtype)


def arange(length: Dim) -> Tensor:
    """0, 1, ..., length - 1 as int64."""
    if isinstance(length, int) and length <= _LONGEST_STORED_RANGE:
        return constant(torch.arange(length, device="cpu"))
    return op.Range(constant(0), length, 1, shape=[length])


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's position along an axis, in a form that broadcasts against `shape`."""
    return reshape(arange(shape[axis]), [shape[axis]] + [1] * (len(shape) - axis % len(shape) - 1))


def item(x: Tensor | Dim, *, is_count: bool = False) -> Dim:
    """The one integer in a tensor, for use as a size. A count is known not to be negative."""
    if isinstance(x, int | Size):
        return x
    if x.value is not None:
        return int(x.value.item())
    if x.entries is not None:
        return x.entries[0]
    read = Read(current().fresh_name("n"), x, None, is_count)
    return current().memo.setdefault((item, x.ir), of(read))


def counter(x: Tensor, largest: int) -> Dim:
    """`item`, for an integer that is known to lie between 0 and `largest`."""
    read = Read(current().fresh_name("n"), x, None, True, largest)
    return current().memo.setdefault((item, x.ir), of(read))


def where(condition: Tensor | bool, a: Any, b: Any) -> Numeric:
    """`torch.where`. At least one of `a` and `b` is a tensor, which gives the dtype."""
    like = next((x for x in (a, b) if isinstance(x, Complex)), None)
    if isinstance(condition, bool):
        condition = constant(condition)
    if like is not None:
        a, b = (_parts(x) for x in (a, b))
        dtype = like.real.dtype
        return Complex(*(where(condition, convert(x, dtype), y) for x, y in zip(a, b)))
    if condition.literal is not None:
        _, a, b = current().request("Where", condition, a, b).inputs
        chosen = a if condition.literal else b
        if list(chosen.shape) == broadcast_shape(a.shape, b.shape):
            return chosen
    return op.Where(condition, a, b)


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)


def isnan(x: Tensor) -> Tensor:
    return op.IsNaN(x) if x.is_float else full(x.shape, False, torch.bool)


def isinf(x: Tensor) -> Tensor:
    return op.IsInf(x) if x.is_float else full(x.shape, False, torch.bool)


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < torch.inf if x.is_float else full(x.shape, True, torch.bool)
