"""torchao's affine quantization, which has a scale for each block of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Tensor, is_static, op, opset, reshape
from onnxscript_ops.registry import RESULT, AsIs, implements, when_defined

BLOCKS_SINCE = 21


def opset_for_blocks(program: torch.export.ExportedProgram) -> int:
    """The opset that keeps a program's torchao weights packed, or 0 if it has none."""
    packet = getattr(torch.ops.torchao, "dequantize_affine", None)
    found = packet and program.graph.find_nodes(op="call_function", target=packet.default)
    return BLOCKS_SINCE if found else 0


def dequantize_affine(
    q: AsIs,
    block_size: Sequence[Dim],
    scale: AsIs,
    zero_point: AsIs,
    input_dtype: torch.dtype,
    quant_min: Any,
    quant_max: Any,
    output_dtype: torch.dtype,
) -> Tensor:
    """Stored integers become a DequantizeLinear, which runtimes fuse into the product after it."""
    if q.weight is None or q.dtype not in (torch.int8, torch.uint8):
        return NotImplemented
    if not is_static(*block_size) or (zero_point is not None and zero_point.is_float):
        return NotImplemented
    counts = [size // block for size, block in zip(q.shape, block_size)]
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    blocked = [axis for axis, block in enumerate(block_size) if block != 1]
    layout: dict[str, Any]
    if not varying:
        counts, layout = [], {}
    elif len(varying) == 1 and varying[0] not in blocked:
        counts, layout = [counts[varying[0]]], {"axis": varying[0]}
    elif len(blocked) == 1 and opset() >= BLOCKS_SINCE:
        layout = {"axis": blocked[0], "block_size": block_size[blocked[0]]}
    else:
        return NotImplemented
    zero = None if zero_point is None else reshape(zero_point.to(q.dtype), counts)
    scale = reshape(scale.to(torch.float32), counts)
    return op.DequantizeLinear(q, scale, zero, **layout, shape=q.shape)


@when_defined("torchao::dequantize_affine")
def _register(packet: Any) -> None:
    implements(packet.default, compute=RESULT)(dequantize_affine)


@when_defined("export::access_subclass_inner_tensor")
def _register_refusal(packet: Any) -> None:
    @implements(packet.default)
    def inner_tensor(x: AsIs, name: str) -> Tensor:
        raise Refusal(
            "",
            "it reads a part of a tensor subclass, such as a weight that torchao quantized",
            "pass the module itself, and not an ExportedProgram of it",
        )
