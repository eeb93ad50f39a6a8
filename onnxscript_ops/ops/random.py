"""Random sampling. A graph draws from PyTorch's distributions, but not PyTorch's numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Scalar,
    Tensor,
    broadcast_shape,
    constant,
    extremes,
    full,
    item,
    loop,
    narrow,
    op,
    replaced,
    take_along,
    where,
    wide,
)
from onnxscript_ops.numerics import draws
from onnxscript_ops.numerics.ordering import cumsum, sort
from onnxscript_ops.registry import NATIVE, RESULT, WIDE, AsIs, aten, call, implements

Shape = Sequence[Dim]


def _each_part(draw: Callable[[torch.dtype], Tensor]) -> Numeric:
    """A tensor of the result's dtype, whose parts are drawn apart if it is complex."""
    dtype = call().dtype
    return (
        Complex(draw(dtype.to_real()), draw(dtype.to_real())) if dtype.is_complex else draw(dtype)
    )


def _affine(x: Tensor, scale: Scalar, shift: Scalar) -> Tensor:
    x = x if isinstance(scale, int | float) and scale == 1 else x * scale
    return x if isinstance(shift, int | float) and shift == 0 else x + shift


@implements(aten.rand.default, aten.rand.generator, compute=RESULT, complex=NATIVE)
def rand(size: Shape, *, low: Scalar = 0, high: Scalar = 1) -> Numeric:
    def draw(dtype: torch.dtype) -> Tensor:
        unit = draws.uniform(size, wide(dtype))
        x = _affine(unit, high - low, low).to(dtype)
        return x if x is unit else where(x < high, x, low)  # rounding can reach the open end

    return _each_part(draw)


@implements(aten.rand_like.default, aten.rand_like.generator, compute=RESULT, complex=NATIVE)
def rand_like(x: AsIs) -> Numeric:
    return rand(x.shape)


@implements(aten.uniform.default, compute=RESULT, complex=NATIVE)
def uniform(x: AsIs, low: Scalar, high: Scalar) -> Numeric:
    return rand(x.shape, low=low, high=high)


@implements(torch.ops.prims.uniform.default, compute=RESULT, complex=NATIVE)
def prims_uniform(shape: Shape, low: Scalar, high: Scalar, stride: Shape) -> Numeric:
    return rand(shape, low=low, high=high)


@implements(
    aten.randn.default, aten.randn.generator, aten.normal.float_float, compute=WIDE, complex=NATIVE
)
def randn(*, size: Shape, mean: Scalar = 0, std: Scalar = 1) -> Numeric:
    std = std * math.sqrt(0.5) if call().dtype.is_complex else std
    return _each_part(lambda dtype: _affine(draws.normal(size, dtype), std, mean))


@implements(
    aten.randn_like.default,
    aten.randn_like.generator,
    aten.normal_functional.default,
    compute=WIDE,
    complex=NATIVE,
)
def randn_like(x: AsIs, *, mean: Scalar = 0, std: Scalar = 1) -> Numeric:
    return randn(size=x.shape, mean=mean, std=std)


@implements(torch.ops.prims.normal.default, compute=WIDE, complex=NATIVE)
def prims_normal(shape: Shape, mean: Scalar, std: Scalar) -> Numeric:
    return randn(size=shape, mean=mean, std=std)


@implements(
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    compute=WIDE,
    complex=NATIVE,
)
def normal(mean: Numeric, std: Numeric) -> Numeric:
    return randn(size=broadcast_shape(mean.shape, std.shape)) * std + mean


@implements(aten.log_normal.default, compute=WIDE)
def log_normal(x: AsIs, mean: float, std: float) -> Tensor:
    return op.Exp(randn(size=x.shape, mean=mean, std=std))


@implements(aten.exponential.default, compute=WIDE)
def exponential(x: AsIs, lambd: float) -> Tensor:
    return _affine(draws.exponential(x.shape, call().dtype), 1 / lambd, 0)


@implements(aten.cauchy.default, compute=WIDE)
def cauchy(x: AsIs, median: float, sigma: float) -> Tensor:
    angle = (draws.open_uniform(x.shape, call().dtype) - 0.5) * math.pi
    return _affine(op.Sin(angle) / op.Cos(angle), sigma, median)


@implements(aten.geometric.default, compute=RESULT)
def geometric(x: AsIs, p: float) -> Tensor:
    return op.Ceil(draws.exponential(x.shape, torch.float64) / -math.log1p(-p))


@implements(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor, compute=RESULT)
def bernoulli(x: AsIs, p: AsIs = None) -> Tensor:
    p = constant(x if p is None else p)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return draws.uniform(x.shape, dtype) < p.to(dtype)


@implements(
    aten.randint.default,
    aten.randint.generator,
    aten.randint.low,
    aten.randint.low_generator,
    compute=RESULT,
)
def randint(*, size: Shape, high: Dim, low: Dim = 0) -> Tensor:
    count = high - low
    if isinstance(count, int) and count >= 1 << 63:  # int64 cannot hold it, but holds half of it
        half = draws.bits(size) if count >= 1 << 64 else draws.below(size, count // 2)
        return half + low + half + draws.below(size, 2)
    return _affine(draws.below(size, count), 1, low)


@implements(
    aten.randint_like.default,
    aten.randint_like.generator,
    aten.randint_like.low_dtype,
    aten.randint_like.low_generator_dtype,
    aten.randint_like.Tensor,
    compute=RESULT,
)
def randint_like(x: AsIs, *, high: AsIs, low: Dim = 0) -> Tensor:
    return randint(size=x.shape, low=low, high=item(high))


@implements(getattr(aten.random, "from"), compute=RESULT)
def random_from(x: AsIs, low: int, to: int | None) -> Tensor:
    if to is None:  # as far as the dtype holds every integer
        to = int(2 / torch.finfo(x.dtype).eps if x.is_float else extremes(x.dtype)[1]) + 1
    return randint(size=x.shape, low=low, high=to)


@implements(aten.random.default, aten.random.to, compute=RESULT)
def random(x: AsIs, to: int | None = None) -> Tensor:
    return random_from(x, 0, to)


@implements(aten.randperm.default, aten.randperm.generator, compute=RESULT)
def randperm(n: Dim) -> Tensor:
    return sort(draws.uniform([n], torch.float64), 0, False)[1]


@implements(aten.multinomial.default)
def multinomial(weights: Tensor, num_samples: Dim, replacement: bool) -> Tensor:
    weights, shape = weights.to(torch.float64), replaced(weights.shape, -1, num_samples)
    if replacement and num_samples != 1:
        totals = cumsum(weights, weights.ndim - 1)
        whole = narrow(totals, -1, totals.shape[-1] - 1, 1)
        return _first_above(totals, draws.uniform(shape, torch.float64) * whole)
    # A race: the first categories to arrive, each at its own rate, are a sample in order.
    speeds = weights / draws.exponential(weights.shape, torch.float64)
    indices = op.TopK(speeds, [num_samples], axis=-1, outputs=2, shape=shape)[1]
    indices.shape = shape
    return indices


def _first_above(totals: Tensor, levels: Tensor) -> Tensor:
    """The first place whose total is above each level, by bisection along the last axis."""

    def halve(step: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = (low + high) / 2
        above = take_along(totals, middle, -1) > levels
        return [where(above, low, middle + 1), where(above, middle, high)]

    count = totals.shape[-1]
    bounds = [full(levels.shape, bound, torch.int64) for bound in (0, count - 1)]
    steps = item((op.Log(constant(count, torch.float64)) / math.log(2) + 2).to(torch.int64))
    return loop(steps, halve, bounds)[1]
