"""Distances and similarities between vectors."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import (
    Numeric,
    Tensor,
    arange,
    broadcast,
    broadcast_shape,
    cond,
    flatten,
    full,
    isfinite,
    loop,
    move_axis,
    op,
    product,
    reduce_all,
    reduce_sum,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.elementary import maximum
from onnxscript_ops.numerics.norms import vector_norm
from onnxscript_ops.registry import NATIVE, WIDE, aten, implements

#: The most differences that are held at once, if they are more than the result has elements.
_MOST_DIFFERENCES = 1 << 16
#: Up to this many coordinates, as for points in space, the loop over them is written out.
_MOST_UNROLLED = 4
#: The values of `compute_mode`.
_ALWAYS_MATMUL, _NEVER_MATMUL = 1, 2
#: Relative to the squared lengths, a smaller squared distance is float64's rounding error.
_GRAM_NOISE = 2.0**-48


@implements(aten.dist.default, compute=WIDE, complex=NATIVE)
def dist(x: Numeric, other: Numeric, p: float) -> Tensor:
    return vector_norm(x - other, p)


@implements(aten.cosine_similarity.default, compute=WIDE)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    rank = max(x1.ndim, x2.ndim)
    x1, x2 = (unsqueeze(x, *range(rank - x.ndim)) for x in (x1, x2))
    if rank and x1.shape[dim] != x2.shape[dim]:  # the lengths are those of the stretched vectors
        x1, x2 = broadcast(x1, x2)
    first, second = (x / op.Max(vector_norm(x, 2, dim, True), eps) for x in (x1, x2))
    return reduce_sum(first * second, dim)


def _by_coordinate(x: Tensor, y: Tensor, p: float) -> Tensor:
    """Distances one coordinate at a time, so that nothing larger than the result is held."""
    shape = [*broadcast_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2]]
    xs, ys = unsqueeze(move_axis(x, -1, 0), -1), unsqueeze(move_axis(y, -1, 0), -2)

    def with_coordinate(index: Tensor | int, total: Tensor) -> list[Tensor]:
        gap = xs[index] - ys[index]
        if p == 2:
            return [total + gap * gap]
        if math.isinf(p):
            return [maximum(total, abs(gap))]
        if p == 0:
            return [total + (gap != 0).to(gap.dtype)]
        return [total + (abs(gap) if p == 1 else abs(gap) ** float(p))]

    width, total = x.shape[-1], full(shape, 0, x.dtype)
    if isinstance(width, int) and width <= _MOST_UNROLLED:
        for index in range(width):
            (total,) = with_coordinate(index, total)
    else:
        (total,) = loop(width, with_coordinate, [total])
    total.refine(shape)
    if p in (0, 1, math.inf):
        return total
    return op.Sqrt(total) if p == 2 else total ** (1 / p)


def _by_product(x: Tensor, y: Tensor) -> Tensor:
    """Distances by |x|² + |y|² - 2 x·y, in float64, since that cancels half of the digits."""
    dtype, x, y = x.dtype, x.to(torch.float64), y.to(torch.float64).mT
    lengths = reduce_sum(x * x, -1, True) + reduce_sum(y * y, -2, True)
    squared = lengths + (-2 * x) @ y
    return op.Sqrt(where(squared > lengths * _GRAM_NOISE, squared, 0)).to(dtype)


@implements(aten.cdist.default, aten._cdist_forward.default, compute=WIDE)
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    shape = [*broadcast_shape(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2]]
    width = x1.shape[-1]
    differences = product(shape) * width
    if differences == 0:
        return full(shape, 0, x1.dtype)
    if isinstance(differences, int) and differences <= _MOST_DIFFERENCES:
        return vector_norm(unsqueeze(x1, -2) - unsqueeze(x2, -3), p, -1)
    narrow_points = isinstance(width, int) and width <= _MOST_UNROLLED
    too_coarse = x1.dtype == torch.float64 and compute_mode != _ALWAYS_MATMUL
    if p != 2 or narrow_points or too_coarse or compute_mode == _NEVER_MATMUL:
        return _by_coordinate(x1, x2, p)
    finite = reduce_all(isfinite(x1)) & reduce_all(isfinite(x2))
    distances = cond(finite, lambda: _by_product(x1, x2), lambda: _by_coordinate(x1, x2, p))
    distances.refine(shape)
    return distances


@implements(aten._euclidean_dist.default, compute=WIDE)
def euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    return cdist(x1, x2, 2, _ALWAYS_MATMUL)


@implements(aten.pdist.default, aten._pdist_forward.default, compute=WIDE)
def pdist(x: Tensor, p: float) -> Tensor:
    count = x.shape[0]
    above_diagonal = flatten(unsqueeze(arange(count), 1) < arange(count))
    pairs = count * (count - 1) // 2
    return op.Compress(flatten(cdist(x, x, p)), above_diagonal, axis=0, shape=[pairs])
