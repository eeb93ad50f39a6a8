"""Finds where a rounding comes round again: in a loop, or in the state that calls hand on."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import onnx_ir as ir

from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.precision.operators import MOVES, PRODUCTS

CONVERGING = "it is in a loop that ends when floats compare, which rounded ones may never do"
_COMPARISONS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())
#: The operators through which `any` and `all` count flags in floats.
_COUNTING = MOVES | {"Cast", "ReduceMax", "ReduceSum"}


def in_converging_loops(graph: ir.Graph) -> set[ir.Node]:
    """The nodes of each loop whose condition compares computed floats, as `change > 1e-6` does."""
    bodies = filter(_ends_by_floats, _loop_bodies(graph))
    return {node for body in bodies for node in body.all_nodes()}


def accumulating(graph: ir.Graph, state: int) -> set[ir.Node]:
    """The nodes that lead from a carried value to its successor through no layer, as in `h + x`.

    Their roundings add up over the steps, and a small term is lost beside a large total. The last
    `state` outputs of the graph are the successors of its last inputs.
    """
    pairs = list(zip(graph.inputs[::-1], graph.outputs[::-1]))[:state]
    for body in _loop_bodies(graph):
        pairs += zip(body.inputs[2:], body.outputs[1:])
    order = {node: place for place, node in enumerate(_inner_first(graph))}
    return {node for first, last in pairs for node in _between(first, last, order)}


def _loop_bodies(graph: ir.Graph) -> Iterator[ir.Graph]:
    return (subgraphs(node)[0] for node in graph.all_nodes() if node.op_type == "Loop")


def _ends_by_floats(body: ir.Graph) -> bool:
    successors = dict(zip(body.inputs[1:], body.outputs))
    pending, seen = [body.outputs[0]], set()
    while pending:
        if (flag := pending.pop()) in seen:
            continue
        seen.add(flag)
        if (node := flag.producer()) is None:
            pending += [successors[flag]] if flag in successors else []
            continue
        operands = [_counted(x) for x in _sources(node, flag) if x.const_value is None]
        if node.op_type in _COMPARISONS and any(map(_is_float, operands)):
            return True
        pending += [x for x in operands if x.dtype == ir.DataType.BOOL]
    return False


def _counted(x: ir.Value) -> ir.Value:
    """The flags or integers that a float only counts, or else the value itself."""
    source = x
    while _is_float(source) and (node := source.producer()) and node.op_type in _COUNTING:
        source = _sources(node, source)[0]
    return x if _is_float(source) else source


def _is_float(x: ir.Value) -> bool:
    return x.dtype is not None and x.dtype.is_floating_point()


def _sources(node: ir.Node, result: ir.Value) -> list[ir.Value]:
    """The node's inputs, and what its subgraphs give for that result."""
    place = node.outputs.index(result) + (node.op_type == "Loop")
    inner = [body.outputs[place] for body in subgraphs(node) if node.op_type in ("If", "Loop")]
    return [*(x for x in node.inputs if x is not None), *inner]


def _between(first: ir.Value, last: ir.Value, order: dict[ir.Node, int]) -> Iterator[ir.Node]:
    """The nodes on the paths of floats from one value to the other that pass through no layer."""
    sources: dict[ir.Node, list[ir.Value]] = collections.defaultdict(list)
    pending, seen = [last], {last}
    while pending:
        node = (value := pending.pop()).producer()
        if node and node.op_type not in PRODUCTS and not node.op_type.endswith("Normalization"):
            sources[node] += filter(_is_float, _sources(node, value))
            pending += set(sources[node]) - seen
            seen.update(sources[node])
    carrying = {first}
    for node in sorted(sources, key=order.__getitem__):
        if carrying.intersection(sources[node]):
            carrying.update(node.outputs)
            yield node


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in subgraphs(node):
            yield from _inner_first(body)
        yield node
