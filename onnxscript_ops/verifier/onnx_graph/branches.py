"""A copy of a model whose outputs count how often each side of each If was taken."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx
from onnx.helper import make_node, make_tensor, make_tensor_value_info

FLOAT = onnx.TensorProto.FLOAT
_BODY_OF_SIDE = {"then_branch": True, "else_branch": False}


class Side(NamedTuple):
    number: int  # of the If, in the model
    source: str
    taken_if: bool


def counting(
    model: onnx.ModelProto, source_of: Callable[[onnx.NodeProto], str | None]
) -> tuple[onnx.ModelProto, list[Side]]:
    """The counting copy, with one output for each side.

    `source_of` names an If, or gives None to leave it out.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    counts = _Counter(source_of).count(copy.graph)
    del copy.graph.output[:]
    copy.graph.output.extend(map(_scalar, counts.values()))
    return copy, list(counts)


class _Counter:
    def __init__(self, source_of: Callable[[onnx.NodeProto], str | None]) -> None:
        self._source_of, self._serial = source_of, itertools.count()

    def count(self, graph: onnx.GraphProto) -> dict[Side, str]:
        """Adds a value to the graph for each side in it, however deep, and returns their names."""
        counts: dict[Side, str] = {}
        for node in list(graph.node):
            if node.op_type == "If":
                counts.update(self._through_branches(node))
            elif node.op_type in ("Loop", "Scan"):
                counts.update(self._through_loop(node, graph))
        return counts

    def _through_branches(self, node: onnx.NodeProto) -> Iterator[tuple[Side, str]]:
        bodies = {_BODY_OF_SIDE[a.name]: a.g for a in node.attribute}
        number, source = next(self._serial), self._source_of(node)
        for taken_if, body in bodies.items():
            counts = {} if source is None else {Side(number, source, taken_if): self._add(body, 1)}
            for side, name in (counts | self.count(body)).items():
                other = bodies[not taken_if]
                body.output.append(_scalar(name))
                other.output.append(_scalar(self._add(other, 0)))
                node.output.append(self._name())
                yield side, node.output[-1]

    def _through_loop(
        self, node: onnx.NodeProto, graph: onnx.GraphProto
    ) -> Iterator[tuple[Side, str]]:
        body = next(a.g for a in node.attribute if a.name == "body")
        for side, name in self.count(body).items():
            body.output.append(_scalar(name))
            node.output.append(self._name())
            for per_output in (a for a in node.attribute if a.name.startswith("scan_output_")):
                per_output.ints.append(0)
            graph.node.append(make_node("ReduceSum", node.output[-1:], [self._name()], keepdims=0))
            yield side, graph.node[-1].output[0]

    def _add(self, graph: onnx.GraphProto, constant: float) -> str:
        value = make_tensor("", FLOAT, [], [constant])
        graph.node.append(make_node("Constant", [], [self._name()], value=value))
        return graph.node[-1].output[0]

    def _name(self) -> str:
        return f"branch_count/{next(self._serial)}"


def _scalar(name: str) -> onnx.ValueInfoProto:
    return make_tensor_value_info(name, FLOAT, [])
