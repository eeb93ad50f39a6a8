"""Normalizations and softmax, where the opset lacks the operator or the kernel is wrong."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Tensor,
    assumes_finite,
    op,
    opset,
    reduce_max,
    reduce_mean,
    reduce_sum,
    reshape,
    rough_sum,
    wide,
)
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics.moments import affine, standardize

_LAYER_NORMALIZATION_SINCE = 17
_SOFTMAX_ALONG_ONE_AXIS_SINCE = 13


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


@workaround("BatchNormalization", torch.float16)
def batch_normalization(*operands: Tensor, **settings: float) -> Tensor:
    """A half batch norm in float32, since a kernel may reject parameters of another type."""
    if settings.get("training_mode"):
        return NotImplemented
    x, *parameters = (operand.to(torch.float32) for operand in operands)
    return op.BatchNormalization(x, *parameters, **settings, shape=x.shape).to(torch.float16)


@workaround("InstanceNormalization", torch.float32)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    per_channel = [x.shape[1], *[1] * (x.ndim - 2)]
    y = standardize(x, range(2, x.ndim), epsilon)[0]
    return affine(y, reshape(scale, per_channel), reshape(bias, per_channel))


@workaround("Softmax", torch.float32)
def softmax_keeping_nan(x: Tensor, *, axis: int = -1) -> Tensor:
    """Softmax that keeps NaN.

    Where the kernel gives a row of zeros, dividing by its sum is 0 / 0.
    """
    if opset() < _SOFTMAX_ALONG_ONE_AXIS_SINCE and axis % x.ndim < x.ndim - 1:
        return NotImplemented
    y = kernel("Softmax", x, axis=axis)
    return y if assumes_finite() else y / rough_sum(y, axis, keepdim=True)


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
    """RMS normalization with its weight, in exactly the spelling that ONNX Runtime fuses."""
    rows = x.to(wide(x.dtype))
    mean_square = reduce_mean(op.Pow(rows, 2.0), range(axis % x.ndim, x.ndim), keepdim=True)
    return (rows / op.Sqrt(kernel("Add", mean_square, epsilon))).to(scale.dtype) * scale
