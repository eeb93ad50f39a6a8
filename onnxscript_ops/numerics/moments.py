"""Means and variances, as the normalizations use them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript_ops.graph import Tensor, op, reduce_mean


def centred_moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """x - mean, the mean, and the biased variance. The last two keep the reduced axes."""
    mean = reduce_mean(x, axes, keepdim=True)
    centred = x - mean
    return centred, mean, reduce_mean(centred * centred, axes, keepdim=True)


def inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return op.Reciprocal(op.Sqrt(variance + eps))


def standardize(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation.

    Runtimes fuse the spelling with Pow and Div into a kernel whose statistics are float32, and in
    old versions uncentred. They leave this one alone.
    """
    centred, mean, variance = centred_moments(x, axes)
    rstd = inverse_deviation(variance, eps)
    return centred * rstd, mean, rstd


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)
