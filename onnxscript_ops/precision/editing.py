"""Adds nodes to a finished graph, which has names and no builder any more."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir
import torch

from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.origin import inherited

_AXES_ARE_AN_INPUT = 18


class Editor:
    """Hands out unused names, and collects the nodes that it makes until they are placed."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, model.opset_imports[""]
        nodes = list(self.graph.all_nodes())
        values = [*self.graph.inputs, *(x for node in nodes for x in node.outputs)]
        self._taken = {
            *self.graph.initializers,
            *(x.name for x in nodes),
            *(x.name for x in values),
        }
        self._serial = itertools.count()
        self._pending: list[ir.Node] = []

    def name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}.{next(self._serial)}"
        self._taken.add(name)
        return name

    def stored(self, contents: torch.Tensor, stem: str = "constant") -> ir.Value:
        tensor = StoredTensor(contents)
        kind = ir.TensorType(tensor.dtype)
        value = ir.Value(name=self.name(stem), type=kind, shape=tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(
        self, op_type: str, *inputs: ir.Value | float | list[int], **attributes: float | list[int]
    ) -> ir.Value:
        """Add a node with one result. A number stands for a float32, and a list for int64s."""
        operands = [
            x
            if isinstance(x, ir.Value)
            else self.stored(torch.tensor(x, dtype=torch.int64 if isinstance(x, list) else None))
            for x in inputs
        ]
        return self.node(op_type, operands, ir.convenience.convert_attributes(attributes))

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr]
    ) -> ir.Value:
        result = ir.Value(name=self.name(op_type.lower()))
        name = self.name(op_type)
        self._pending.append(ir.Node("", op_type, inputs, attributes, outputs=[result], name=name))
        return result

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.op("Cast", x, to=int(dtype))
        result.name = self.name(f"{x.name}.{dtype.numpy().name}")
        result.type, result.shape = ir.TensorType(dtype), x.shape
        return result

    def reduce(self, op_type: str, x: ir.Value, axes: list[int], keepdims: int) -> ir.Value:
        if self.opset >= _AXES_ARE_AN_INPUT:
            return self.op(op_type, x, axes, keepdims=keepdims)
        return self.op(op_type, x, axes=axes, keepdims=keepdims)

    def take(self, like: ir.Node | None = None) -> list[ir.Node]:
        """The nodes that were made since the last call, as coming from the same line as `like`."""
        nodes, self._pending = self._pending, []
        origin = like.metadata_props if like else {}
        for node in nodes:
            node.metadata_props.update(inherited(origin))
        return nodes
