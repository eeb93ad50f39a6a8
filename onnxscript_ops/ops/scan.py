"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from onnxscript_ops.graph import (
    Complex,
    Numeric,
    Tensor,
    concat,
    full,
    isinf,
    isnan,
    loop,
    move_axis,
    op,
    positions,
    reshape,
    sliced,
    where,
    wide,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.accumulation import running
from onnxscript_ops.numerics.elementary import (
    atan2,
    complex_abs,
    complex_exp,
    logaddexp,
    maximum,
    minimum,
)
from onnxscript_ops.registry import NATIVE, ONLY, RESULT, WIDE, aten, implements


def accumulating(x: Numeric) -> Numeric:
    """`x` in the dtype of PyTorch's running products and variances: one step wider."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return x.to(wider.get(x.dtype, wide(x.dtype)))


@implements(aten.cumsum.default, compute=RESULT, complex=NATIVE)
def cumsum(x: Numeric, dim: int) -> Numeric:
    return ordering.cumsum(x.to(wide(x.dtype)), dim)


@implements(aten.diff.default, compute=RESULT, complex=NATIVE)
def diff(x: Numeric, n: int, dim: int, prepend: Numeric | None, append: Numeric | None) -> Numeric:
    if n:
        x = concat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = sliced(x, dim, 1), sliced(x, dim, 0, -1)
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@implements(aten.cumprod.default, compute=RESULT, complex=NATIVE)
def cumprod(x: Numeric, dim: int) -> Numeric:
    if x.ndim == 0 or 0 in x.shape:
        return x
    x = accumulating(x)
    if isinstance(x, Complex):
        return running(operator.mul, x, dim)
    return op.CumProd(x, dim % x.ndim, shape=x.shape)


def _running_extreme(x: Tensor, dim: int, pick: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """The running extremes and their positions: the latest of equal ones, or the latest NaN."""
    if x.ndim == 0:
        return [x, full([], 0, torch.int64)]
    x = x.to(wide(x.dtype))
    values = running(pick, x, dim)
    is_record = (x == values) | isnan(x) if x.is_float else x == values
    length = x.shape[dim]
    kind = torch.float32 if isinstance(length, int) and length < 2**24 else torch.int64  # quicker
    records = is_record.to(kind) * positions(x.shape, dim).to(kind)
    return [values, running(op.Max, records, dim).to(torch.int64)]


@implements(aten.cummax.default, compute=RESULT)
def cummax(x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, maximum)


@implements(aten.cummin.default, compute=RESULT)
def cummin(x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, minimum)


@implements(aten.logcumsumexp.default, aten._logcumsumexp.default, compute=WIDE)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return running(logaddexp, x, dim)


@implements(aten.logcumsumexp.default, aten._logcumsumexp.default, compute=WIDE, complex=ONLY)
def complex_logcumsumexp(x: Complex, dim: int) -> Complex:
    """The phase follows that of the term with the larger real part, and is not wrapped."""

    def add(earlier: Complex, later: Complex) -> list[Complex]:
        rises = earlier.real < later.real
        high, low = where(rises, later, earlier), where(rises, earlier, later)
        ratio = complex_exp(low - high) + 1
        total = high + Complex(op.Log(complex_abs(ratio)), atan2(ratio.imag, ratio.real))
        return [where(isinf(high.real), high, total)]

    if x.ndim == 0 or 0 in x.shape:
        return x
    # Which multiple of 2 pi the phase takes hangs on the order, so the terms are added one by one.
    terms = move_axis(accumulating(x), dim, 0)
    nothing = full(terms.shape[1:], complex(-torch.inf, 0), terms.dtype)
    _, totals = loop(terms.shape[0], lambda i, total: add(total, terms[i]) * 2, [nothing])
    return move_axis(reshape(totals, terms.shape), 0, dim)
