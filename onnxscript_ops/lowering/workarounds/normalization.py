"""Normalizations and softmax, where the opset lacks the operator or the kernel is wrong."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Tensor,
    op,
    opset,
    reduce_max,
    reduce_mean,
    reduce_sum,
    wide,
)
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics.moments import affine, standardize

_LAYER_NORMALIZATION_SINCE = 17


@workaround("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    axes, dtype = range(axis % x.ndim, x.ndim), x.dtype
    x = x.to(wide(dtype))
    if opset() < _LAYER_NORMALIZATION_SINCE or dtype == torch.float64:
        y, mean, rstd = standardize(x, axes, epsilon)
        return affine(y, scale, bias).to(dtype), mean.to(torch.float32), rstd.to(torch.float32)
    # A kernel that takes the variance as E[x²] - E[x]² is right once the mean is near 0.
    mean = reduce_mean(x, axes, keepdim=True)
    parameters = [p.to(x.dtype) for p in (scale, bias) if p is not None]
    y, rest, rstd = kernel(
        "LayerNormalization", x - mean, *parameters, axis=axis, epsilon=epsilon, outputs=3
    )
    return y.to(dtype), mean + rest, rstd


@workaround("Softmax", torch.float64)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    powers = op.Exp(x - reduce_max(x, axis, keepdim=True))
    return powers / reduce_sum(powers, axis, keepdim=True)


@workaround("LogSoftmax", torch.float64)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    shifted = x - reduce_max(x, axis, keepdim=True)
    return shifted - op.Log(reduce_sum(op.Exp(shifted), axis, keepdim=True))


@workaround("RMSNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    """ONNX Runtime fuses exactly this spelling, with the weight."""
    rows = x.to(wide(x.dtype))
    mean_square = reduce_mean(op.Pow(rows, 2.0), range(axis % x.ndim, x.ndim), keepdim=True)
    return (rows / op.Sqrt(kernel("Add", mean_square, epsilon))).to(scale.dtype) * scale
