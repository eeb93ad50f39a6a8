"""What each value of a trace is computed from: the inputs' data, and the model's own tensors."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import Node

from onnxscript_ops.capture.overrides import draws
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.torch_compat import SYMBOLS, pytree, storage_of, written_tensors

aten = torch.ops.aten
#: A set of sources is an integer's bits. This bit stands for the inputs' data, and for random
#: numbers.
INPUTS = 1
_ON_SHAPES = ("sym_", "new_", "empty_like", "full_like", "ones_like", "zeros_like")
_OVERWRITING = (aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)


_SAME_TENSOR = (aten.alias.default, aten.detach.default)


class Dataflow:
    """The sources of each value of a graph.

    Tensors are keyed by storage, so writes through views are followed.
    """

    def __init__(
        self, root: torch.nn.Module, graph: torch.fx.Graph, stored: dict[Node, list[torch.Tensor]]
    ) -> None:
        """`root` holds the bodies. `stored` has the model's tensors, real and fake, by node."""
        #: The sources of the conditions that the graph checks instead of branching.
        self.checked = 0
        self._sources: dict[Hashable, int] = collections.defaultdict(int)
        self._roots: dict[int, int] = {}
        self._aliases: dict[int, int] = {}
        self._written: set[int] = set()
        for tensors in stored.values():
            for key in map(storage_of, tensors):
                first = self._aliases.setdefault(key, storage_of(tensors[0]))
                self._sources[first] = self._roots.setdefault(first, 2 << len(self._roots))
        for node in graph.find_nodes(op="placeholder"):
            if node not in stored and isinstance(node.meta.get("val"), torch.Tensor):
                self._sources[self._key(node.meta["val"])] = INPUTS
        self._follow(root, graph)

    def _key(self, x: object) -> Hashable:
        if isinstance(x, torch.Tensor):
            return self._aliases.get(key := storage_of(x), key)
        return x.node._expr if isinstance(x, SYMBOLS) else None

    def _keys(self, tree: object) -> list[Hashable]:
        values = (x.meta.get("val") if isinstance(x, Node) else x for x in pytree.tree_leaves(tree))
        return [key for x in pytree.tree_leaves(list(values)) if (key := self._key(x)) is not None]

    def of(self, tree: object) -> int:
        """The sources of some nodes, tensors or symbols."""
        keys = self._keys(tree)
        keys += [symbol for key in keys for symbol in getattr(key, "free_symbols", ())]
        return _union(self._sources.get(key, 0) for key in keys)

    def roots_of(self, tree: object) -> int:
        """The source bits of those of the tensors that existed before the call."""
        return _union(self._roots.get(key, 0) for key in self._keys(tree))  # type: ignore[call-overload]

    def is_written(self, x: torch.Tensor) -> bool:
        return self._key(x) in self._written & self._roots.keys()

    def _follow(self, root: torch.nn.Module, graph: torch.fx.Graph, control: int = 0) -> None:
        for node in (node for node in graph.nodes if node.op == "call_function"):
            if node.target is torch.ops.higher_order.cond:
                self._follow_arms(node, _bodies(root, node), control)
            elif node.target is not operator.getitem:
                self._follow_call(node, _bodies(root, node), control)

    def _follow_arms(self, node: Node, bodies: list[torch.fx.GraphModule], control: int) -> None:
        control |= self.of(node.args[0])
        for body in bodies:
            self._follow(body, body.graph, control)
            for key, x in zip(self._keys(node), body.graph.output_node().args[0]):  # type: ignore[arg-type]
                self._sources[key] |= self.of(x) | control

    def _follow_call(self, node: Node, bodies: list[torch.fx.GraphModule], control: int) -> None:
        call = node.target, node.args, node.kwargs
        name, written = getattr(node.target, "__name__", ""), written_tensors(*call)
        inputs = node.all_input_nodes
        for body in bodies:  # a loop: anything may come from anything
            self._follow(body, body.graph, control | self.of(inputs))
        if getattr(node.target, "is_view", False) and inputs and inputs[0].op == "get_attr":
            for view in pytree.tree_leaves(node.meta["val"]):  # of a real tensor, in fake memory
                self._aliases[storage_of(view)] = self._keys(inputs)[0]  # type: ignore[assignment]
        if node.target is aten.embedding_renorm_.default:
            return  # each call rescales the rows that it reads, whatever came before
        if node.target in _OVERWRITING and not control and _is_whole(node.args[0]):
            self._sources[self._keys(node.args[0])[0]] = 0
        if written and not node.target._schema.is_mutable:  # type: ignore[union-attr]
            inputs = [x for x in inputs if x not in written]  # a norm only updates its statistics
        is_on_shapes = name.startswith(_ON_SHAPES) and hasattr(node.target, "_schema")
        sources = self.of(inputs[is_on_shapes:]) | INPUTS * draws.is_random(*call)
        if node.target is aten._assert_scalar.default and node.args[1] == Kind.ASSUMED:
            self.checked |= sources
        for key in set(self._keys(node)) - set(self._keys(inputs)):
            self._sources[key] |= sources
        for key in self._keys(written):
            self._sources[key] |= sources | control
            self._written.add(key)  # type: ignore[arg-type]


def _is_whole(node: Any) -> bool:
    """Whether the node is one of the model's tensors as a whole, and not a part of one."""
    while node.op == "call_function" and (
        node.target in _SAME_TENSOR or node.target in _OVERWRITING
    ):
        node = node.args[0]
    return node.op in ("placeholder", "get_attr")


def _bodies(root: torch.nn.Module, node: Node) -> list[torch.fx.GraphModule]:
    names = (x.target for x in node.all_input_nodes if x.op == "get_attr")
    found = (getattr(root, str(name), None) for name in names)
    return [body for body in found if isinstance(body, torch.fx.GraphModule)]


def _union(sources: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sources, 0)
