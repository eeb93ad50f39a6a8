"""Quantized weights in ONNX Runtime's own operators, MatMulNBits and GatherBlockQuantized.

The runtime makes the first from standard nodes too, but not for a weight that two layers use. And
without the second, it keeps an embedding in memory as int8.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from onnxscript_ops.graph import Tensor, expand, reshape
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.quantization import Quantized, allows_rounding
from onnxscript_ops.lowering.rewriting import Rules, foreign
from onnxscript_ops.lowering.target import Rearranged, active

DOMAIN = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)
#: MatMulNBits' accuracy levels: it takes its rows as they are, or rounds them to int8.
_FLOAT_KERNEL, _INTEGER_KERNEL = 1, 4

use_block_kernels = Rules("use_block_kernels")


def _in_blocks(weight: Tensor) -> tuple[list[Tensor | None], dict[str, int]] | None:
    """A weight as the two operators below take it: levels, scales, zero points, and attributes."""
    stored, lowering = Quantized.matrix(weight), active.get()
    if stored and stored.axis in (0, None) and stored.zero is None and not stored.block_size:
        stored = _cut_into_blocks(stored)
    if stored is None or stored.axis != 1 or stored.block_size not in _BLOCK_SIZES:
        return None
    parts = [x for x in (stored.levels, stored.zero) if x is not None]
    if not lowering.weights_are_fixed or any(x.weight is None for x in parts):
        return None
    if stored.levels.dtype != torch.int8 or weight.shape[1] % stored.block_size:
        return None
    fits = all(x.weight.min() >= -8 and x.weight.max() <= 7 for x in parts)  # type: ignore[union-attr]
    bits = 4 if fits else 8
    levels, zero, *_ = *(_packed(x, bits) for x in parts), None
    return [levels, stored.scale, zero], {"bits": bits, "block_size": stored.block_size}


def _cut_into_blocks(stored: Quantized) -> Quantized:
    """One scale, or one for each row, repeated for the longest blocks that fit."""
    rows, depth = map(int, stored.levels.shape)
    size = math.gcd(depth, _BLOCK_SIZES[-1])
    scale = expand(reshape(stored.scale, [stored.scale.numel, 1]), [rows, depth // size])
    return Quantized(stored.levels, scale, None, 1, size)


def _packed(x: Tensor, bits: int) -> Tensor:
    """A weight's levels, unsigned, and two to a byte at four bits. A tied weight is packed once."""
    assert x.weight is not None
    if bits not in (known := x.ir.meta.setdefault("packed", {})):
        rows = x.weight.view(torch.uint8) + (1 << bits - 1)
        if bits == 4:
            rows = F.pad(rows, (0, rows.shape[1] % 2))
            rows = rows[:, ::2] | rows[:, 1::2] << 4
        known[bits] = current().weight(rows, f"{x.ir.name}.packed")
        active.get().rearranged[str(x.ir.name)] = Rearranged(known[bits].ir, None)
    return known[bits]


@use_block_kernels.replacing("Linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    rows, stored = Quantized.of(x), Quantized.matrix(weight)
    if rows and stored and not stored.block_size:  # a product of two integer matrices is quicker
        return None
    if (found := _in_blocks(weight)) is None:
        return None
    ((levels, scale, zero), layout), (columns, depth) = found, weight.shape
    assert levels is not None and scale is not None
    blocks = reshape(levels, [*scale.shape, levels.shape[1] // scale.shape[1]])
    bias = None if bias is None else expand(bias.to(torch.float32), [columns])
    (y,) = foreign(
        DOMAIN,
        "MatMulNBits",
        [x.to(torch.float32), blocks, scale, zero, None, bias],
        [(torch.float32, [*x.shape[:-1], columns])],
        K=depth,
        N=columns,
        accuracy_level=_INTEGER_KERNEL if allows_rounding(x) else _FLOAT_KERNEL,
        **layout,
    )
    return y.to(x.dtype)


@use_block_kernels.replacing("Gather")
def _embedding(table: Tensor, index: Tensor, axis: int = 0) -> Tensor | None:
    if axis != 0 or (found := _in_blocks(table)) is None:
        return None
    (levels, scale, zero), layout = found
    kinds = [(torch.float32, [*index.shape, table.shape[1]])]
    inputs = [levels, index, scale, zero]
    (y,) = foreign(DOMAIN, "GatherBlockQuantized", inputs, kinds, quantize_axis=1, **layout)
    return y.to(table.dtype)
