"""Tensors as the workers' protocol holds them: an ONNX element type, a shape and bytes."""

from __future__ import annotations

from typing import Any

import torch

TORCH_TYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    14: torch.complex64,
    15: torch.complex128,
    16: torch.bfloat16,
    17: torch.float8_e4m3fn,
    18: torch.float8_e4m3fnuz,
    19: torch.float8_e5m2,
    20: torch.float8_e5m2fnuz,
}
ONNX_TYPES = {dtype: code for code, dtype in TORCH_TYPES.items()}


def to_bytes(tensor: torch.Tensor) -> Any:
    """The elements in row-major order, without a copy where they already lie so."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` keeps any stride where there is one element or none
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def from_bytes(element_type: int, shape: list[int], data: Any) -> torch.Tensor:
    dtype = TORCH_TYPES[element_type]
    if len(data) == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).reshape(shape)
