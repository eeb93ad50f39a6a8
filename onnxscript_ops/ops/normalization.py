"""Layer, RMS, group and weight normalization."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    abs_squared,
    full,
    is_static,
    op,
    product,
    reduce_sum,
    reshape,
    wide,
)
from onnxscript_ops.numerics.moments import affine, standardize
from onnxscript_ops.numerics.rms import inverse_rms, rms_normalize
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, AsIs, aten, implements


@implements(aten.native_layer_norm.default, compute=RESULT)
def native_layer_norm(
    x: Tensor, normalized_shape: Sequence[Dim], weight: AsIs, bias: AsIs, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    first = x.ndim - len(normalized_shape)
    row, statistics = x.shape[first:], [*x.shape[:first], *[1] * len(normalized_shape)]
    if 0 in row:
        return x, full(statistics, 0, x.dtype), full(statistics, torch.nan, x.dtype)
    # LayerNormalization has float32 statistics and epsilon, and its kernels reject an empty row.
    if x.dtype == torch.float64 or not is_static(*row):
        y, mean, rstd = standardize(x.to(wide(x.dtype)), range(first, x.ndim), eps)
        return affine(y, weight, bias), mean, rstd
    if any(p is not None and p.dtype != x.dtype for p in (weight, bias)):
        x = x.to(wide(x.dtype))
    weight = full(row, 1, x.dtype) if weight is None else weight.to(x.dtype)
    bias = None if bias is None else bias.to(x.dtype)
    return op.LayerNormalization(x, weight, bias, axis=first, epsilon=eps, outputs=3, shape=x.shape)


@implements(aten.layer_norm.default, compute=RESULT)
def layer_norm(
    x: Tensor, normalized_shape: Sequence[Dim], weight: AsIs, bias: AsIs, eps: float
) -> Tensor:
    return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@implements(aten._fused_rms_norm.default, compute=WIDE)
def fused_rms_norm(
    x: Tensor, normalized_shape: Sequence[Dim], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    first = x.ndim - len(normalized_shape)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return rms_normalize(x, first, weight, eps), inverse_rms(x, first, eps)


@implements(aten.rms_norm.default, compute=WIDE)
def rms_norm(
    x: Tensor, normalized_shape: Sequence[Dim], weight: Tensor | None, eps: float | None
) -> Tensor:
    return fused_rms_norm(x, normalized_shape, weight, eps)[0]


def along_channels(vector: Tensor | None, rank: int) -> Tensor | None:
    """A vector that broadcasts along axis 1."""
    return None if vector is None else reshape(vector, [vector.numel, *[1] * (rank - 2)])


def _scale_channels(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None or bias is None or x.dtype == torch.float64:
        return affine(x, along_channels(weight, x.ndim), along_channels(bias, x.ndim))
    # One pass in place of two. The variance and epsilon add up to exactly 1.
    eps = 2.0**-10
    mean, variance = (full([x.shape[1]], value, x.dtype) for value in (0, 1 - eps))
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=eps, shape=x.shape)


def _instance_normalization(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    weight = full([x.shape[1]], 1, x.dtype) if weight is None else weight
    bias = full([x.shape[1]], 0, x.dtype) if bias is None else bias
    return op.InstanceNormalization(x, weight, bias, epsilon=eps, shape=x.shape)


def _grouped(x: Tensor, groups: Dim) -> Tensor:
    return reshape(x, [x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])])


@implements(aten.group_norm.default, compute=WIDE)
def group_norm(
    x: Tensor, groups: Dim, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if 0 in x.shape:
        return x
    if x.dtype == torch.float64:
        y = standardize(_grouped(x, groups), [2], eps)[0]
    elif groups == x.shape[1] and x.ndim > 2:
        return _instance_normalization(x, weight, bias, eps)
    else:  # faster than GroupNormalization, and in every opset
        y = _instance_normalization(_grouped(x, groups), None, None, eps)
    return _scale_channels(reshape(y, x.shape), weight, bias)


@implements(aten.native_group_norm.default, compute=WIDE)
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: Dim,
    C: Dim,
    HxW: Dim,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """N, C and HxW repeat the input's shape."""
    _, mean, rstd = standardize(_grouped(x, group), [2], eps)
    shape = [x.shape[0], group]
    return group_norm(x, group, weight, bias, eps), reshape(mean, shape), reshape(rstd, shape)


@implements(aten._weight_norm_interface.default, compute=WIDE)
def weight_norm_interface(v: Numeric, g: Numeric, dim: int) -> tuple[Numeric, Tensor]:
    """The norm is over every axis but `dim`, and for -1 over all."""
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    norm = op.Sqrt(reduce_sum(abs_squared(v), axes, keepdim=True) if axes else abs_squared(v))
    return v * (g / norm), norm


@implements(aten._weight_norm.default, compute=WIDE, complex=NATIVE)
def weight_norm(v: Numeric, g: Numeric, dim: int) -> Numeric:
    return weight_norm_interface(v, g, dim)[0]
