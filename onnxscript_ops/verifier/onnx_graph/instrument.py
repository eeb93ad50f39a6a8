"""Nodes added to a piece, to hold its values to their type or to disturb them on purpose."""

from __future__ import annotations

import onnx
from onnx.helper import make_node

from onnxscript_ops.verifier.onnx_graph.graph import Graph, Piece, Values, local_name, value_info

NUDGE = "nudge/"


def float16_values(graph: Graph, piece: Piece) -> list[str]:
    types = {name: graph.types.get(name) for name in graph.made_by(piece)}
    return [
        n for n, t in types.items() if t and t.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    ]


def instrument(
    model: onnx.ModelProto, graph: Graph, piece: Piece, nudges: Values | None = None
) -> onnx.ModelProto:
    """A copy of the piece's model in which every float16 value is really rounded.

    Even unoptimized, ONNX Runtime computes float16 in float32 and drops the casts in between. It
    keeps the rounding of a value that is both an output and cast to float32 by the model itself.
    Those further outputs come last. Each of `nudges` becomes an input, NUDGE + its name, that is
    added to the value of that name.
    """
    nudges, halves = nudges or {}, set(float16_values(graph, piece))
    tapped = {local_name(0, name): name for name in (*halves, *nudges)}
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    for original in model.graph.node:
        node = result.graph.node.add()
        node.CopyFrom(original)
        for position, output in enumerate(original.output):
            if (name := tapped.get(output)) is None:
                continue
            stages: list[tuple[str, list[str], dict]] = []
            node.output[position] = value = f"raw/{output}"
            if name in nudges:
                result.graph.input.append(value_info(NUDGE + name, nudges[name]))
                stages = [("Add", [NUDGE + name], {})]
            if name in halves:
                result.graph.output.add(name=value)
                wide, narrow = {"to": onnx.TensorProto.FLOAT}, {"to": onnx.TensorProto.FLOAT16}
                stages = [("Cast", [], wide), *stages, ("Cast", [], narrow)]
            for number, (op_type, operands, attributes) in enumerate(stages, 1):
                made = output if number == len(stages) else f"stage{number}/{output}"
                result.graph.node.append(
                    make_node(op_type, [value, *operands], [made], **attributes)
                )
                value = made
    return result
