"""Batch and instance normalization, in inference and in training."""

from __future__ import annotations

from typing import NamedTuple

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Tensor,
    flatten,
    full,
    op,
    product,
    reduce_mean,
    reshape,
    where,
    wide,
)
from onnxscript_ops.numerics.moments import affine, centred_moments, inverse_deviation
from onnxscript_ops.ops.normalization import along_channels, group_norm
from onnxscript_ops.registry import RESULT, AsIs, aten, call, implements


class _Normalized(NamedTuple):
    output: Tensor
    mean: Tensor
    rstd: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None


def _with_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    if 0 in x.shape:
        return x
    weight = full(mean.shape, 1, mean.dtype) if weight is None else weight
    bias = full(mean.shape, 0, mean.dtype) if bias is None else bias
    if any(p.dtype != x.dtype for p in (weight, bias, mean, var)):
        x, weight, bias, mean, var = (t.to(wide(x.dtype)) for t in (x, weight, bias, mean, var))
    if x.dtype == torch.float64:  # the attribute is a float32
        var, eps = var + eps, 0.0
    return op.BatchNormalization(x, weight, bias, mean, var, epsilon=eps, shape=x.shape)


def _moved(running: Tensor | None, observed: Tensor, momentum: float) -> Tensor | None:
    if running is None:
        return None
    return momentum * observed + (1 - momentum) * running.to(observed.dtype)


def _with_batch_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> _Normalized:
    axes = [0, *range(2, x.ndim)]
    centred, mean, variance = centred_moments(x.to(wide(x.dtype)), axes)
    rstd = inverse_deviation(variance, eps)
    scale = affine(rstd, along_channels(weight, x.ndim), None)
    count = full([], product([x.shape[axis] for axis in axes]), mean.dtype)
    updated = [
        _moved(running_mean, flatten(mean), momentum),
        _moved(running_var, flatten(variance) * (1 + 1 / (count - 1)), momentum),
    ]
    # An empty batch leaves the running statistics as they were.
    new_mean, new_var = (
        None if old is None else where(count == 0, old.to(mean.dtype), new)
        for old, new in zip((running_mean, running_var), updated)
    )
    output = affine(centred, scale, along_channels(bias, x.ndim))
    return _Normalized(output, flatten(mean), flatten(rstd), new_mean, new_var)


def _normalize(
    x: Tensor,
    weight: AsIs,
    bias: AsIs,
    running_mean: AsIs,
    running_var: AsIs,
    training: bool,
    momentum: float,
    eps: float,
) -> _Normalized:
    if training:
        return _with_batch_statistics(x, weight, bias, running_mean, running_var, momentum, eps)
    output = _with_running_statistics(x, weight, bias, running_mean, running_var, eps)
    fakes = call().fake_result
    if isinstance(fakes, torch.Tensor) or _is_empty(fakes[1]):  # the CPU saves no statistics
        mean = rstd = full([0], 0, x.dtype)
    else:
        mean, rstd = running_mean, inverse_deviation(running_var.to(wide(x.dtype)), eps)
    return _Normalized(output, mean, rstd, running_mean, running_var)


def _is_empty(fake: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in fake.shape)


def _overwrite(running_mean: Tensor | None, running_var: Tensor | None) -> None:
    for name, value in (("running_mean", running_mean), ("running_var", running_var)):
        if value is not None:
            call().overwrite(name, value)


def _reserve() -> Tensor:
    """The workspace that cuDNN would keep for the backward pass."""
    return full([0], 0, torch.uint8)


@implements(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, compute=RESULT)
def native_batch_norm(
    x: Tensor,
    weight: AsIs,
    bias: AsIs,
    running_mean: AsIs,
    running_var: AsIs,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    result = _normalize(x, weight, bias, running_mean, running_var, training, momentum, eps)
    if training:
        _overwrite(result.running_mean, result.running_var)
    return result[:3]


@implements(aten.batch_norm.default, compute=RESULT)
def batch_norm(
    x: Tensor,
    weight: AsIs,
    bias: AsIs,
    running_mean: AsIs,
    running_var: AsIs,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    return native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)[0]


implements(aten._native_batch_norm_legit_functional.default, compute=RESULT)(_normalize)


@implements(aten._native_batch_norm_legit.no_stats, compute=RESULT)
def batch_norm_no_stats(
    x: Tensor, weight: AsIs, bias: AsIs, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    if not training:
        raise Refusal("training", "inference needs running statistics", "pass training=True")
    return _with_batch_statistics(x, weight, bias, None, None, momentum, eps)[:3]


@implements(aten._native_batch_norm_legit_no_training.default, compute=RESULT)
def batch_norm_no_training(
    x: Tensor, weight: AsIs, bias: AsIs, mean: AsIs, var: AsIs, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return _normalize(x, weight, bias, mean, var, False, momentum, eps)[:3]


@implements(aten._batch_norm_no_update.default, compute=RESULT)
def batch_norm_no_update(
    x: Tensor, weight: AsIs, bias: AsIs, mean: AsIs, var: AsIs, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return *batch_norm_no_training(x, weight, bias, mean, var, momentum, eps), _reserve()


@implements(aten._batch_norm_with_update.default, compute=RESULT)
def batch_norm_with_update(
    x: Tensor, weight: AsIs, bias: AsIs, mean: AsIs, var: AsIs, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return *native_batch_norm(x, weight, bias, mean, var, True, momentum, eps), _reserve()


@implements(aten._batch_norm_with_update_functional.default, compute=RESULT)
def batch_norm_with_update_functional(
    x: Tensor, weight: AsIs, bias: AsIs, mean: AsIs, var: AsIs, momentum: float, eps: float
) -> tuple[Tensor | None, ...]:
    result = _with_batch_statistics(x, weight, bias, mean, var, momentum, eps)
    return *result[:3], _reserve(), *result[3:]


@implements(aten.instance_norm.default, compute=RESULT)
def instance_norm(
    x: Tensor,
    weight: AsIs,
    bias: AsIs,
    running_mean: AsIs,
    running_var: AsIs,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not use_input_stats:
        return _with_running_statistics(x, weight, bias, running_mean, running_var, eps)
    x = x.to(wide(x.dtype))
    weight, bias = (None if p is None else p.to(x.dtype) for p in (weight, bias))
    count = full([], product(x.shape[2:]), x.dtype)
    _, *moments = centred_moments(reshape(x, [*x.shape[:2], product(x.shape[2:])]), [2])
    mean, variance = (flatten(reduce_mean(moment, 0)) for moment in moments)
    _overwrite(
        _moved(running_mean, mean, momentum),
        _moved(running_var, variance * (1 + 1 / (count - 1)), momentum),
    )
    return group_norm(x, x.shape[1], weight, bias, eps)
