"""A graph with its no_grad and autocast regions opened up, so that faults in them can be named."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

AUTOCAST = "verify_autocast"  # in a node's meta: the arguments of the torch.autocast around it
# How many arguments come before the body.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def results_of_region(*results: Any) -> tuple[Any, ...]:
    return results


def inlined(module: GraphModule) -> Graph:
    """The graph with its regions inlined.

    Their nodes are named `<region>/<node>`, as the exporter names them.
    """
    if not any(map(_is_region, module.graph.nodes)):
        return module.graph
    graph = Graph()
    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = [_copy(graph, node, {}, "") for node in placeholders]
    graph.output(_inline(graph, module, inputs, "", "", None))
    return graph


def _inline(
    graph: Graph, module: GraphModule, inputs: Sequence[Any], scope: str, path: str, autocast: Any
) -> Any:
    copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    for node in module.graph.nodes:
        if _is_region(node):
            count = _REGIONS[node.target.__name__]
            settings, body = node.args[:count], node.args[count].target
            results = _inline(
                graph,
                getattr(module, body),
                torch.fx.map_arg(node.args[count + 1 :], copies.__getitem__),
                f"{scope}{node.name}/",
                f"{path}{body}.",
                settings if count > 1 else autocast,
            )
            several = isinstance(results, (list, tuple))
            copies[node] = (
                graph.call_function(results_of_region, tuple(results)) if several else results
            )
            if several:
                copies[node].name = scope + node.name
        elif node.op not in ("placeholder", "output"):
            copies[node] = _copy(graph, node, copies, scope)
            copies[node].meta[AUTOCAST] = autocast
            if node.op == "get_attr":
                copies[node].target = path + node.target
    return torch.fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def _copy(graph: Graph, node: Node, copies: dict[Node, Any], scope: str) -> Node:
    copy = graph.node_copy(node, copies.__getitem__)
    copy.name = scope + node.name
    return copy


def _is_region(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") in _REGIONS
