"""One walk over a graph and its subgraphs, in which a rule may replace any node.

A rule is written as a translation is, with typed tensors and symbolic sizes. The nodes that it
records are visited next. What they make needless stays, for `remove_dead_nodes`: a later rule may
yet have to read a size from it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from onnxscript_ops.graph import Tensor, op, permute, reshape
from onnxscript_ops.graph.builder import RESHAPES, Builder, origin_of
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Kinds, Request
from onnxscript_ops.graph.scope import Scope
from onnxscript_ops.lowering.dead_code import is_check, subgraphs
from onnxscript_ops.lowering.target import Lowering

F = TypeVar("F", bound=Callable[..., Any])
#: Gives the tensors that replace a node's results, or None or NotImplemented to keep it.
Rule: TypeAlias = Callable[[ir.Node, Request], Any]
_DEEPEST = 32


class Rules:
    """A pass that is made of rules, which are tried in the order of their registration."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._rules: dict[str, list[Rule]] = collections.defaultdict(list)

    def replacing(self, *op_types: str) -> Callable[[F], F]:
        """Register a function of the node's inputs and attributes."""
        return self._register(op_types, lambda f, node, r: f(*r.inputs, **r.attributes))

    def matching(self, *op_types: str) -> Callable[[F], F]:
        """Register a function of the node's first result, which looks back with `made_by`."""

        def apply(function: Callable[[Tensor], Any], node: ir.Node, request: Request) -> Any:
            result = current().tensors[node.outputs[0]]
            return function(result) if result.has_shape else None

        return self._register(op_types, apply)

    def _register(self, op_types: Sequence[str], apply: Callable[..., Any]) -> Callable[[F], F]:
        def register(function: F) -> F:
            for op_type in op_types:
                self._rules[op_type].append(lambda node, request: apply(function, node, request))
            return function

        return register

    def __call__(self, lowering: Lowering) -> None:
        if any(node.op_type in self._rules for node in lowering.graph.all_nodes()):
            rewrite(lowering.graph, lowering.builder, self._first_that_applies)

    def _first_that_applies(self, node: ir.Node, request: Request) -> Any:
        rules = () if is_check(node) or request.tolerant else self._rules.get(node.op_type, ())
        results = (rule(node, request) for rule in rules)
        return next((x for x in results if x is not None and x is not NotImplemented), None)


def foreign(
    domain: str, op_type: str, inputs: Sequence[Tensor | None], kinds: Kinds, **attributes: Any
) -> list[Tensor]:
    """Record a node of another domain, which no later pass touches. `kinds` is as a composite's."""
    builder, values = current(), [None if x is None else x.ir for x in inputs]
    settings = ir.convenience.convert_attributes(attributes)
    node = ir.Node(domain, op_type, values, settings, num_outputs=len(kinds))
    builder.domains.setdefault(domain, 1)
    builder.append(node)
    return [builder.wrap(value, *kind) for value, kind in zip(node.outputs, kinds)]


def rewrite(graph: ir.Graph, builder: Builder, rule: Rule) -> None:
    saved = builder.scope, builder.origin
    # What was remembered so far may lie later in the graph than the node that would reuse it.
    builder.scope = Scope()
    try:
        _Walk(builder, rule).visit(graph)
    finally:
        builder.scope, builder.origin = saved


