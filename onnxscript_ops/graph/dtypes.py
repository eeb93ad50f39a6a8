"""PyTorch's dtypes, which are used throughout, and their ONNX counterparts."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
#: By its size in bytes, the integer that holds the bits of another type.
INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_TO_ONNX = {
    torch.bool: ir.DataType.BOOL,
    torch.uint8: ir.DataType.UINT8,
    torch.uint16: ir.DataType.UINT16,
    torch.uint32: ir.DataType.UINT32,
    torch.uint64: ir.DataType.UINT64,
    torch.int8: ir.DataType.INT8,
    torch.int16: ir.DataType.INT16,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float32: ir.DataType.FLOAT,
    torch.float64: ir.DataType.DOUBLE,
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.float8_e4m3fnuz: ir.DataType.FLOAT8E4M3FNUZ,
    torch.float8_e5m2: ir.DataType.FLOAT8E5M2,
    torch.float8_e5m2fnuz: ir.DataType.FLOAT8E5M2FNUZ,
}
FROM_ONNX = {onnx_type: dtype for dtype, onnx_type in _TO_ONNX.items()}
FROM_SCHEMA = {f"tensor({onnx_type.name.lower()})": dtype for dtype, onnx_type in _TO_ONNX.items()}


def to_onnx(dtype: torch.dtype) -> ir.DataType:
    if dtype not in _TO_ONNX:
        raise Refusal("dtype", f"ONNX has no type for {dtype}", "cast to another dtype first")
    return _TO_ONNX[dtype]


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic on `dtype`."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype in HALVES else dtype


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest value of a dtype. A float's are the infinities."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def holds(outer: torch.dtype, inner: torch.dtype) -> bool:
    """Whether every value of `inner` is exactly a value of `outer`."""
    if outer == inner or inner == torch.bool:
        return True
    if inner.is_floating_point:
        return outer in (torch.float32, torch.float64) and outer.itemsize > inner.itemsize
    if outer.is_floating_point:
        return torch.iinfo(inner).max < 2 / torch.finfo(outer).eps
    (low, high), (lowest, highest) = extremes(inner), extremes(outer)
    return lowest <= low and high <= highest
