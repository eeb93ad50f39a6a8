"""Products of two quantized operands that ONNX Runtime would otherwise compute in floats."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, cond, constant, extremes, op, permute, reshape
from onnxscript_ops.lowering.quantization import Quantized, is_stored
from onnxscript_ops.lowering.requantization import follows_dequantization
from onnxscript_ops.lowering.rewriting import Rules, readers
from onnxscript_ops.lowering.saturation import moved, sums_saturate
from onnxscript_ops.ops.quantization import Grid

multiply_integers = Rules("multiply_integers")


def _by_division(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """QuantizeLinear itself, as the fused kernels round. A narrower range is cut out after it."""
    operands = Grid(scale, zero, low, high, None).operands(dtype)
    levels = op.QuantizeLinear(x, *operands, shape=x.shape)
    return levels if (low, high) == extremes(dtype) else op.Clip(levels, low, high)


def _integer_product(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """The product of two integer matrices.

    The rows are made unsigned: the kernel for signed ones is thirty times slower.
    """
    operands = a.made_by("Quantize") if a.attribute("axis") is None else None
    low, high = (a.attribute("low"), a.attribute("high")) if operands else extremes(a.dtype)
    offset = 128 if a.dtype == torch.int8 else 0
    if operands:
        x, scale, zero = operands
        limits = int(low) + offset, int(high) + offset
        a = _by_division(x, scale, moved(zero, offset), *limits, torch.uint8)
    else:
        a = moved(a, offset)
    a_zero = constant(offset, a.dtype) if a_zero is None else moved(a_zero, offset)
    shape = [*a.shape[:-1], b.shape[1]]

    def quick() -> Tensor:
        return op.MatMulInteger(a, b, a_zero, b_zero, shape=shape)

    def unsigned() -> Tensor:
        zero = constant(128, a.dtype) if b_zero is None else moved(b_zero, 128)
        return op.MatMulInteger(a, moved(b, 128), a_zero, zero, shape=shape)

    if high + offset < 128 or b.dtype == torch.uint8:
        return quick()
    return cond(sums_saturate(), unsigned, quick)


@multiply_integers.replacing("Linear")
def _dynamic_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """A linear layer on dynamically quantized rows, in integers.

    The runtime fuses a DequantizeLinear only if its scale is a constant.
    """
    rows, stored = Quantized.of(x), Quantized.matrix(weight)
    if rows is None or rows.axis is not None or is_stored(rows.scale):
        return None
    if stored is None or stored.block_size or stored.axis == 1:
        return None
    product = _integer_product(rows.levels, rows.zero, stored.levels.mT, stored.zero)
    y = product.to(x.dtype) * (rows.scale * stored.scale)
    return y if bias is None else y + bias


@multiply_integers.replacing("MatMul")
def _widened_product(a: Tensor, b: Tensor) -> Tensor | None:
    """An int32 product of matrices that were bytes, as `torch._int_mm` is."""
    left, right = a.made_by("Cast"), b.made_by("Cast")
    if a.dtype != torch.int32 or not left or not right or a.ndim < 2 or b.ndim != 2:
        return None
    if not {left[0].dtype, right[0].dtype} <= {torch.int8, torch.uint8}:
        return None
    return _integer_product(left[0], None, right[0], None)


@multiply_integers.replacing("Quantize")
def _narrow_range(x: Tensor, scale: Tensor, zero: Tensor, axis: int | None, **limits: Any) -> Any:
    """Quantization to a narrow range.

    Its Clip goes last, so that a convolution can absorb the QuantizeLinear.
    """
    if axis is not None or limits["dtype"].itemsize != 1 or not follows_dequantization(x):
        return None
    return _by_division(x, scale, zero, **limits)


@multiply_integers.matching("Conv")
def _pointwise_convolution(y: Tensor) -> Tensor | None:
    """A quantized 1x1 convolution with a float result, as a MatMul.

    QLinearConv gives only integers.
    """
    x, weight, bias, *_ = *(y.made_by("Conv") or ()), None, None, None
    if x is None or weight is None or _is_quantized_next(y):
        return None
    rows, stored = Quantized.of(x), Quantized.of(weight)
    if rows is None or rows.axis is not None or not is_stored(rows.scale):
        return None
    if stored is None or stored.block_size or stored.axis not in (None, 0):
        return None
    sizes = [*weight.shape[2:], *(y.attribute("strides") or ()), y.attribute("group") or 1]
    if set(sizes) != {1} or any(y.attribute("pads") or ()):
        return None
    last = [0, *range(2, x.ndim), 1]
    pixels = dataclasses.replace(rows, levels=permute(rows.levels, last)).dequantized()
    matrix = dataclasses.replace(stored, levels=reshape(stored.levels, weight.shape[:2]))
    product = pixels @ matrix.transposed().dequantized()
    product = product if bias is None else op.Sum(product, bias)
    return permute(product, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _is_quantized_next(y: Tensor) -> bool:
    nodes = readers(y.ir)
    while len(nodes) == 1 and nodes[0].op_type in ("Relu", "Clip", "PassingNaNOn"):
        nodes = list(nodes[0].outputs[0].consumers())
    return bool(nodes) and all(node.op_type == "Quantize" for node in nodes)
