"""The regularized incomplete gamma functions P and Q = 1 - P, in float64.

Each region computes the smaller of the two, by a formula of DLMF chapter 8.
"""

from __future__ import annotations

import math

from onnxscript_ops.graph import (
    Tensor,
    broadcast,
    cond,
    full_like,
    isnan,
    loop,
    op,
    reduce_any,
    where,
)
from onnxscript_ops.numerics.elementary import expm1, polynomial
from onnxscript_ops.numerics.special import gamma
from onnxscript_ops.numerics.special.error_functions import erfc
from onnxscript_ops.numerics.special.fits import fitted

#: Neither loop takes more than about 110 steps in its region.
_MOST_STEPS = 300
_TEMME_TERMS = 7


def _deviance(a: Tensor, x: Tensor) -> Tensor:
    """x / a - 1 - log(x / a)."""
    excess = (x - a) / a
    s = excess / (2 + excess)  # log(x / a) = 2 atanh(s), whose first term would cancel
    near = s * (excess - s * s * polynomial(s * s, [2 / n for n in range(3, 29, 2)]))
    return where(abs(s) < 0.25, near, excess - op.Log(x / a))


def _weight(a: Tensor, x: Tensor) -> Tensor:
    """x^a exp(-x) / Γ(a)."""
    small = a * op.Log(x) - x - gamma.lgamma_of_positive(a)
    large = 0.5 * op.Log(a / (2 * math.pi)) - a * _deviance(a, x) - gamma.stirling_remainder(a)
    return op.Exp(where(a < gamma.STIRLING_FROM, small, large))


def _lower_series(a: Tensor, x: Tensor) -> Tensor:
    """P a / weight (8.7.1)."""

    def step(n: Tensor, total: Tensor, term: Tensor) -> list[Tensor]:
        term = term * x / (a + (n + 1).to(a.dtype))
        return [total + term, term]

    one = full_like(x, 1)
    return loop(_MOST_STEPS, step, [one, one], proceed=lambda _, term: reduce_any(term > 1e-17))[0]


def _upper_fraction(a: Tensor, x: Tensor) -> Tensor:
    """Q / weight: Legendre's continued fraction (8.9.2), summed by Steed's algorithm."""

    def step(n: Tensor, total: Tensor, change: Tensor, ratio: Tensor) -> list[Tensor]:
        k = (n + 1).to(a.dtype)
        numerator = k * (a - k) * ratio
        ratio = op.Reciprocal(x - a + (2 * k + 1) + numerator)
        change = -numerator * ratio * change
        return [total + change, change, ratio]

    def unsettled(total: Tensor, change: Tensor, _: Tensor) -> Tensor:
        return reduce_any(abs(change) > total * 2e-17)

    return loop(_MOST_STEPS, step, [op.Reciprocal(x - a + 1)] * 3, proceed=unsettled)[0]


def _upper_near_origin(a: Tensor, x: Tensor) -> Tensor:
    """Q where a and x are at most 1, and 1 - P would cancel (8.7.3)."""
    series = 1 / (a + 18)
    for n in range(17, 0, -1):
        series = 1 / (a + n) - series * x / (n + 1)
    exponent = a * op.Log(x) - gamma.lgamma_of_successor(a)
    return op.Exp(exponent) * a * x * series - expm1(exponent)


def _uniform(a: Tensor, x: Tensor, side: int) -> Tensor:
    """Q for side 1 and P for side -1, by Temme's expansion for x near a large a (8.12.3)."""
    deviance = _deviance(a, x)
    eta = op.Sqrt(2 * deviance) * op.Sign(x - a)
    series = fitted(f"temme{_TEMME_TERMS - 1}", eta)
    for k in reversed(range(_TEMME_TERMS - 1)):
        series = series / a + fitted(f"temme{k}", eta)
    correction = op.Exp(-a * deviance) / op.Sqrt(2 * math.pi * a) * series
    return 0.5 * erfc(eta * op.Sqrt(a * 0.5) * side) + correction * side


def regularized(a: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    a, x = broadcast(a, x)
    central = (a > 100) & (abs(x - a) < 0.4 * a)
    beyond = (x > 1) & (x > a)
    # Elements of other regions are given arguments on which a loop ends at once.
    by_series, by_fraction = ~(beyond | central) & (x > 0) & (a > 0), beyond & ~central & (a > 0)
    weight = _weight(a, x)
    p = weight / a * _lower_series(where(by_series, a, 1.0), where(by_series, x, 0.0))
    q = weight * _upper_fraction(where(by_fraction, a, 1.0), where(by_fraction, x, 2.0))
    if upper:
        apart = where(beyond, q, where(a < 1, _upper_near_origin(a, x), 1 - p))
    else:
        apart = where(beyond, 1 - q, p)
    result = cond(
        reduce_any(central),
        lambda: where(central, _uniform(a, x, 1 if upper else -1), apart),
        lambda: apart,
    )
    none_below, all_below = (x == 0) | (a == math.inf), (a == 0) | (x == math.inf)
    undefined = (none_below & all_below & (a == x)) | (a < 0) | (x < 0)
    result = where(none_below, float(upper), where(all_below, float(not upper), result))
    return where(undefined | ((a == 0) & isnan(x)), math.nan, result)
