"""Dropout and its kin, which do nothing unless they are training."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import Dim, Numeric, Scalar, Tensor, full, where, wide
from onnxscript_ops.numerics.draws import uniform
from onnxscript_ops.ops.activation import leaky_relu
from onnxscript_ops.registry import NATIVE, WIDE, AsIs, aten, call, implements

#: The value that SELU saturates at, negated.
_SELU_FLOOR = 1.7580993408473766


def _kept(shape: Sequence[Dim], p: float, dtype: torch.dtype) -> Tensor:
    """True with probability 1 - p."""
    return uniform(shape, wide(dtype.to_real())) >= p


def _channels(x: Numeric) -> list[Dim]:
    return [*x.shape[:2], *[1] * (x.ndim - 2)]


def _scaled(x: Numeric, kept: Tensor, p: float) -> Numeric:
    factor = kept.to(wide(x.dtype.to_real())) * (1 / (1 - p) if p < 1 else 0)
    return (x.to(wide(x.dtype)) * factor).to(x.dtype)


@implements(aten.dropout.default, complex=NATIVE)
def dropout(x: Numeric, p: float, train: bool) -> Numeric:
    return _scaled(x, _kept(x.shape, p, x.dtype), p) if train and p else x


@implements(aten.feature_dropout.default, complex=NATIVE)
def feature_dropout(x: Numeric, p: float, train: bool) -> Numeric:
    return _scaled(x, _kept(_channels(x), p, x.dtype), p) if train and p else x


@implements(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or not p:
        return x, full(x.shape, True, torch.bool)
    kept = _kept(x.shape, p, x.dtype)
    return _scaled(x, kept, p), kept


@implements(aten.native_dropout_backward.default, compute=WIDE)
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


def _saturated(x: Numeric, shape: Sequence[Dim], p: float) -> Numeric:
    """Dropped elements take SELU's floor; an affine map restores the mean and the variance."""
    if p == 1:
        return x * 0
    kept = _kept(shape, p, x.dtype).to(wide(x.dtype.to_real()))
    gain = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    shift = (kept + (p - 1)) * (_SELU_FLOOR * gain)
    return (x.to(wide(x.dtype)) * (kept * gain) + shift).to(x.dtype)


@implements(aten.alpha_dropout.default, complex=NATIVE)
def alpha_dropout(x: Numeric, p: float, train: bool) -> Numeric:
    return _saturated(x, x.shape, p) if train and p else x


@implements(aten.feature_alpha_dropout.default, complex=NATIVE)
def feature_alpha_dropout(x: Numeric, p: float, train: bool) -> Numeric:
    return _saturated(x, _channels(x), p) if train and p else x


@implements(aten.rrelu_with_noise_functional.default, compute=WIDE)
def rrelu_with_noise_functional(
    x: Tensor, noise: AsIs, lower: Scalar, upper: Scalar, training: bool
) -> tuple[Tensor, Tensor]:
    if not training:
        return leaky_relu(x, (lower + upper) / 2), noise
    slopes = where(x <= 0, uniform(x.shape, x.dtype) * (upper - lower) + lower, 1)
    return x * slopes, slopes


@implements(aten.rrelu.default, compute=WIDE)
def rrelu(x: Tensor, lower: Scalar, upper: Scalar, training: bool) -> Tensor:
    return rrelu_with_noise_functional(x, None, lower, upper, training)[0]


@implements(aten.rrelu_with_noise.default, compute=WIDE)
def rrelu_with_noise(
    x: Tensor, noise: AsIs, lower: Scalar, upper: Scalar, training: bool
) -> Tensor:
    y, slopes = rrelu_with_noise_functional(x, noise, lower, upper, training)
    call().overwrite("noise", slopes)
    return y
