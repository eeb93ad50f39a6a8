"""Gives every value, node and dynamic axis of a finished graph its name."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxscript_ops.errors import ExportError
from onnxscript_ops.lowering.dead_code import is_check

_OUR_NAME = re.compile(r"\b[dn]\d+\b")
_BROADCAST_OF_EQUALS = re.compile(r"broadcast\((.+), \1\)")


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: collections.Counter[str] = collections.Counter()

    def claim(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}.{self._counts[stem]}"
        self._taken.add(name)
        return name


def stored_values(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The constants and weights that the nodes use."""
    used = (x for node in nodes for x in node.inputs if x is not None)
    return list(dict.fromkeys(x for x in used if x.const_value is not None and not x.producer()))


def _inner_values(graph: ir.Graph) -> Iterator[tuple[ir.Value, str]]:
    for subgraph in graph.subgraphs():
        yield from ((value, "carried") for value in subgraph.inputs)
    for node in graph.all_nodes():
        stem = node.metadata_props.get("fx_node") or node.op_type.lower()
        is_result = "fx_outputs" in node.metadata_props
        yield from ((x, stem if is_result else f"{stem}.{node.op_type}") for x in node.outputs)


def name_everything(
    graph: ir.Graph,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    state: Sequence[str] = (),
) -> None:
    """Name all values and nodes, and make initializers of the constants and weights in use.

    `state` names the last inputs, and with "next." before each name, the last outputs.
    """
    count = len(graph.outputs) - len(state)
    following = [f"next.{name}" for name in state]
    if len(output_names) > count:
        raise ExportError(
            f"output_names has {len(output_names)} names, but the graph has {count} outputs."
        )
    chosen = [*input_names, *output_names, *state, *following]
    if repeated := [name for name, count in collections.Counter(chosen).items() if count > 1]:
        raise ExportError(
            f"The names of inputs and outputs must all differ, but {repeated[0]!r} is repeated."
        )
    names = Names(chosen)
    final = dict([*zip(graph.inputs, input_names), *zip(graph.outputs, output_names)])
    final.update(zip(reversed(graph.inputs), reversed(state)))
    final.update(zip(graph.outputs[count:], following))
    stored = [x for x in stored_values(graph.all_nodes()) if x.graph is None]
    edges = [(x, x.name or "constant") for x in (*graph.inputs, *graph.outputs, *stored)]
    for value, stem in (*edges, *_inner_values(graph)):
        if value not in final:
            final[value] = names.claim(stem)
    for value, name in final.items():
        value.name = name
    for value in stored:
        graph.register_initializer(value)
    node_names = Names()
    for node in graph.all_nodes():
        stem = f"{node.metadata_props.get('fx_node', '')}/{node.op_type}"
        node.name = node_names.claim(str(node.name) if is_check(node) else stem)


def rename_axes(graph: ir.Graph, names: dict[str, str]) -> None:
    """Replace our names for dynamic sizes by the user's, inside formulas too.

    Two sizes that may differ must not read the same inside the graph, or ONNX Runtime gives one
    tensor the memory of another that it does not fit. There, all but the first of a name are called
    what ONNX calls an unknown size. tract would hold any other name against that of the input.
    """
    firsts = {name: size for size, name in reversed(names.items())}
    repeats = names.keys() - firsts.values()
    unknown: dict[str, str] = {}

    @functools.cache
    def renamed(size: str, is_edge: bool) -> str:
        if not is_edge and repeats & {size, *_OUR_NAME.findall(size)}:
            return unknown.setdefault(size, f"unk__{len(unknown)}")
        text = names.get(size) or _OUR_NAME.sub(lambda match: names.get(match[0], match[0]), size)
        while match := _BROADCAST_OF_EQUALS.search(text):
            text = text.replace(match[0], match[1])
        return text

    edges = {*graph.inputs, *graph.outputs}
    inputs = (value for inner in (graph, *graph.subgraphs()) for value in inner.inputs)
    for value in (*inputs, *(x for node in graph.all_nodes() for x in node.outputs)):
        if value.shape is not None and not value.shape.is_static():
            sizes = (getattr(n, "value", n) for n in value.shape)
            value.shape = ir.Shape(
                [renamed(n, value in edges) if isinstance(n, str) else n for n in sizes]
            )
