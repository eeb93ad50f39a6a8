"""Affine quantization, as the QuantizeLinear and DequantizeLinear pairs that runtimes fuse."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from onnxscript_ops.graph import (
    Tensor,
    composite,
    constant,
    expand,
    extremes,
    full_like,
    op,
    opset,
    reshape,
    size_min,
    where,
    wide,
)
from onnxscript_ops.numerics.ordering import amax, amin
from onnxscript_ops.registry import RESULT, AsIs, aten, implements, when_defined

F = TypeVar("F", bound=Callable[..., Any])

#: The types that QuantizeLinear gives, narrowest first, and the opset from which it does.
_STORAGE = {torch.uint8: 13, torch.int8: 13, torch.uint16: 21, torch.int16: 21}


@dataclasses.dataclass(frozen=True)
class Grid:
    """The values `(q - zero) * scale` for q from `low` to `high`, per tensor or along an axis."""

    scale: Tensor
    zero: Tensor
    low: Any
    high: Any
    axis: int | None

    @staticmethod
    def of(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, axis: int | None = None) -> Grid:
        axis = None if axis is None else axis % x.ndim
        scale, zero = constant(scale), constant(0 if zero is None else zero)
        shape = [] if axis is None else [x.shape[axis]]
        low, high = (reshape(n, []) if isinstance(n, Tensor) else n for n in (low, high))
        return Grid(
            reshape(scale, shape), reshape(zero, shape if zero.ndim else []), low, high, axis
        )

    def against(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, ready to broadcast."""
        ones = [] if self.axis is None else [1] * (x.ndim - self.axis - 1)
        scale, zero = (reshape(p.to(dtype), [*p.shape, *ones]) for p in (self.scale, self.zero))
        return scale, zero

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether ONNX's operators can hold this grid in `dtype`."""
        if _STORAGE.get(dtype, math.inf) > opset() or self.zero.is_float:
            return False
        known = self.zero.contents
        numbers = [self.low, self.high, *([] if known is None else known.flatten().tolist())]
        lowest, highest = extremes(dtype)
        return all(isinstance(n, Tensor) or lowest <= n <= highest for n in numbers)

    def operands(self, dtype: torch.dtype) -> list[Tensor]:
        return [self.scale.to(torch.float32), expand(self.zero.to(dtype), self.scale.shape)]

    def levels(self, x: Tensor) -> Tensor:
        """The q nearest to each element, not yet clamped. PyTorch multiplies by the reciprocal."""
        inverse = op.Reciprocal(self.against(x, wide(self.scale.dtype))[0])
        dtype = x.dtype if self.axis is None else torch.promote_types(x.dtype, inverse.dtype)
        steps, zero = x.to(dtype) * inverse.to(dtype), self.against(x, dtype)[1]
        return op.Round(steps + zero) if self.zero.is_float else op.Round(steps) + zero

    def clamped(self, levels: Tensor) -> Tensor:
        return op.Clip(levels, constant(self.low, levels.dtype), constant(self.high, levels.dtype))

    def values(self, levels: Tensor) -> Tensor:
        scale, zero = self.against(levels, levels.dtype)
        return (levels - zero) * scale


def _quantized(x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    x = x.to(wide(x.dtype))
    if not grid.fits(dtype) or x.dtype != torch.float32:
        levels = grid.levels(x) if dtype.itemsize < 4 else grid.levels(x).to(torch.float64)
        return grid.clamped(levels).to(dtype)
    if isinstance(grid.low, int) and isinstance(grid.high, int):
        limits = {"low": grid.low, "high": grid.high}
        return _quantize(x, grid.scale, grid.zero, **limits, axis=grid.axis, dtype=dtype)
    return _quantize_linear(x, grid, dtype)


@composite("Quantize", lambda x, *grid, dtype, **settings: [(dtype, x.shape)])
def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor, *, low: int, high: int, axis: int | None, dtype: Any
) -> Tensor:
    return _quantize_linear(x, Grid(scale, zero, low, high, axis), dtype)


