"""Where an ONNX node came from, by the notes that either exporter leaves on it."""

from __future__ import annotations

import ast
import dataclasses
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import onnx
import torch

from onnxscript_ops.origin import frames_in
from onnxscript_ops.verifier.onnx_graph.graph import Graph, all_nodes
from onnxscript_ops.verifier.references import regions

_STOCK = "pkg.torch.onnx."
_OURS_LINK = re.compile(r"(\d+)=([\w/]+)(?::(\d+))?(?:\.(real|imag))?")
_STOCK_LINK = re.compile(r"(.+)__(\d+)")


@dataclasses.dataclass(frozen=True)
class Origin:
    op: str
    module: str = ""
    source: str = ""
    fx_node: str = ""


class Link(NamedTuple):
    """The FX result that an ONNX value holds."""

    node: str
    item: int | None = None  # in a tuple of results
    part: str | None = None  # real or imag, of a complex result


def of_onnx_node(node: onnx.NodeProto) -> Origin | None:
    notes = {entry.key: entry.value for entry in node.metadata_props}
    if "aten_op" in notes:
        return Origin(*(notes.get(key, "") for key in ("aten_op", "module", "source", "fx_node")))
    call = re.match(r"%(\w+) .*?call_function\[target=(.+?)\]", notes.get(_STOCK + "fx_node", ""))
    if call is None:
        return None
    try:
        module = str(ast.literal_eval(notes[_STOCK + "name_scopes"])[-2])
    except (LookupError, SyntaxError, TypeError, ValueError):
        module = ""
    source = _users_frame(notes.get(_STOCK + "stack_trace", ""))
    return Origin(call[2].removeprefix("torch.ops."), module, source, call[1])


def of_fx_node(node: torch.fx.Node) -> Origin:
    while node.target is operator.getitem:
        source, item = cast(tuple[Any, int], node.args)
        node = source.args[item] if source.target is regions.results_of_region else source
    scopes = list((node.meta.get("nn_module_stack") or {}).values())
    named = isinstance(node.target, str) or hasattr(node.target, "overloadpacket")
    return Origin(
        str(node.target) if named else getattr(node.target, "__name__", str(node.target)),
        scopes[-1][0] if scopes else "",
        _users_frame(node.meta.get("stack_trace") or ""),
        node.name,
    )


def source_of_branch(node: onnx.NodeProto) -> str | None:
    """The source line of an If, or None if it is part of an operator's translation."""
    origin = of_onnx_node(node)
    if origin is None or origin.op.rpartition(".")[2] != "cond":
        return None
    # `torch.cond` is traced from generated code, so its own node may have no line of the user's.
    sources = (each.source for each in map(of_onnx_node, all_nodes([node])) if each)
    return next((source for source in sources if source[:1] not in "<"), node.name)


def is_ours(graph: Graph) -> bool:
    return any(entry.key == "aten_op" for node in graph.nodes for entry in node.metadata_props)


def is_stock(graph: Graph) -> bool:
    return any(e.key == _STOCK + "fx_node" for node in graph.nodes for e in node.metadata_props)


def describes(graph: Graph, fx_nodes: dict[str, torch.fx.Node]) -> bool:
    """Whether the notes speak of this FX graph. Another's `add_3` is another addition."""
    if is_ours(graph):  # nodes that hold no result may be from inside a branch or a loop
        return all(link.node in fx_nodes for _, link in _our_links(graph))
    origins = [origin for node in graph.nodes if (origin := of_onnx_node(node))]
    return bool(origins) and all(
        origin.fx_node in fx_nodes
        and (origin.op == str(fx_nodes[origin.fx_node].target) or "aten." not in origin.op)
        for origin in origins
    )


def links(graph: Graph, fx_nodes: dict[str, torch.fx.Node]) -> Iterator[tuple[str, Link]]:
    """Each ONNX value that is said to hold an FX result. One value may hold several."""
    if not describes(graph, fx_nodes):
        return
    calls = {name for name, node in fx_nodes.items() if node.op == "call_function"}
    found = _our_links(graph) if is_ours(graph) else _stock_links(graph, calls)
    yield from ((name, link) for name, link in found if link.node in calls)


def _our_links(graph: Graph) -> Iterator[tuple[str, Link]]:
    for node in graph.nodes:
        listed = "".join(e.value for e in node.metadata_props if e.key == "fx_outputs")
        for output, name, item, part in _OURS_LINK.findall(listed):
            if int(output) < len(node.output):
                yield (
                    node.output[int(output)],
                    Link(name, int(item) if item else None, part or None),
                )


def _stock_links(graph: Graph, calls: set[str]) -> Iterator[tuple[str, Link]]:
    """The links in a stock export, whose values are named after FX nodes, outputs excepted."""
    for name in (*graph.initializers, *graph.producer):
        if name in graph.outputs:
            continue
        if name in calls:
            yield name, Link(name)
        elif numbered := _STOCK_LINK.fullmatch(name):
            yield name, Link(numbered[1], int(numbered[2]))


def _users_frame(stack_trace: str) -> str:
    """The innermost line outside PyTorch itself."""
    frames = frames_in(stack_trace)
    outside = [frame for frame in frames if not re.search(r"-packages[/\\]torch[/\\]", frame[0])]
    return ":".join((outside or frames)[-1]) if frames else ""
