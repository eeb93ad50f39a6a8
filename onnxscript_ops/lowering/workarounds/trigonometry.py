"""Workarounds, as precise as their type, for the circular and hyperbolic functions."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import Tensor, op, opset, where
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.lowering.target import active
from onnxscript_ops.numerics.elementary import (
    copysign,
    is_odd,
    log1p,
    minus_one_if,
    odd_series_near_zero,
)

#: Three parts whose sum is π to 110 bits. The first two have so few bits that small multiples are
#: exact.
_PI_PARTS = (3.141592653589214, 5.792147943239499e-13, 4.464828201491624e-25)
#: The kernels reduce an argument with care only from this magnitude on.
_ROUGH_BELOW = 32.0
#: From this magnitude on, x² + 1 rounds to x².
_HUGE = 1e9


def _sine_beyond(x: Tensor, half_turns: Tensor) -> Tensor:
    """sin(x - π half_turns), by Cody and Waite's reduction."""
    for part in _PI_PARTS:
        x = x - half_turns * part
    return kernel("Sin", x)


@workaround("Sin", torch.float64)
def sin(x: Tensor) -> Tensor:
    half_turns = where((abs(x) > 1) & (abs(x) < _ROUGH_BELOW), op.Round(x / math.pi), 0.0)
    return _sine_beyond(x, half_turns) * minus_one_if(is_odd(half_turns), x.dtype)


@workaround("Cos", torch.float64)
def cos(x: Tensor) -> Tensor:
    half_turns = op.Floor(x / math.pi)
    reduced = _sine_beyond(x, half_turns + 0.5) * minus_one_if(~is_odd(half_turns), x.dtype)
    return where(abs(x) < _ROUGH_BELOW, reduced, _rough_cosine(x))


def _rough_cosine(x: Tensor) -> Tensor:
    kernels = active.get().target.kernels
    if kernels is None or kernels.runs("Cos", opset(), "T", x.dtype):
        return kernel("Cos", x)
    return 1 - 2 * kernel("Sin", x * 0.5) ** 2


@workaround("Tan", torch.float64)
def tan(x: Tensor) -> Tensor:
    return op.Sin(x) / op.Cos(x)


@workaround("Atan", torch.float32, torch.float64)
def atan(x: Tensor) -> Tensor:
    """Atan by one step of Newton's method from the float32 kernel's guess."""
    x = op.Clip(x, -1e30, 1e30)
    guess = kernel("Atan", x.to(torch.float32)).to(x.dtype)
    sine, cosine = kernel("Sin", guess), _rough_cosine(guess)
    return guess - (sine - x * cosine) / (cosine + x * sine)


@workaround("Asin", torch.float32, torch.float64)
def asin(x: Tensor) -> Tensor:
    return op.Atan(x / op.Sqrt((1 - x) * (1 + x)))


@workaround("Acos", torch.float32, torch.float64)
def acos(x: Tensor) -> Tensor:
    return 2 * op.Atan(op.Sqrt((1 - x) / (1 + x)))


@workaround("Cosh", torch.float32, torch.float64)
def cosh(x: Tensor) -> Tensor:
    root = op.Exp(abs(x) * 0.5)  # exp(x) overflows before cosh(x) does
    return 0.5 * root * root + 0.5 / root / root


@workaround("Tanh", torch.float32)
def tanh(x: Tensor) -> Tensor:
    return odd_series_near_zero(x, (1, -1 / 3, 2 / 15), kernel("Tanh", x))


@workaround("Sinh", torch.float32, torch.float64)
def sinh(x: Tensor) -> Tensor:
    return op.Tanh(x) * op.Cosh(x)


@workaround("Asinh", torch.float32, torch.float64)
def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = log1p(size + x * x / (1 + op.Sqrt(1 + x * x)))
    return copysign(where(size > _HUGE, op.Log(size) + math.log(2), moderate), x)


@workaround("Acosh", torch.float32, torch.float64)
def acosh(x: Tensor) -> Tensor:
    moderate = log1p(x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1))
    return where(x > _HUGE, op.Log(x) + math.log(2), moderate)


@workaround("Atanh", torch.float32, torch.float64)
def atanh(x: Tensor) -> Tensor:
    return 0.5 * (log1p(x) - log1p(-x))
