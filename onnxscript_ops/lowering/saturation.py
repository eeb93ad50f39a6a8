"""Keeps ONNX Runtime's integer kernels exact on x86 processors without VNNI.

There, its kernel for unsigned rows and signed weights adds pairs of products in 16 bits, which
saturate unless the rows have only seven bits. Unsigned weights are exact everywhere, but three
times slower with VNNI. So the graph holds both forms in an If, on a condition of constants: the
runtime works it out when it loads the model, and keeps one branch.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, cond, constant, expand, op
from onnxscript_ops.lowering.quantization import Quantized, is_stored
from onnxscript_ops.lowering.rewriting import Rules

avoid_saturation = Rules("avoid_saturation")


def sums_saturate() -> Tensor:
    rows = constant(torch.full((2, 16), 255, dtype=torch.uint8))
    columns = constant(torch.full((16, 2), 127, dtype=torch.int8))
    return op.MatMulInteger(rows, columns, shape=[2, 2])[0, 0] < 16 * 255 * 127


def moved(x: Tensor, offset: int) -> Tensor:
    """Bytes plus an offset, as uint8."""
    return (x.to(torch.int32) + offset if offset else x).to(torch.uint8)


def _unmoved(x: Tensor) -> Tensor:
    source = x.made_by("Transpose") or x.made_by("Reshape")
    return _unmoved(source[0]) if source else x


def _has_7_bits(levels: Tensor) -> bool:
    levels, clipped = _unmoved(levels), _unmoved(levels).made_by("Clip")
    high = clipped[2].literal if clipped and len(clipped) == 3 else levels.attribute("high")
    return levels.dtype == torch.uint8 and high is not None and high < 128


def _safe_weight(x: Tensor, weight: Tensor) -> Tensor | None:
    rows, stored = Quantized.of(x), Quantized.of(weight)
    if rows is None or rows.axis is not None or not is_stored(rows.scale):
        return None
    if stored is None or stored.block_size or stored.levels.dtype != torch.int8:
        return None
    if _has_7_bits(rows.levels) or not is_stored(_unmoved(stored.levels)):
        return None

    def signed() -> Tensor:  # the Identity keeps this node apart from the equal one outside
        return dataclasses.replace(stored, levels=op.Identity(stored.levels)).dequantized()

    def unsigned() -> Tensor:
        zero = expand(constant(0, torch.int8), stored.scale.shape)
        zero = moved(zero if stored.zero is None else stored.zero, 128)
        levels = moved(stored.levels, 128)
        return dataclasses.replace(stored, levels=levels, zero=zero).dequantized()

    return cond(sums_saturate(), unsigned, signed)


@avoid_saturation.replacing("MatMul")
def _product(x: Tensor, weight: Tensor) -> Tensor | None:
    return None if (safe := _safe_weight(x, weight)) is None else x @ safe


@avoid_saturation.replacing("Conv")
def _convolution(x: Tensor, weight: Tensor, *bias: Tensor, **settings: Any) -> Tensor | None:
    safe = _safe_weight(x, weight)
    return None if safe is None else op.Conv(x, safe, *bias, **settings)
