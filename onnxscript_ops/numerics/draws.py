"""Random numbers. No node has a seed, so the runtime's own seed decides what a process draws."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import Dim, Tensor, full, op

#: How many bits of an integer are taken from one draw.
_TRUSTED_BITS = 16


def uniform(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """Draws that are evenly spread over [0, 1), in float32 or float64."""
    return op.RandomUniformLike(full(shape, 0, dtype), shape=shape)


def normal(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """Normal draws with mean 0 and variance 1, in float32 or float64."""
    return op.RandomNormalLike(full(shape, 0, dtype), shape=shape)


def open_uniform(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """Uniform draws that are never 0, so that their logarithm is finite, and never 1."""
    eps = torch.finfo(dtype).eps
    return uniform(shape, dtype) * (1 - eps) + eps / 2


def exponential(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """Exponential draws with mean 1. They are positive and finite."""
    return -op.Log(open_uniform(shape, dtype))


def below(shape: Sequence[Dim], limit: Dim | Tensor) -> Tensor:
    """Integers from 0 to `limit - 1`, as int64."""
    if isinstance(limit, int) and limit <= 1 << _TRUSTED_BITS:
        # Only a power of two divides the values of a float32 evenly.
        dtype = torch.float64 if limit & (limit - 1) else torch.float32
        return (uniform(shape, dtype) * limit).to(torch.int64)
    return bits(shape) % limit


def bits(shape: Sequence[Dim]) -> Tensor:
    """Integers of 63 random bits."""
    total = below(shape, 1 << 15)
    for _ in range(3):
        total = total * (1 << _TRUSTED_BITS) + below(shape, 1 << _TRUSTED_BITS)
    return total
