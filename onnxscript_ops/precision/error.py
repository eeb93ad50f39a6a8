"""The error that a tolerance bounds."""

from __future__ import annotations

import math

import torch

#: An element of this magnitude or more is taken for a mask's, which would hide the error of all the
#: others.
_MASK = 1e9
#: Logits are large, so this many elements are widened at a time.
_PIECE = 1 << 18


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over that of `expected`, or the share of integers that differ.

    It is infinite if the shapes or dtypes differ, or if NaN or infinity stands in another place.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if not expected.is_floating_point():
        return (actual != expected).sum().item() / max(1, expected.numel())
    # The norms of the difference and of `expected`: without a mask's elements, and with them.
    ordinary = finite = 0.0, 0.0
    for pair in zip(actual.reshape(-1).split(_PIECE), expected.reshape(-1).split(_PIECE)):
        got, wanted = (x.double() for x in pair)
        is_ordinary = wanted.abs() < _MASK
        if is_ordinary.all():
            norms = _norms(got, wanted)
            ordinary, finite = _joined(ordinary, norms), _joined(finite, norms)
            continue
        is_finite = wanted.isfinite()
        if not ((got == wanted) | (got.isnan() & wanted.isnan()) | is_finite).all():
            return math.inf
        ordinary = _joined(ordinary, _norms(got[is_ordinary], wanted[is_ordinary]))
        finite = _joined(finite, _norms(got[is_finite], wanted[is_finite]))
    return max(_ratio(*ordinary), _ratio(*finite))


def _norms(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    return (actual - expected).norm().item(), expected.norm().item()


def _joined(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    return math.hypot(a[0], b[0]), math.hypot(a[1], b[1])


def _ratio(difference: float, size: float) -> float:
    if not difference:
        return 0.0
    return difference / size if size and math.isfinite(difference) else math.inf
