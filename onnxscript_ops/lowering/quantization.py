"""Arranges quantized weights so that a runtime computes with the integers themselves.

A runtime fuses a DequantizeLinear only into the product right after it. Anything between the two
leaves it to dequantize the whole weight in every call.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, composite, flatten, op, reshape, take
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.rewriting import Rules
from onnxscript_ops.lowering.target import active

arrange_quantized_weights = Rules("arrange_quantized_weights")
keep_activations = Rules("keep_activations")
widen_in_subgraphs = Rules("widen_in_subgraphs")

#: Operators that only move or pick elements, so what was on a grid stays on it.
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

    def widened(self) -> Tensor:
        """The weight, dequantized by arithmetic that a runtime does once, at load."""
        shape = list(self.levels.shape)
        blocks, grid = shape, [n if axis == self.axis else 1 for axis, n in enumerate(shape)]
        if self.block_size and self.axis is not None:
            before, length, after = shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]
            if length % self.block_size:  # no kernel takes a last block that is shorter
                return self.dequantized()
            count = length // self.block_size
            blocks, grid = ([*before, count, n, *after] for n in (self.block_size, 1))

        def as_floats(x: Tensor) -> Tensor:
            y = x.to(self.scale.dtype)
            active.get().widened_levels.add(y.ir.producer())
            return y

        steps = reshape(as_floats(self.levels), blocks)
        if self.zero is not None:
            steps = steps - reshape(as_floats(self.zero), grid)
        return reshape(steps * reshape(self.scale, grid), shape)

    def transposed(self) -> Quantized:
        levels, scale, zero = (
            x.mT if x is not None and x.ndim == 2 else x
            for x in (self.levels, self.scale, self.zero)
        )
        axis = None if self.axis is None else 1 - self.axis
        return Quantized(levels, scale, zero, axis, self.block_size)  # type: ignore[arg-type]


def is_stored(x: Tensor) -> bool:
    return x.weight is not None or x.value is not None


@composite("MayBeRounded")
def may_be_rounded(x: Tensor) -> Tensor:
    """`x` itself. A product of it with a quantized weight may round it to int8, block by block."""
    return x


def allows_rounding(x: Tensor) -> bool:
    return bool((x.made_by("Cast") or [x])[0].made_by("MayBeRounded"))


@keep_activations.matching("Linear", "MatMul", "Gemm")
def _float_product(y: Tensor) -> list[Tensor] | None:
    """Keep a weight from being fused into MatMulNBits, which would round `x` to int8."""
    return _with_widened_weight(y, unless_allowed=True)


@widen_in_subgraphs.matching("Linear", "MatMul", "Gemm")
def _inner_product(y: Tensor) -> list[Tensor] | None:
    """Keep a subgraph's weight from that fusion too, or the model fails to load.

    The fusion looks for the weight in the subgraph alone.
    """
    return None if y.ir.graph is active.get().graph else _with_widened_weight(y)


def _with_widened_weight(y: Tensor, unless_allowed: bool = False) -> list[Tensor] | None:
    node = y.ir.producer()
    request = current().request_of(node) if node else None
    x, weight, *others = request.inputs if request else (None, None)
    if request is None or x is None or weight is None or (unless_allowed and allows_rounding(x)):
        return None
    transposes = weight.made_by("Transpose") if weight.has_shape and weight.ndim == 2 else None
    source = transposes[0] if transposes else weight
    stored = Quantized.of((source.made_by("Cast") or [source])[0])
    if stored is None or not is_stored((stored.levels.made_by("Transpose") or [stored.levels])[0]):
        return None
    if Quantized.of(x) and not stored.block_size:  # an integer kernel takes both as they are
        return None
    widened = stored.widened().to(weight.dtype)
    inputs = [x, widened.mT if transposes else widened, *others]
    return current().record(dataclasses.replace(request, inputs=inputs))


@arrange_quantized_weights.replacing("Linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if (stored := Quantized.matrix(weight)) is None:
        return None
    rows = _dequantized_again(x)
    y = (x.to(torch.float32) if rows is None else rows) @ stored.transposed().dequantized()
    if bias is not None:
        # With an Add, ONNX Runtime makes a Gemm. That takes integers only with a rounded bias, and
        # not at all once an activation has been fused into it.
        is_integer = rows is not None or allows_rounding(x)
        y = op.Sum(y, bias.to(y.dtype)) if is_integer else y + bias.to(y.dtype)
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
    """A lookup in a quantized table that dequantizes only the rows that are asked for."""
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
