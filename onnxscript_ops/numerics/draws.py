"""Random numbers. No node has a seed, so the runtime's own seed decides what a process draws."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import Dim, Tensor, full, op


def uniform(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """Evenly spread over [0, 1), in float32 or float64."""
    return op.RandomUniformLike(full(shape, 0, dtype), shape=shape)


def normal(shape: Sequence[Dim], dtype: torch.dtype) -> Tensor:
    """With mean 0 and variance 1, in float32 or float64."""
    return op.RandomNormalLike(full(shape, 0, dtype), shape=shape)
