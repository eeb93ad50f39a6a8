"""Orthogonal polynomials, by their three-term recurrences (DLMF 18.9).

A degree is truncated to an integer, and a negative one gives 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops.graph import (
    Tensor,
    broadcast,
    constant,
    full_like,
    isnan,
    loop,
    op,
    reduce_any,
    where,
)
from onnxscript_ops.numerics.elementary import is_odd, minus_one_if
from onnxscript_ops.registry import WIDE, aten, implements

#: Gives the polynomial of degree k + 1, from k and the polynomials of degree k and k - 1.
Step = Callable[[Any, Tensor, Tensor], Tensor]

_LONGEST_UNROLLED = 16
#: PyTorch gives NaN for a Hermite polynomial of a higher degree.
_HERMITE_LIMITS = {torch.float32: 128, torch.float64: 512}


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, f"special_{name}")
    return [packet.default, packet.x_scalar, packet.n_scalar]


def _degree(n: Tensor) -> Tensor:
    """The degree as a whole number, or -1 where the result is 0, as it is beyond int64."""
    if n.literal is not None:
        return constant(int(n.literal) if -1 < n.literal < 2.0**63 else -1, n.dtype)
    return where((n > -1) & (n < 2.0**63), op.Floor(abs(n)), -1.0)


def _recur(first: Tensor, step: Step, degree: Tensor, settled: Tensor | None = None) -> Tensor:
    """The polynomial that follows from 1 and `first`. No steps are spent on `settled` elements."""
    if degree.literal is not None and degree.literal <= _LONGEST_UNROLLED:
        before, now = full_like(first, 1), first
        for k in range(1, int(degree.literal)):
            before, now = now, step(k, now, before)
        return now if degree.literal > 0 else full_like(first, degree.literal + 1)
    last = degree if settled is None else where(settled, 0.0, degree)
    first, last = broadcast(first, last)

    def advance(_: Tensor, k: Tensor, now: Tensor, before: Tensor) -> list[Tensor]:
        return [k + 1, where(k < last, step(k, now, before), now), now]

    def unfinished(k: Tensor, now: Tensor, _: Tensor) -> Tensor:
        return reduce_any((k < last) & ~isnan(now) & (k + 1 > k))

    state = [constant(1, first.dtype), first, full_like(first, 1)]
    return where(degree > 0, loop(None, advance, state, proceed=unfinished)[1], degree + 1)


def _chebyshev(kind: str, x: Tensor, n: Tensor) -> Tensor:
    degree = _degree(n)
    first = {"t": x, "u": x + x, "v": x + x - 1, "w": x + x + 1}[kind]
    direct = (abs(x) <= 1) & (degree > 8)
    stepped = _recur(first, lambda k, now, before: (x + x) * now - before, degree, direct)
    if degree.literal is not None and degree.literal <= _LONGEST_UNROLLED:
        return stepped
    # Inside [-1, 1] there are closed forms (DLMF 18.5.1 to 18.5.4), whatever the degree.
    angle, one, odd = op.Acos(x), constant(1, x.dtype), 2 * degree + 1
    inside, at_right, at_left = {
        "t": (op.Cos(degree * angle), one, one),
        "u": (op.Sin((degree + 1) * angle) / op.Sin(angle), degree + 1, degree + 1),
        "v": (op.Cos((degree + 0.5) * angle) / op.Cos(angle / 2), one, odd),
        "w": (op.Sin((degree + 0.5) * angle) / op.Sin(angle / 2), odd, one),
    }[kind]
    at_left = at_left * minus_one_if(is_odd(degree), x.dtype)
    return where(direct, where(x == 1, at_right, where(x == -1, at_left, inside)), stepped)


def _register_chebyshev(kind: str) -> None:
    @implements(*_overloads(f"chebyshev_polynomial_{kind}"), compute=WIDE)
    def plain(x: Tensor, n: Tensor) -> Tensor:
        return _chebyshev(kind, x, n)

    @implements(*_overloads(f"shifted_chebyshev_polynomial_{kind}"), compute=WIDE)
    def shifted(x: Tensor, n: Tensor) -> Tensor:
        return _chebyshev(kind, x + x - 1, n)


for _kind in "tuvw":
    _register_chebyshev(_kind)


def _hermite(first: Tensor, weight: int, n: Tensor) -> Tensor:
    degree = _degree(n)
    too_high = degree > _HERMITE_LIMITS[first.dtype]
    value = _recur(
        first, lambda k, now, before: first * now - k * weight * before, degree, too_high
    )
    return where(too_high, math.nan, value)


@implements(*_overloads("hermite_polynomial_h"), compute=WIDE)
def hermite_h(x: Tensor, n: Tensor) -> Tensor:
    return _hermite(x + x, 2, n)


@implements(*_overloads("hermite_polynomial_he"), compute=WIDE)
def hermite_he(x: Tensor, n: Tensor) -> Tensor:
    return _hermite(x, 1, n)


@implements(*_overloads("laguerre_polynomial_l"), compute=WIDE)
def laguerre(x: Tensor, n: Tensor) -> Tensor:
    def step(k: Any, now: Tensor, before: Tensor) -> Tensor:
        return ((2 * k + (1 - x)) * now - k * before) / (k + 1)

    return _recur(1 - x, step, _degree(n), x == 0)


@implements(*_overloads("legendre_polynomial_p"), compute=WIDE)
def legendre(x: Tensor, n: Tensor) -> Tensor:
    def step(k: Any, now: Tensor, before: Tensor) -> Tensor:
        return ((2 * k + 1) * x * now - k * before) / (k + 1)

    degree = _degree(n)
    value = _recur(x, step, degree, abs(x) == 1)
    return where((x == -1) & (degree > 0), minus_one_if(is_odd(degree), x.dtype), value)
