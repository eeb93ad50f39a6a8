"""ONNX's reductions. `axes` is an axis or a list; None and [] mean every axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.parts import Numeric, partwise
from onnxscript_ops.graph.shapes import axes_of, product, reshape
from onnxscript_ops.graph.size import is_static, size_min
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.graph.values import constant, full

Axes: TypeAlias = int | Sequence[int] | None


def _reduce(
    op_type: str, x: Tensor, axes: Axes, keepdim: bool, of_nothing: float, tolerant: bool = False
) -> Tensor:
    axes = axes_of(axes, x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not keepdim:
        shape = [size for axis, size in enumerate(shape) if axis not in axes]
    if 0 in x.shape:
        return full(shape, of_nothing, x.dtype)
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, shape)
    return current().emit(op_type, x, axes, keepdims=int(keepdim), shape=shape, tolerant=tolerant)


@partwise
def reduce_sum(x: Numeric, axes: Axes = None, keepdim: bool = False) -> Numeric:
    return _reduce("ReduceSum", x, axes, keepdim, 0)


@partwise
def reduce_mean(x: Numeric, axes: Axes = None, keepdim: bool = False) -> Numeric:
    count = product([x.shape[axis] for axis in axes_of(axes, x.ndim)])
    if is_static(count):
        return _reduce("ReduceMean", x, axes, keepdim, torch.nan)
    # ReduceMean leaves the mean of nothing undefined; 0 / 0 is NaN. A sum and its count would
    # overflow in a graph that is converted to float16.
    mean = _reduce("ReduceMean", x.to(dtypes.wide(x.dtype)), axes, keepdim, torch.nan)
    one = constant(size_min(count, 1), mean.dtype)
    return (mean * (one / one)).to(x.dtype)


def reduce_prod(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _reduce("ReduceProd", x, axes, keepdim, 1)


def reduce_max(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """The maximum along some axes. ONNX does not say what becomes of NaN."""
    return _reduce("ReduceMax", x, axes, keepdim, dtypes.extremes(x.dtype)[0])


def reduce_min(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """The minimum along some axes. ONNX does not say what becomes of NaN."""
    return _reduce("ReduceMin", x, axes, keepdim, dtypes.extremes(x.dtype)[1])


def rough_sum(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """A sum of float32 or float64 whose last digits do not matter, and so may drift."""
    return _reduce("ReduceSum", x, axes, keepdim, 0, tolerant=True)


def reduce_any(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether any element is nonzero.

    It counts in float32, the one type that every runtime reduces.
    """
    return rough_sum(x.to(torch.bool).to(torch.float32), axes, keepdim) > 0


def reduce_all(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return ~reduce_any(~x.to(torch.bool), axes, keepdim)
