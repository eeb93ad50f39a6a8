"""Arranges quantized weights so that a runtime computes with the integers themselves.

A runtime fuses a DequantizeLinear only into the product right after it. Anything between the two
leaves it to dequantize the whole weight in every call.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, constant, flatten, op, reshape, take
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.ops.quantization import Grid, follows_dequantization

arrange_quantized_weights = Rules("arrange_quantized_weights")
multiply_integers = Rules("multiply_integers")

#: These only move or pick elements, so what was on a grid stays on it.
_ON_THE_GRID = ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "WindowMaxima", "Identity", "Relu")


@dataclasses.dataclass(frozen=True)
class Quantized:
    """The operands of a DequantizeLinear. `axis` is None if there is one scale."""

    levels: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None
    block_size: int | None

    @staticmethod
    def of(x: Tensor) -> Quantized | None:
        levels, scale, zero, *_ = *(x.made_by("DequantizeLinear") or ()), None, None, None
        if levels is None or scale is None or levels.dtype.itemsize != 1:
            return None
        if zero is not None and zero.value is not None and not zero.value.any() and scale.ndim:
            zero = None
        axis = 1 if x.attribute("axis") is None else x.attribute("axis")
        block_size = x.attribute("block_size") or None
        return Quantized(levels, scale, zero, axis % x.ndim if scale.ndim else None, block_size)

    @staticmethod
    def matrix(x: Tensor) -> Quantized | None:
        """The stored weight that `x` is, rounded to a half type or not."""
        cast = x.made_by("Cast")
        found = Quantized.of(cast[0] if cast and x.is_float and x.dtype.itemsize == 2 else x)
        return found if found and _is_stored(found.levels) and x.ndim == 2 else None

    def dequantized(self) -> Tensor:
        layout = {"axis": self.axis, "block_size": self.block_size, "shape": self.levels.shape}
        return op.DequantizeLinear(self.levels, self.scale, self.zero, **layout)

    def transposed(self) -> Quantized:
        levels, scale, zero = (
            x.mT if x is not None and x.ndim == 2 else x
            for x in (self.levels, self.scale, self.zero)
        )
        axis = None if self.axis is None else 1 - self.axis
        return Quantized(levels, scale, zero, axis, self.block_size)  # type: ignore[arg-type]


def _is_stored(x: Tensor) -> bool:
    return x.weight is not None or x.value is not None


@arrange_quantized_weights.replacing("Linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if (stored := Quantized.matrix(weight)) is None:
        return None
    rows = _dequantized_again(x)
    y = (x.to(torch.float32) if rows is None else rows) @ stored.transposed().dequantized()
    if bias is not None:
        # With an Add, ONNX Runtime makes a Gemm, which takes integers only with a rounded bias.
        y = y + bias.to(y.dtype) if rows is None else op.Sum(y, bias.to(y.dtype))
    return y.to(x.dtype)


def _dequantized_again(x: Tensor) -> Tensor | None:
    """`x` as the result of a DequantizeLinear, if it is one that was since pooled or reshaped."""
    source = x
    while operands := next(filter(None, map(source.made_by, _ON_THE_GRID)), None):
        source = operands[0]
    found = Quantized.of(source)
    if found is None or found.axis is not None or found.zero is None or x.dtype != torch.float32:
        return None
    if source is x:
        return x
    levels = op.QuantizeLinear(x, found.scale, found.zero, shape=x.shape)
    return dataclasses.replace(found, levels=levels).dequantized()


@arrange_quantized_weights.replacing("Transpose")
def _transposed(x: Tensor, perm: list[int]) -> Tensor | None:
    stored = Quantized.matrix(x)
    if stored is None or list(perm) != [1, 0]:
        return None
    return stored.transposed().dequantized().to(x.dtype)


@arrange_quantized_weights.replacing("Gather")
def _embedding(table: Tensor, index: Tensor, axis: int = 0) -> Tensor | None:
    """Only the rows that are asked for are dequantized."""
    stored = Quantized.matrix(table)
    if stored is None or axis != 0 or (stored.block_size and stored.axis == 0):
        return None
    rows = flatten(index) if index.ndim else reshape(index, [1])
    parts = {"levels": stored.levels}
    if stored.block_size or stored.axis == 0:
        parts |= {"scale": stored.scale} | ({} if stored.zero is None else {"zero": stored.zero})
    taken: dict[str, Any] = {name: _rows_of(x, rows) for name, x in parts.items()}
    y = dataclasses.replace(stored, **taken).dequantized().to(table.dtype)
    return reshape(y, [*index.shape, table.shape[1]])


def _rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """ONNX Runtime fuses no product that shares its scales, as a tied head would. It makes a copy
    of a reshaped or transposed weight when it loads the model."""
    return take(x, rows, 0) if x.ndim == 2 else flatten(take(x[None], rows, 1))


def _unsigned(x: Tensor) -> Tensor:
    """int8 moved up by 128."""
    return x.to(torch.uint8) ^ 128 if x.dtype == torch.int8 else x


def _integer_product(
    a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None, has_7_bits: bool = False
) -> Tensor:
    """ONNX Runtime has no quick kernel for signed rows. Without VNNI, its kernel for unsigned rows
    and signed columns saturates, unless the rows have seven bits."""
    a_zero = constant(0, a.dtype) if a_zero is None else a_zero
    if not has_7_bits:
        b, b_zero = _unsigned(b), _unsigned(constant(0, b.dtype) if b_zero is None else b_zero)
    shape = [*a.shape[:-1], b.shape[1]]
    return op.MatMulInteger(_unsigned(a), b, _unsigned(a_zero), b_zero, shape=shape)


@multiply_integers.replacing("Linear")
def _dynamic_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The runtime fuses a DequantizeLinear only if its scale is a constant."""
    rows, stored = Quantized.of(x), Quantized.matrix(weight)
    if rows is None or rows.axis is not None or _is_stored(rows.scale):
        return None
    if stored is None or stored.block_size or stored.axis == 1:
        return None
    levels, has_7_bits = rows.levels, False
    if (operands := levels.made_by("Quantize")) and levels.attribute("axis") is None:
        low, high = levels.attribute("low"), levels.attribute("high")
        has_7_bits = levels.dtype == torch.uint8 and high < 128
        levels = _by_division(operands[0], operands[1], operands[2], low, high, levels.dtype)
    product = _integer_product(levels, rows.zero, stored.levels.mT, stored.zero, has_7_bits)
    y = product.to(x.dtype) * (rows.scale * stored.scale)
    return y if bias is None else y + bias


