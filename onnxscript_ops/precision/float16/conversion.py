"""Rewrites the chosen nodes and weights in float16, with a Cast wherever two types meet."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection

import onnx_ir as ir
import torch

from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.lowering.dead_code import is_used, subgraphs
from onnxscript_ops.precision.editing import Editor
from onnxscript_ops.precision.operators import MOVES, is_matrix, is_one_of, operands

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_READ_ANY_TYPE = frozenset(("Cast", "Shape", "Size"))


def convert(
    model: ir.Model,
    nodes: Collection[str],
    weights: Collection[str],
    halved: Callable[[str], torch.Tensor],
) -> None:
    """Convert the nodes and weights in place. `halved` gives an initializer in float16, by name.

    The inputs and outputs of the graph and of its subgraphs keep their types.
    """
    converter = _Converter(model, nodes, halved)
    for name in weights:
        model.graph.initializers[name].const_value = StoredTensor(halved(name))
        converter.retype(model.graph.initializers[name])
    converter.visit(model.graph, collections.ChainMap())
    for name in [name for name, x in model.graph.initializers.items() if not is_used(x)]:
        del model.graph.initializers[name]


class _Converter:
    def __init__(
        self, model: ir.Model, nodes: Collection[str], halved: Callable[[str], torch.Tensor]
    ) -> None:
        self.editor, self.nodes, self.halved = Editor(model), nodes, halved
        self.narrowed: set[ir.Value] = set()
        self.twins: dict[ir.Value, ir.Value] = {}

    def retype(self, value: ir.Value) -> None:
        value.type = ir.TensorType(HALF)
        self.narrowed.add(value)

    def visit(self, graph: ir.Graph, casts: collections.ChainMap[ir.Value, ir.Value]) -> None:
        """Convert one graph.

        `casts` has each value's twin in the other type, if this graph can read one.
        """
        for node in list(graph):
            for body in subgraphs(node):
                self.visit(body, casts.new_child())
            given = {i: x for i, x in enumerate(node.inputs) if x in self.narrowed}
            wide = operands(node)
            if node.name in self.nodes or (given and not wide and is_one_of(node, MOVES)):
                to_cast = wide
                for value in (x for x in node.outputs if x.dtype == FLOAT):
                    self.retype(value)
                if node.op_type == "Resize":
                    to_cast |= {i: x for i, x in given.items() if i and x is not None}
            else:
                is_indifferent = is_one_of(node, _READ_ANY_TYPE)
                to_cast = (
                    {} if is_indifferent else {i: x for i, x in given.items() if x is not None}
                )
            for index, value in to_cast.items():
                if value not in casts:
                    casts[value] = self._other_type(value)
                node.replace_input_with(index, casts[value])
            if added := self.editor.take(node):
                graph.insert_before(node, added)
        for index, value in enumerate(list(graph.outputs)):
            if value in self.narrowed:
                graph.outputs[index] = result = self.editor.cast(value, FLOAT)
                result.name, value.name = value.name, self.editor.name(f"{value.name}.float16")
                graph.extend(self.editor.take(value.producer()))

    def _other_type(self, value: ir.Value) -> ir.Value:
        if value in self.narrowed:
            return self.editor.cast(value, FLOAT)
        # A matrix that others read in float32 is not stored a second time.
        if value.const_value is None or (is_matrix(value) and len(value.uses()) > 1):
            return self.editor.cast(value, HALF)
        if value not in self.twins:
            name = str(value.name)
            self.twins[value] = self.editor.stored(self.halved(name), f"{name}.float16")
        return self.twins[value]
