"""Gamma draws, by rejection, and the draws that follow from them."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Tensor,
    broadcast_shape,
    expand,
    full,
    full_like,
    isfinite,
    loop,
    op,
    reduce_any,
    where,
    wide,
)
from onnxscript_ops.numerics import draws
from onnxscript_ops.registry import RESULT, aten, implements

_DOUBLE = torch.float64


def _gamma(alpha: Tensor) -> Tensor:
    """Gamma draws for `alpha` of 1 or more: Marsaglia and Tsang, ACM TOMS 26(3), 2000."""
    d = alpha - 1 / 3

    def attempt(step: Tensor, result: Tensor, pending: Tensor) -> list[Tensor]:
        z = draws.normal(alpha.shape, _DOUBLE)
        root = 1 + z / op.Sqrt(9 * d)
        v = root * root * root
        # A negative v has no logarithm, and NaN fails the comparison.
        accepted = -draws.exponential(alpha.shape, _DOUBLE) < z * z / 2 + d * (1 - v + op.Log(v))
        return [where(pending, d * v, result), pending & ~accepted]

    start = [alpha, (alpha >= 1) & isfinite(alpha)]
    return loop(None, attempt, start, proceed=lambda result, pending: reduce_any(pending))[0]


def _at_least(x: Tensor, floor: float) -> Tensor:
    return where(x < floor, floor, x)


@implements(aten._standard_gamma.default, compute=RESULT)
def standard_gamma(alpha: Tensor) -> Tensor:
    shape = alpha.to(_DOUBLE)
    x = _gamma(shape + 1) * op.Exp(-draws.exponential(alpha.shape, _DOUBLE) / shape)
    return _at_least(x, torch.finfo(wide(alpha.dtype)).tiny)


@implements(aten._sample_dirichlet.default, compute=RESULT)
def sample_dirichlet(alpha: Tensor) -> Tensor:
    """Gamma draws over their sum, by logarithms, since those of a small `alpha` underflow."""
    shape, limits = alpha.to(_DOUBLE), torch.finfo(alpha.dtype)
    logs = op.Log(_gamma(shape + 1)) - draws.exponential(alpha.shape, _DOUBLE) / shape
    x, highest = _at_least(op.Softmax(logs, axis=-1), limits.tiny), 1 - limits.eps / 2
    return where(x > highest, highest, x)


def _binomial(trials: Tensor, p: Tensor) -> Tensor:
    """Binomial draws.

    The median of the trials' uniforms is a beta draw, and settles half of them at each step.
    """

    def halve(step: Tensor, successes: Tensor, n: Tensor, p: Tensor) -> list[Tensor]:
        rank = op.Ceil(n / 2)
        a, b = _gamma(rank), _gamma(n + 1 - rank)
        median = a / (a + b)
        under = (median < p) & (n > 0)
        return [
            successes + where(under, rank, 0),
            where(under, n - rank, _at_least(rank - 1, 0)),
            where(under, (p - median) / (1 - median), p / median),
        ]

    start = [full_like(trials, 0), trials, p]
    return loop(None, halve, start, proceed=lambda successes, n, p: reduce_any(n > 0))[0]


@implements(aten.binomial.default, compute=RESULT)
def binomial(count: Tensor, prob: Tensor) -> Tensor:
    shape = broadcast_shape(count.shape, prob.shape)
    count, prob = (expand(x.to(_DOUBLE), shape) for x in (count, prob))
    return _binomial(where(isfinite(count), op.Floor(count), 0), prob)


@implements(aten.poisson.default, compute=RESULT)
def poisson(rate: Tensor) -> Tensor:
    """Counts arrivals until time `rate`, many at a leap: Ahrens and Dieter, Computing 12, 1974."""

    def leap(step: Tensor, count: Tensor, left: Tensor, trials: Tensor, p: Tensor) -> list[Tensor]:
        arrivals = _at_least(op.Floor(left * 0.875), 1)
        time = _gamma(arrivals)
        overshot = (left > 0) & (time >= left)
        return [
            count + where(time < left, arrivals, 0),
            where(time < left, left - time, 0),
            where(overshot, arrivals - 1, trials),  # the earlier ones are spread evenly over `time`
            where(overshot, left / time, p),
        ]

    rate = rate.to(_DOUBLE)
    valid, zeros = isfinite(rate) & (rate >= 0), full(rate.shape, 0, _DOUBLE)
    start = [zeros, where(valid, rate, 0), zeros, zeros]
    count, _, trials, p = loop(None, leap, start, proceed=lambda *state: reduce_any(state[1] > 0))
    return where(valid, count + _binomial(trials, p), torch.nan)
