"""Maxima, minima and rankings, where the kernel is wrong at the ends of a type's range."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, op, reduce_all, reshape, take_along, where
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.lowering.workarounds.reduction import bare_reduction, is_plain, listed_axes
from onnxscript_ops.numerics.accumulation import reduced_shape

_HALF_WORD = 2**32
_BEYOND_FLOAT32 = 1e300


def _extreme(
    op_type: str, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not is_plain(axes, noop_with_empty_axes):
        return NotImplemented
    axes = listed_axes(x, axes)
    found = (_of_floats if x.is_float else _of_int64)(op_type, x, axes)
    return reshape(found, reduced_shape(x.shape, axes, bool(keepdims)))


def _of_floats(op_type: str, x: Tensor, axes: list[int]) -> Tensor:
    weakest = -torch.inf if op_type == "ReduceMax" else torch.inf
    return where(reduce_all(x == weakest, axes, True), weakest, bare_reduction(op_type, x, axes, 1))


def _of_int64(op_type: str, x: Tensor, axes: list[int]) -> Tensor:
    """An int64 extreme, by the high halves and then the low. float64 holds either half exactly."""
    high, low = x // _HALF_WORD, x % _HALF_WORD
    best = bare_reduction(op_type, high, axes, 1)
    rivals = where(high == best, low, 0 if op_type == "ReduceMax" else _HALF_WORD)
    return best * _HALF_WORD + bare_reduction(op_type, rivals, axes, 1)


for _op_type in ("ReduceMax", "ReduceMin"):
    workaround(_op_type, torch.float32, torch.float64, torch.int64)(
        functools.partial(_extreme, _op_type)
    )


@workaround("TopK", torch.float32)
def top_k_of_finite_keys(x: Tensor, count: Any, *, axis: int = -1, **options: Any) -> list[Tensor]:
    keys = op.Clip(x.to(torch.float64), -_BEYOND_FLOAT32, _BEYOND_FLOAT32)
    _, order = kernel("TopK", keys, count, axis=axis, **options, outputs=2)
    return [take_along(x, order, axis), order]
