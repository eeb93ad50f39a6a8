"""Arranges quantized weights so that a runtime computes with the integers themselves.

A runtime fuses a DequantizeLinear only into the product right after it. Anything between the two
leaves it to dequantize the whole weight in every call.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, flatten, op, reshape, take
from onnxscript_ops.lowering.rewriting import Rules

arrange_quantized_weights = Rules("arrange_quantized_weights")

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
        return found if found and is_stored(found.levels) and x.ndim == 2 else None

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


def is_stored(x: Tensor) -> bool:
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