class _Walk:
    def __init__(self, builder: Builder, rule: Rule) -> None:
        self.builder, self.rule = builder, rule
        self.replacements: set[ir.Value] = set()

    def visit(self, graph: ir.Graph, replaced: tuple[str, ...] = ()) -> None:
        for node in list(graph):
            self._visit_node(graph, node, replaced)

    def _visit_node(self, graph: ir.Graph, node: ir.Node, replaced: tuple[str, ...]) -> None:
        """Apply the rule to one node. `replaced` names the nodes from which rules led to it."""
        if len(replaced) > _DEEPEST:
            raise RuntimeError(f"the rules of a pass go in a circle: {' -> '.join(replaced[-8:])}")
        if request := self.builder.request_of(node):
            key, results = request.key(), [self.builder.tensors[value] for value in node.outputs]
            is_shared = self.builder.may_share(request) and not is_check(node)
            if (
                is_shared
                and key in self.builder.memo
                and not any(x.ir.is_graph_output() for x in results)
            ):
                self._replace(node, self.builder.memo[key])
                return
            for new in self._rewritten(graph, node, request, results):
                self._visit_node(graph, new, (*replaced, node.op_type))
            if is_shared:
                self.builder.memo[key] = results
            return
        for body in subgraphs(node):
            with self.builder.subgraph():
                self.visit(body, replaced)

    def _rewritten(
        self, graph: ir.Graph, node: ir.Node, request: Request, results: list[Tensor]
    ) -> list[ir.Node]:
        """Apply the rule to a node, and return the nodes that took its place."""
        builder = self.builder
        builder.origin = origin_of(node)
        with builder.subgraph() as nodes:
            builder.memo[request.key()] = results  # a rule that asks for the same node keeps it
            new = _as_list(self._collapsed(node, request), results)
            new = new or _as_list(self.rule(node, request), results)
            new = new and [_fit_for(*pair, nodes) for pair in zip(results, new[: len(results)])]
        if nodes:
            graph.insert_before(node, nodes)
        if new:
            self._replace(node, new)
        return nodes

    def _collapsed(self, node: ir.Node, request: Request) -> Tensor | None:
        """A reshape, transpose or cast merged with the like node that ends a replacement."""
        if not node.inputs or node.inputs[0] not in self.replacements or is_check(node):
            return None
        x: Any = request.inputs[0]
        if node.op_type in RESHAPES and any(map(x.made_by, RESHAPES)) and x.has_shape:
            shape: Any = request.shape
            return None if shape is None or None in shape else reshape(x, shape)
        if node.op_type == "Transpose" and x.made_by("Transpose") and request.attributes:
            return permute(x, request.attributes["perm"])
        if node.op_type == "Cast" and x.made_by("Cast") and not request.tolerant:
            return x.to(self.builder.tensors[node.outputs[0]].dtype)
        return None

    def _replace(self, node: ir.Node, results: Sequence[Tensor]) -> None:
        for value, new in zip(node.outputs, results, strict=True):
            hand_over(value, new)
            self.replacements.add(new.ir)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def hand_over(value: ir.Value, new: Tensor) -> None:
    """Let `new` take the place of a node's result, with its users, its name and its labels."""
    builder, node = current(), value.producer()
    assert node is not None
    old, new = builder.tensors[value], builder.tensors[new.ir]
    if old.dtype != new.dtype:
        raise TypeError(f"lowering turned a {node.op_type}'s {old!r} into {new!r}")
    if old.has_shape and (value.is_graph_output() or new.ir.type is None):
        new.refine(old.shape)
    if value.is_graph_output():
        new.ir.name, value.name = value.name, None
    new.entries = new.entries or old.entries
    new.annotate()
    _hand_on_labels(node, value, new.ir)
    builder.replace(old, new)


def _as_list(returned: Any, results: list[Tensor]) -> list[Tensor] | None:
    """What a rule gave, or None if it keeps the node."""
    if returned is None or returned is NotImplemented:
        return None
    tensors = [returned] if isinstance(returned, Tensor) else list(returned)
    return None if tensors[0].ir is results[0].ir else tensors


def _fit_for(old: Tensor, new: Tensor, nodes: list[ir.Node]) -> Tensor:
    """`new`, copied if need be. A graph's output must come from a node in it, and appear once."""
    producer = new.ir.producer()
    is_local = producer is not None and (producer in nodes or producer.graph is old.ir.graph)
    if old.ir.is_graph_output() and (not is_local or new.ir.is_graph_output()):
        return op.Identity(new)
    return new


def _hand_on_labels(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    """Move to the new producer the note of which results of the FX node it holds."""
    heir, labels = new.producer(), node.metadata_props
    if heir is None or heir.metadata_props.get("fx_node") != labels.get("fx_node"):
        return
    entries = (entry.partition("=") for entry in labels.get("fx_outputs", "").split(","))
    held = [f"{new.index()}={name}" for index, _, name in entries if index == str(old.index())]
    if held:
        earlier = heir.metadata_props.get("fx_outputs")
        heir.metadata_props["fx_outputs"] = ",".join([earlier, *held] if earlier else held)


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a value's elements, and not only its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]
