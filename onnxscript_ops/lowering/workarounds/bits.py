"""BitCast between floats and integers, by arithmetic."""

from __future__ import annotations

import math

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Tensor, op, take
from onnxscript_ops.lowering.legalization import workaround
from onnxscript_ops.numerics.elementary import frexp, sign_by_reciprocal


@workaround("BitCast")
def float_from_bits(bits: Tensor, to: torch.dtype) -> Tensor:
    if bits.is_float or to not in g.FLOATS:
        return NotImplemented
    info, bits = torch.finfo(to), bits.to(torch.int64)
    unit = round(1 / info.eps)
    exponents = 2 ** (info.bits - 1) // unit
    fraction, exponent = bits % unit, bits // unit % exponents
    scales = [math.ldexp(info.tiny * info.eps, max(e - 1, 0)) for e in range(exponents - 1)]
    significand = (fraction + (exponent > 0).to(torch.int64) * unit).to(torch.float64)
    magnitude = significand * take(g.constant([*scales, math.inf]), exponent, 0)
    magnitude = g.where((exponent == exponents - 1) & (fraction > 0), math.nan, magnitude)
    return (magnitude * (1 - 2 * (bits < 0).to(torch.float64))).to(to)


@workaround("BitCast")
def bits_of_float(x: Tensor, to: torch.dtype) -> Tensor:
    """A float's bits. Arithmetic cannot read a NaN's, so each gives those of the usual one."""
    if x.dtype not in g.FLOATS or to.is_floating_point:
        return NotImplemented
    info, x = torch.finfo(x.dtype), x.to(g.wide(x.dtype))
    unit, size = round(1 / info.eps), abs(x)
    infinity = 2 ** (info.bits - 1) - unit
    number = g.where(g.isfinite(x), size, 0)
    # Subnormal numbers have the exponent of the least normal one, and no leading 1.
    mantissa, exponent = frexp(op.Max(number, info.tiny))
    fraction = g.where(number < info.tiny, number / info.tiny, mantissa * 2)
    above_least = (exponent - math.frexp(info.tiny)[1]).to(torch.int64)
    bits = above_least * unit + (fraction * unit).to(torch.int64)
    bits = g.where(g.isnan(x), infinity + unit // 2, g.where(size == math.inf, infinity, bits))
    return (bits + sign_by_reciprocal(x).to(torch.int64) * -(2 ** (info.bits - 1))).to(to)
