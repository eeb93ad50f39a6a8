"""Sums, products, extremes, truth tests and norms over axes."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Axes,
    Complex,
    Dim,
    Numeric,
    Tensor,
    arange,
    checks,
    convert,
    flatten,
    isfinite,
    op,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_mean,
    reduce_prod,
    reduce_sum,
    reshape,
    size_min,
    take,
    where,
    wide,
)
from onnxscript_ops.numerics import ordering
from onnxscript_ops.numerics.accumulation import count_over, fold, reduced_shape
from onnxscript_ops.numerics.elementary import atan2, complex_abs, complex_exp
from onnxscript_ops.numerics.norms import vector_norm
from onnxscript_ops.ops.comparison import isnan
from onnxscript_ops.registry import (
    NATIVE,
    PARTWISE,
    RESULT,
    WIDE,
    AsIs,
    aten,
    call,
    implements,
)


def widened(x: Numeric) -> Numeric:
    return x.to(wide(x.dtype))


@implements(aten.sum.default, aten.sum.dim_IntList, compute=RESULT, complex=NATIVE)
def sum_(x: Numeric, dim: Axes = None, keepdim: bool = False) -> Numeric:
    return reduce_sum(widened(x), dim, keepdim)


@implements(aten.sum_to_size.default, compute=RESULT, complex=PARTWISE)
def sum_to_size(x: Tensor, size: list[Dim]) -> Tensor:
    leading = x.ndim - len(size)
    axes = [*range(leading), *(leading + axis for axis, n in enumerate(size) if n == 1)]
    if not leading and call().fake_arguments["self"].dtype != call().fake_result.dtype and axes:
        checks.require_unequal(count_over(x, axes), 1)  # at 1, PyTorch keeps the narrow dtype
    return reshape(sum_(x, axes, True), size) if axes else x


@implements(aten.nansum.default, compute=RESULT, complex=NATIVE)
def nansum(x: AsIs, dim: Axes, keepdim: bool) -> Numeric:
    if x.dtype.is_floating_point or x.dtype.is_complex:
        x = where(isnan(x), 0, x)
    return sum_(convert(x, call().dtype), dim, keepdim)


@implements(aten.mean.default, aten.mean.dim, compute=WIDE, complex=NATIVE)
def mean(x: Numeric, dim: Axes = None, keepdim: bool = False) -> Numeric:
    return reduce_mean(x, dim, keepdim)


@implements(aten.nanmean.default, compute=WIDE, complex=NATIVE)
def nanmean(x: Numeric, dim: Axes, keepdim: bool) -> Numeric:
    count = reduce_sum((~isnan(x)).to(torch.int64), dim, keepdim)
    return reduce_sum(where(isnan(x), 0, x), dim, keepdim) / count.to(x.dtype.to_real())


@implements(aten.prod.default, aten.prod.dim_int, compute=RESULT, complex=NATIVE)
def prod(x: Numeric, dim: Axes = None, keepdim: bool = False) -> Numeric:
    if isinstance(x, Complex):
        return fold(operator.mul, 1, widened(x), dim, keepdim)
    if x.dtype == torch.bool:
        return reduce_all(x, dim, keepdim)
    return reduce_prod(widened(x), dim, keepdim)


@implements(aten.trace.default, compute=WIDE, complex=PARTWISE)
def trace(x: Tensor) -> Tensor:
    rows, columns = x.shape
    return reduce_sum(take(flatten(x), arange(size_min(rows, columns)) * (columns + 1), 0))


@implements(aten.amax.default, aten.max.default)
def amax(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return ordering.amax(x, dim, keepdim)


@implements(aten.amin.default, aten.min.default)
def amin(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return ordering.amin(x, dim, keepdim)


@implements(aten.aminmax.default, aten._aminmax.default, aten._aminmax.dim)
def aminmax(x: Tensor, dim: Axes = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _position(find: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is not None:
        return find(x, dim, keepdim)
    return reshape(find(flatten(x), 0, True), reduced_shape(x.shape, None, keepdim))


@implements(aten.argmax.default)
def argmax(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _position(ordering.argmax, x, dim, keepdim)


@implements(aten.argmin.default)
def argmin(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _position(ordering.argmin, x, dim, keepdim)


def _with_position(x: Tensor, dim: int, keepdim: bool, largest: bool) -> list[Tensor]:
    if x.ndim == 0:
        return [x, argmax(x, dim, keepdim)]
    found = ordering.extreme(x, axis=dim % x.ndim, largest=largest)
    return [reshape(y, reduced_shape(x.shape, dim, keepdim)) for y in found]


@implements(aten.max.dim)
def max_with_position(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _with_position(x, dim, keepdim, largest=True)


@implements(aten.min.dim)
def min_with_position(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _with_position(x, dim, keepdim, largest=False)


@implements(aten.any.default, aten.any.dim, aten.any.dims, compute=RESULT, complex=NATIVE)
def any_(x: AsIs, dim: Axes = None, keepdim: bool = False) -> Tensor:
    truth = convert(x, torch.bool)
    return truth if dim in ([], ()) else reduce_any(truth, dim, keepdim)


@implements(aten.all.default, aten.all.dim, aten.all.dims, compute=RESULT, complex=NATIVE)
def all_(x: AsIs, dim: Axes = None, keepdim: bool = False) -> Tensor:
    truth = convert(x, torch.bool)
    return truth if dim in ([], ()) else reduce_all(truth, dim, keepdim)


implements(aten._is_any_true.default)(any_)
implements(aten._is_all_true.default)(all_)


@implements(aten.count_nonzero.default, aten.count_nonzero.dim_IntList, complex=NATIVE)
def count_nonzero(x: AsIs, dim: Axes) -> Tensor:
    return reduce_sum(convert(x, torch.bool).to(torch.int64), dim)


@implements(aten.logsumexp.default, aten.special_logsumexp.default, compute=WIDE, complex=NATIVE)
def logsumexp(x: Numeric, dim: Axes, keepdim: bool = False) -> Numeric:
    # A NaN that the maximum drops comes back through the sum.
    peak = reduce_max(x.real if isinstance(x, Complex) else x, dim, True)
    shift = where(isfinite(peak), peak, 0)
    offset = reshape(shift, reduced_shape(x.shape, dim, keepdim))
    if not isinstance(x, Complex):
        return op.Log(reduce_sum(op.Exp(x - shift), dim, keepdim)) + offset
    total = reduce_sum(complex_exp(x - shift), dim, keepdim)
    return Complex(op.Log(complex_abs(total)) + offset, atan2(total.imag, total.real))


def _order(p: AsIs) -> float:
    if not isinstance(p, int | float | None):
        raise Refusal("p", "the order of a norm must be fixed at export time", "pass a number")
    return 2 if p is None else p


@implements(aten.linalg_vector_norm.default, compute=WIDE, complex=NATIVE)
def linalg_vector_norm(x: Numeric, ord: AsIs, dim: Axes, keepdim: bool) -> Tensor:
    return vector_norm(x, _order(ord), dim, keepdim)


@implements(
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
    aten.norm.ScalarOpt_dtype,
    aten.norm.ScalarOpt_dim_dtype,
    compute=WIDE,
    complex=NATIVE,
)
def norm(x: Numeric, p: AsIs, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return vector_norm(x, _order(p), dim, keepdim)


@implements(aten.renorm.default, compute=WIDE, complex=NATIVE)
def renorm(x: Numeric, p: AsIs, dim: int, maxnorm: AsIs) -> Numeric:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    length = vector_norm(x, _order(p), others, True)
    return x * where(length > maxnorm, maxnorm / (length + 1e-7), 1)