def _by_division(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """QuantizeLinear itself, as the fused kernels round. A narrower range is cut out after it."""
    operands = Grid(scale, zero, low, high, None).operands(dtype)
    levels, kind = op.QuantizeLinear(x, *operands, shape=x.shape), torch.iinfo(dtype)
    return levels if (low, high) == (kind.min, kind.max) else op.Clip(levels, low, high)


@multiply_integers.replacing("Quantize")
def _narrow_range(x: Tensor, scale: Tensor, zero: Tensor, axis: int | None, **limits: Any) -> Any:
    """A Clip before the QuantizeLinear would keep it from being fused into a convolution."""
    if axis is not None or limits["dtype"].itemsize != 1 or not follows_dequantization(x):
        return None
    return _by_division(x, scale, zero, **limits)


@multiply_integers.replacing("MatMul")
def _widened_product(a: Tensor, b: Tensor) -> Tensor | None:
    """An int32 product of matrices that were bytes, as `torch._int_mm` is."""
    left, right = a.made_by("Cast"), b.made_by("Cast")
    if a.dtype != torch.int32 or not left or not right or a.ndim < 2 or b.ndim != 2:
        return None
    if not {left[0].dtype, right[0].dtype} <= {torch.int8, torch.uint8}:
        return None
    return _integer_product(left[0], None, right[0], None)
