"""Which nodes a graph's results need, for the passes that run before dead nodes are removed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxscript_ops.graph.builder import COMPOSITE_DOMAIN
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.size import Read, reads_in
from onnxscript_ops.lowering.dead_code import is_check, subgraphs


def live_nodes(graph: ir.Graph, results: Iterable[ir.Value] | None = None) -> set[ir.Node]:
    """The nodes, subgraphs included, that a check or one of the results needs."""
    live: set[ir.Node] = set()
    pending = [x.producer() for x in (graph.outputs if results is None else results)]
    pending += [node for node in graph if has_check(node)]
    own = set(graph.all_nodes())
    while pending:
        if (node := pending.pop()) in own and node not in live:
            live.add(node)
            pending += (x.producer() for x in node.inputs if x is not None)
            if node.domain == COMPOSITE_DOMAIN:  # its definition will compute its sizes
                pending += (read.source.ir.producer() for read in _reads_in_shapes(node))
            for body in subgraphs(node):
                pending += (*(x.producer() for x in body.outputs), *filter(has_check, body))
    return live


def _reads_in_shapes(node: ir.Node) -> set[Read]:
    results = (current().tensors[value] for value in node.outputs)
    return {read for x in results if x.has_shape for size in x.shape for read in reads_in(size)}


def has_check(node: ir.Node) -> bool:
    return is_check(node) or any(has_check(x) for body in subgraphs(node) for x in body)


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the values that its subgraphs take from enclosing graphs."""
    yield from (x for x in node.inputs if x is not None)
    for body in subgraphs(node):
        yield from (x for inner in body for x in values_read(inner) if x.graph is not body)
