"""Finds how large the values inside a graph get, in its branches and loops too."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.precision.editing import Editor
from onnxscript_ops.precision.running import Trial

#: What a part of the probe's result stands for, and its length: a value, or the nodes of a graph.
_Part: TypeAlias = tuple[str | list[str], int]
_NOT_REACHED = -1.0


class Probe:
    """A graph that reports the peaks of its values. It takes `model` apart.

    `widths` names float32 values: 1 asks for a value's peak, and the length of its last axis for a
    peak at each place along it. A run may replace the `replaceable` weights.
    """

    def __init__(
        self, model: ir.Model, widths: Mapping[str, int], replaceable: Iterable[str] = ()
    ) -> None:
        self._editor, self._widths = Editor(model), widths
        peaks, self._parts = self._gather(model.graph)
        model.graph.outputs[:] = [peaks]
        self._trial = Trial(model, replaceable)

    def run(
        self, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor] | None = None
    ) -> tuple[dict[str, torch.Tensor], set[str]]:
        """The largest finite magnitude of each computed value, and the nodes that ran."""
        (joined,) = self._trial.run(inputs, weights)
        peaks, reached = {}, set[str]()
        for (key, _), peak in zip(self._parts, joined.split([n for _, n in self._parts])):
            if peak[0] == _NOT_REACHED:
                continue
            if isinstance(key, str):
                peaks[key] = peak
            else:
                reached.update(key)
        return peaks, reached

    def _gather(self, graph: ir.Graph) -> tuple[ir.Value, list[_Part]]:
        """Adds a vector of all the peaks in the graph and below it."""
        editor, nodes = self._editor, list(graph)
        vectors = [editor.stored(torch.zeros(1))]
        parts: list[_Part] = [([str(node.name) for node in nodes], 1)]
        for node in nodes:
            if node.op_type in ("If", "Loop") and not node.domain:
                inner = [self._gather(body) for body in subgraphs(node)]
                vectors.append(self._hand_out(node, inner))
                parts += [part for _, found in inner for part in found]
        values = [*graph.inputs, *(x for node in nodes for x in node.outputs)]
        for value in (x for x in values if x.name in self._widths):
            parts.append((str(value.name), width := self._widths[str(value.name)]))
            vectors.append(self._peaks(value, width))
        joined = editor.op("Concat", *vectors, axis=0)
        joined.type = ir.TensorType(ir.DataType.FLOAT)
        graph.extend(editor.take())
        return joined, parts

    def _peaks(self, x: ir.Value, width: int) -> ir.Value:
        op = self._editor.op
        size = op("Abs", x)
        rows = op("Reshape", op("Where", op("Less", size, math.inf), size, 0.0), [-1, width])
        rows = op("Concat", rows, self._editor.stored(torch.zeros(1, width)), axis=0)  # if empty
        return self._editor.reduce("ReduceMax", rows, [0], keepdims=0)

    def _hand_out(self, node: ir.Node, inner: list[tuple[ir.Value, list[_Part]]]) -> ir.Value:
        """Gives an If or a Loop one more result, which holds the vectors of its subgraphs."""
        editor, kind = self._editor, ir.TensorType(ir.DataType.FLOAT)
        lengths = [sum(length for _, length in parts) for _, parts in inner]
        blanks = [editor.stored(torch.full([length], _NOT_REACHED)) for length in lengths]
        inputs, place = list(node.inputs), len(node.outputs)
        for index, (body, (vector, _)) in enumerate(zip(subgraphs(node), inner)):
            if node.op_type == "If":
                pieces = [*blanks[:index], vector, *blanks[index + 1 :]]
                body.outputs.append(result := editor.op("Concat", *pieces, axis=0))
            else:  # as the last of the state, which stands before the scan outputs
                place = len(inputs) - 2
                inputs.append(blanks[0])
                body.inputs.append(ir.Value(name=editor.name("peaks"), type=kind))
                body.outputs.insert(place + 1, result := editor.op("Max", body.inputs[-1], vector))
            result.type = kind
            body.extend(editor.take())
        # A node's results cannot be reordered, so their names move instead.
        node.resize_outputs(len(node.outputs) + 1)
        node.resize_inputs(len(inputs))
        node.replace_input_with(len(inputs) - 1, inputs[-1])
        for index in reversed(range(place, len(node.outputs) - 1)):
            old, new = node.outputs[index : index + 2]
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        peaks = node.outputs[place]
        peaks.name, peaks.type, peaks.shape = editor.name("peaks"), kind, None
        return peaks
