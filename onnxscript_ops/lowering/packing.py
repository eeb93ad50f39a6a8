"""Stores quantized weights of four bits two to a byte. PyTorch has no type for that."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxscript_ops.lowering.target import Lowering, Pass, Rearranged, optimization
from onnxscript_ops.origin import inherited

_INT4_SINCE = 21


class _Int4Tensor(ir.Tensor):
    """A view of an int8 tensor, which is packed only when it is written."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor, dtype=ir.DataType.INT4)  # type: ignore[arg-type]

    def numpy(self) -> np.ndarray:
        tensor: Any = self.raw
        return tensor.cpu().contiguous().numpy().astype(self.dtype.numpy())

    def tobytes(self) -> bytes:
        return ir.Tensor(self.numpy()).tobytes()

    def tofile(self, file: Any) -> None:
        file.write(self.tobytes())


def pack_weights(*, casts_int4: bool) -> Pass:
    """The pass that stores four-bit weights as int4.

    Without `casts_int4`, a weight that an embedding reads keeps its bytes.
    """

    @optimization
    def pack_weights(lowering: Lowering) -> None:
        if lowering.weights_are_fixed and lowering.builder.opset >= _INT4_SINCE:
            packer = _Packer(lowering, casts_int4)
            for node in list(lowering.graph.all_nodes()):
                if node in lowering.widened_levels or (
                    node.op_type == "DequantizeLinear" and not _meets_quantized_inputs(node)
                ):
                    packer.narrow(node)
            packer.widen_for_other_users()

    return pack_weights


def _meets_quantized_inputs(node: ir.Node) -> bool:
    """Whether the node's user has another quantized operand. Such kernels take only bytes."""
    others = (x for user in node.outputs[0].consumers() for x in user.inputs if x is not None)
    producers = {x.producer() for x in others} - {None, node}
    return any(other and other.op_type == "DequantizeLinear" for other in producers)


class _Packer:
    def __init__(self, lowering: Lowering, casts_int4: bool) -> None:
        self.lowering, self.casts_int4 = lowering, casts_int4
        self.packed: dict[ir.Value, ir.Value] = {}

    def narrow(self, node: ir.Node) -> None:
        """Give a DequantizeLinear or a Cast its levels and zero points as int4, if both fit."""
        operands = {index: x for index, x in enumerate(node.inputs) if x is not None and index != 1}
        if not all(self._fits(_source(x)) for x in operands.values()):
            return
        for index, x in operands.items():
            packed, step = self._pack(_source(x)), x.producer()
            if step is None:
                node.replace_input_with(index, packed)
            elif step.op_type == "Transpose":
                twin = ir.Node("", step.op_type, [packed], step.attributes.values())
                node.replace_input_with(index, _inserted(twin, node, packed.dtype, x.shape))
                if not x.uses() and step.graph is not None:
                    step.graph.remove(step, safe=True)

    def widen_for_other_users(self) -> None:
        """Cast packed weights back to int8 for users such as Gather.

        A runtime casts once, at load.
        """
        for weight, packed in self.packed.items():
            for user, index in list(weight.uses()):
                cast = ir.node("Cast", [packed], {"to": ir.DataType.INT8})
                user.replace_input_with(index, _inserted(cast, user, weight.dtype, weight.shape))

    def _fits(self, value: ir.Value) -> bool:
        contents = self.lowering.builder.contents(value)
        if contents is None or contents.dtype != torch.int8 or not contents.numel():
            return False
        users = (user for x in _with_transposes(value) for user in x.consumers())
        if not self.casts_int4 and {x.op_type for x in users} - {"DequantizeLinear", "Transpose"}:
            return False
        return bool(contents.min() >= -8 and contents.max() <= 7)

    def _pack(self, value: ir.Value) -> ir.Value:
        if value not in self.packed:
            contents = self.lowering.builder.contents(value)
            assert contents is not None
            stored = _Int4Tensor(contents)
            kind = ir.TensorType(stored.dtype)
            packed = ir.Value(name=value.name, type=kind, shape=stored.shape, const_value=stored)
            self.packed[value], rearranged = packed, self.lowering.rearranged
            names = [name for name, weight in rearranged.items() if weight.value is value]
            rearranged.update(dict.fromkeys(names or [str(value.name)], Rearranged(packed, None)))
        return self.packed[value]


def _source(value: ir.Value) -> ir.Value:
    """The value that this one is the transpose of, or some rows of, or else itself."""
    step = value.producer()
    moves = step is not None and step.op_type in ("Transpose", "Gather")
    return step.inputs[0] if moves else value  # type: ignore[union-attr, return-value]


def _with_transposes(value: ir.Value) -> list[ir.Value]:
    return [value, *(user.outputs[0] for user in value.consumers() if user.op_type == "Transpose")]


def _inserted(
    node: ir.Node, user: ir.Node, dtype: ir.DataType | None, shape: ir.Shape | None
) -> ir.Value:
    node.metadata_props.update(inherited(user.metadata_props))
    user.prepend(node)
    node.outputs[0].shape, node.outputs[0].dtype = shape, dtype  # type: ignore[assignment]
    return node.outputs[0]
