"""Putting pooled values back where their indices say that they came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxscript_ops.graph import Dim, Tensor, flatten, full, product, reshape, wide
from onnxscript_ops.numerics.indices import from_zero
from onnxscript_ops.numerics.scattering import scatter
from onnxscript_ops.ops.pooling import Sizes, by_rank
from onnxscript_ops.registry import RESULT, AsIs, Index, aten, implements


@implements(aten.max_unpool2d.default, aten.max_unpool3d.default, compute=RESULT)
def max_unpool(
    x: Tensor,
    indices: Index,
    output_size: Sequence[Dim],
    stride: Sizes = (),  # `output_size` has taken account of these two
    padding: Sizes = (),
) -> Tensor:
    return _placed(x, from_zero(indices, product(output_size)), output_size, None)


@by_rank(
    None,
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
)
def max_pool_backward(
    grad_output: Tensor,
    x: AsIs,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Index,
    *,
    rank: int,
) -> Tensor:
    return _placed(grad_output.to(wide(grad_output.dtype)), indices, x.shape[-rank:], "add")


def _placed(x: Tensor, indices: Tensor, plane: Sequence[Dim], reduction: Any) -> Tensor:
    """Planes of zeros, with the elements of `x` at their `indices`."""
    batch = x.shape[: -len(plane)]
    zeros = full([*batch, product(plane)], 0, x.dtype)
    axis = len(batch)
    filled = scatter(zeros, flatten(indices, axis), flatten(x, axis), axis, reduction)
    return reshape(filled, [*batch, *plane])