def _quantize_linear(x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    if _divides_exactly(grid.scale):
        return quantize_by_division(x, grid, dtype)
    # QuantizeLinear divides, which can fall on the other side of a tie. So round first.
    x = grid.values(grid.clamped(grid.levels(x)).to(x.dtype))
    return op.QuantizeLinear(x, *grid.operands(dtype), axis=grid.axis, shape=x.shape)


def quantize_by_division(x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    if not (isinstance(grid.low, int) and (grid.low, grid.high) == extremes(dtype)):
        scale, zero = grid.against(x, x.dtype)
        low, high = ((constant(n, x.dtype) - zero) * scale for n in (grid.low, grid.high))
        x = op.Clip(x, low, high) if grid.axis is None else op.Min(op.Max(x, low), high)
    return op.QuantizeLinear(x, *grid.operands(dtype), axis=grid.axis, shape=x.shape)


def _divides_exactly(scale: Tensor) -> bool:
    """Whether the scale is known to hold powers of two."""
    return scale.value is not None and bool((torch.frexp(scale.value).mantissa == 0.5).all())


def _dequantized(q: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    # DequantizeLinear takes int32, the type of a bias, only with a zero point of 0.
    known = grid.zero.value
    is_bias = q.dtype == torch.int32 and known is not None and not known.any()
    if dtype == torch.float64 or not (is_bias or grid.fits(q.dtype)):
        return grid.values(q.to(wide(dtype)))
    return op.DequantizeLinear(q, *grid.operands(q.dtype), axis=grid.axis, shape=q.shape)


def _fake_quantized(x: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """`x` rounded to the grid, and the mask of the elements that were not clamped."""
    x = x.to(wide(x.dtype))
    grid = dataclasses.replace(grid, scale=grid.scale.to(torch.float32))
    storage = next(filter(grid.fits, _STORAGE), None)
    levels = grid.levels(x)
    inside = (levels >= grid.low) & (levels <= grid.high)
    if storage is None or x.dtype == torch.float64:
        dtype = torch.float32 if grid.axis is None else x.dtype  # as PyTorch's two kernels have it
        return grid.values(grid.clamped(levels).to(dtype)), inside
    return _dequantized(_quantized(x, grid, storage), grid, x.dtype), inside


@implements(
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
    compute=RESULT,
)
def fake_quantize_with_mask(
    x: Tensor, scale: AsIs, zero: AsIs, *, quant_min: int, quant_max: int, axis: int | None = None
) -> tuple[Tensor, Tensor]:
    return _fake_quantized(x, Grid.of(x, scale, zero, quant_min, quant_max, axis))


@implements(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
    aten.fake_quantize_per_channel_affine.default,
    compute=RESULT,
)
def fake_quantize(
    x: Tensor, scale: AsIs, zero: AsIs, *, quant_min: int, quant_max: int, axis: int | None = None
) -> Tensor:
    return _fake_quantized(x, Grid.of(x, scale, zero, quant_min, quant_max, axis))[0]


@implements(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default, compute=RESULT)
def fake_quantize_if_enabled(
    x: Tensor, scale: AsIs, zero: AsIs, fake_quant_enabled: AsIs, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor]:
    y, inside = _fake_quantized(x, Grid.of(x, scale, zero, quant_min, quant_max))
    disabled = reshape(fake_quant_enabled, []) == 0
    return where(disabled, x, y.to(x.dtype)), inside | disabled


@implements(
    aten._fake_quantize_learnable_per_tensor_affine.default,
    aten._fake_quantize_learnable_per_channel_affine.default,
    compute=RESULT,
)
def fake_quantize_learnable(
    x: Tensor,
    scale: AsIs,
    zero: AsIs,
    *,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
    axis: int | None = None,
) -> Tensor:
    zero = op.Clip(op.Round(zero.to(torch.float32)), quant_min, quant_max).to(torch.int32)
    return _fake_quantized(x, Grid.of(x, scale, zero, quant_min, quant_max, axis))[0]


def _decomposed(*names: str) -> Callable[[F], F]:
    """Register every overload of `torch.ops.quantized_decomposed.<name>`, once it exists."""

    def register(function: F) -> F:
        def every_overload(packet: Any) -> None:
            overloads = [getattr(packet, name) for name in packet.overloads()]
            implements(*overloads, compute=RESULT)(function)

        for name in names:
            when_defined(f"quantized_decomposed::{name}")(every_overload)
        return function

    return register


@_decomposed("quantize_per_tensor", "quantize_per_channel")
def quantize(
    x: AsIs,
    step: AsIs,
    zero: AsIs,
    *,
    quant_min: AsIs,
    quant_max: AsIs,
    dtype: torch.dtype,
    axis: int | None = None,
) -> Tensor:
    return _quantized(x, Grid.of(x, step, zero, quant_min, quant_max, axis), dtype)


@_decomposed("dequantize_per_tensor", "dequantize_per_channel")
def dequantize(
    q: AsIs,
    step: AsIs,
    zero: AsIs,
    *,
    quant_min: AsIs,
    quant_max: AsIs,
    out_dtype: torch.dtype | None,
    axis: int | None = None,
) -> Tensor:
    grid = Grid.of(q, step, zero, quant_min, quant_max, axis)
    return _dequantized(q, grid, out_dtype or torch.float32)


@_decomposed("fake_quant_per_channel")
def fake_quant_per_channel(
    x: Tensor, scales: AsIs, zero_points: AsIs, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    grid = Grid.of(x, scales, zero_points.to(torch.int32), quant_min, quant_max, axis)
    return _fake_quantized(x, grid)[0]


def _in_rows(x: Tensor, scales: Tensor, zero_points: Tensor | None, length: Any) -> list[Tensor]:
    """Runs of `length` elements as rows, and a column each of scales and zero points."""
    rows = reshape(x, [x.numel // length, length])
    columns = [
        reshape(p, [p.numel, 1])
        for p in (scales, constant(0) if zero_points is None else zero_points)
    ]
    dtype = wide(torch.promote_types(x.dtype, scales.dtype))
    return [part.to(dtype) for part in (rows, *columns)]


def _group_length(x: Tensor, group_size: int | None) -> Any:
    return x.shape[-1] if group_size is None else size_min(x.shape[-1], group_size)


@_decomposed("quantize_per_token", "quantize_per_channel_group")
def quantize_rows(
    x: AsIs,
    scales: AsIs,
    zero_points: AsIs,
    quant_min: int,
    quant_max: int,
    *,
    group_size: int | None = None,
) -> Tensor:
    """Quantization by rows, which unlike QuantizeLinear adds the zero point before it rounds."""
    rows, scale, zero = _in_rows(x, scales, zero_points, _group_length(x, group_size))
    return reshape(
        op.Clip(op.Round(rows * op.Reciprocal(scale) + zero), quant_min, quant_max), x.shape
    )


@_decomposed("dequantize_per_token", "dequantize_per_channel_group")
def dequantize_rows(
    q: AsIs,
    scales: AsIs,
    zero_points: AsIs,
    quant_min: int,
    quant_max: int,
    *,
    output_dtype: torch.dtype,
    group_size: int | None = None,
) -> Tensor:
    rows, scale, zero = _in_rows(q, scales, zero_points, _group_length(q, group_size))
    return reshape((rows - zero) * scale, q.shape)


def _range_with_zero(x: Tensor, axes: int | None) -> tuple[Tensor, Tensor]:
    low, high = amin(x, axes, axes is not None), amax(x, axes, axes is not None)
    return op.Min(low, 0), op.Max(high, 0)


@_decomposed("choose_qparams")
def choose_qparams(x: AsIs, quant_min: int, quant_max: int, eps: float) -> tuple[Tensor, Tensor]:
    low, high = _range_with_zero(x, None)
    scale = op.Max(((high - low) / (quant_max - quant_min)).to(torch.float32), eps)[None]
    return scale, op.Clip(quant_min - op.Round(low.to(scale.dtype) / scale), quant_min, quant_max)


@_decomposed("choose_qparams_symmetric")
def choose_qparams_symmetric(
    x: AsIs, quant_min: int, quant_max: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (amax(abs(x)) / ((quant_max - quant_min) / 2)).to(torch.float32)
    return op.Max(scale, eps)[None], constant([128 if dtype == torch.uint8 else 0])


@_decomposed("choose_qparams_per_token")
def choose_qparams_per_token(x: AsIs) -> tuple[Tensor, Tensor]:
    scales = op.Max(amax(abs(x), -1, True).to(wide(x.dtype)), 1e-5) / 127
    return scales, full_like(scales, 0)


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_qparams_per_token_asymmetric(x: AsIs) -> tuple[Tensor, Tensor]:
    low, high = _range_with_zero(x, -1)
    scale = op.Max((high - low) / 255, torch.finfo(torch.float32).eps)
    low, high = low / scale, high / scale
    zero = where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    return scale, op.Round(op.Clip(zero, -128, 127))


@_decomposed("convert_element_type")
def convert_element_type(x: Tensor) -> Tensor:
    return x
