"""Root-mean-square normalization, in the form that runs as one kernel."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, full, is_static, op, reduce_mean
from onnxscript_ops.numerics.moments import affine, inverse_deviation


def inverse_rms(x: Tensor, first_axis: int, eps: float) -> Tensor:
    return inverse_deviation(reduce_mean(x * x, range(first_axis, x.ndim), keepdim=True), eps)


def fuses(x: Tensor, first_axis: int) -> bool:
    """Whether the fused kernels serve: they hold epsilon in float32, and reject an empty row."""
    row = x.shape[first_axis:]
    return x.dtype == torch.float32 and is_static(*row) and 0 not in row


def rms_normalize(x: Tensor, first_axis: int, weight: Tensor | None, eps: float) -> Tensor:
    """RMS normalization over the axes from `first_axis` on, whose shape the weight has."""
    if not fuses(x, first_axis):
        return affine(x * inverse_rms(x, first_axis, eps), weight, None)
    if weight is None:
        weight = full(x.shape[first_axis:], 1, x.dtype)
    return op.RMSNormalization(x, weight, axis=first_axis, epsilon=eps, shape=x.shape)
