"""Comparisons, and tests of what kind of number an element is."""

from __future__ import annotations

import math
from typing import Any

import torch

from onnxscript_ops import graph
from onnxscript_ops.graph import Complex, Numeric, Scalar, Tensor, convert, full
from onnxscript_ops.numerics import elementary
from onnxscript_ops.registry import COMMON, NATIVE, aten, implements


def tensor_and_scalar(*packets: Any) -> list[Any]:
    return [overload for packet in packets for overload in (packet.Tensor, packet.Scalar)]


@implements(*tensor_and_scalar(aten.eq), compute=COMMON, complex=NATIVE)
def eq(a: Numeric, b: Numeric) -> Tensor:
    return (a.real == b.real) & (a.imag == b.imag) if isinstance(a, Complex) else a == b


@implements(*tensor_and_scalar(aten.ne, aten.not_equal), compute=COMMON, complex=NATIVE)
def ne(a: Numeric, b: Numeric) -> Tensor:
    return ~eq(a, b)


@implements(*tensor_and_scalar(aten.lt, aten.less), compute=COMMON)
def lt(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@implements(*tensor_and_scalar(aten.le, aten.less_equal), compute=COMMON)
def le(a: Tensor, b: Tensor) -> Tensor:
    return a <= b


@implements(*tensor_and_scalar(aten.gt, aten.greater), compute=COMMON)
def gt(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@implements(*tensor_and_scalar(aten.ge, aten.greater_equal), compute=COMMON)
def ge(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@implements(aten.isnan.default, complex=NATIVE)
def isnan(x: Numeric) -> Tensor:
    return isnan(x.real) | isnan(x.imag) if isinstance(x, Complex) else graph.isnan(x)


@implements(aten.isinf.default, complex=NATIVE)
def isinf(x: Numeric) -> Tensor:
    return isinf(x.real) | isinf(x.imag) if isinstance(x, Complex) else graph.isinf(x)


@implements(aten.isfinite.default, complex=NATIVE)
def isfinite(x: Numeric) -> Tensor:
    return isfinite(x.real) & isfinite(x.imag) if isinstance(x, Complex) else graph.isfinite(x)


@implements(aten.isposinf.default)
def isposinf(x: Tensor) -> Tensor:
    return x == math.inf if x.is_float else full(x.shape, False, torch.bool)


@implements(aten.isneginf.default)
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf if x.is_float else full(x.shape, False, torch.bool)


@implements(aten.isreal.default, complex=NATIVE)
def isreal(x: Numeric) -> Tensor:
    return x.imag == 0 if isinstance(x, Complex) else full(x.shape, True, torch.bool)


@implements(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return elementary.signbit(x)


@implements(aten.isclose.default, compute=COMMON, complex=NATIVE)
def isclose(a: Numeric, b: Numeric, rtol: Scalar, atol: Scalar, equal_nan: bool) -> Tensor:
    close = eq(a, b)
    if equal_nan:
        close = close | (isnan(a) & isnan(b))
    if rtol == 0 and atol == 0:
        return close
    if isinstance(a, Complex):
        error, size = elementary.complex_abs(a - b), elementary.complex_abs(b)
    else:
        dtype = a.dtype if a.is_float else torch.get_default_dtype()
        error, size = abs(a.to(dtype) - b.to(dtype)), abs(b.to(dtype))
    relative = (size.to(graph.wide(size.dtype)) * rtol).to(size.dtype)
    return close | (graph.isfinite(error) & (error <= relative + convert(atol, size.dtype)))
