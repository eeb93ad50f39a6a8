"""Runs the graph that has been traced so far on the example, for the values that depend on data."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.capture.effects import events
from onnxscript_ops.torch_compat.fakes import (
    SYMBOLS,
    is_traced,
    pytree,
    storage_of,
    written_tensors,
)
from onnxscript_ops.torch_compat.private import (
    HigherOrderOperator,
    _disable_current_modes,
    no_python_dispatcher,
)

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_WITHOUT_VALUE = ("_assert_scalar", "_set_grad_enabled", "_enter_autocast", "_exit_autocast")


class Unshared(NamedTuple):
    """Marks a parameter that the graph writes to, so that a run takes a copy of it."""

    tensor: torch.Tensor


class ExampleRun:
    """A run of the partial graph that resumes where it stopped.

    It never writes to the model's tensors.
    """

    def __init__(self, root: torch.nn.Module, given: dict[torch.fx.Node, Any]) -> None:
        self._root, self._given = root, given
        self.values: dict[torch.fx.Node, Any] = {}

    def advance(self, graph: torch.fx.Graph, skipped: Collection[torch.fx.Node]) -> dict[Any, Any]:
        """Run the new nodes, and return the values of the symbols that they define."""
        found: dict[Any, Any] = {}
        with _untraced():
            for node in graph.nodes:
                if node not in self.values and node not in skipped:
                    # An arm of a branch may be traced although the example would fail in it.
                    with contextlib.suppress(Exception):
                        self.values[node] = self._run(node)
                        found.update(_bindings(node, self.values[node]))
        return found

    def _run(self, node: torch.fx.Node) -> Any:
        if node.op == "placeholder":
            return _own(self._given[node])
        if node.op == "get_attr":
            return _own(getattr(self._root, str(node.target)))
        if getattr(node.target, "__name__", "").startswith(_WITHOUT_VALUE):
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]


def constant_value(
    tracer: proxy_tensor.PythonKeyTracer,
    given: dict[torch.fx.Node, Any],
    weights: Collection[torch.fx.Node | None],
    skipped: set[torch.fx.Node],
    wanted: torch.fx.Node,
) -> torch.Tensor | None:
    """A node's present value, or None if an input or a random draw affects it.

    `weights` has the placeholders of the model's own tensors.
    """
    varying: set[torch.fx.Node] = set()
    overwritten: set[int] = set()

    def storages(nodes: object) -> set[int]:
        values = pytree.tree_leaves([x.meta.get("val") for x in pytree.tree_leaves(nodes)])
        return {storage_of(x) for x in values if isinstance(x, torch.Tensor)}

    for node in (node for node in tracer.graph.nodes if node not in skipped):
        sources = node.all_input_nodes
        has_bodies = isinstance(node.target, HigherOrderOperator)
        is_input = node.op == "placeholder" and node not in weights
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_reached = not varying.isdisjoint(sources) or storages(sources) & overwritten
        if is_input or is_draw or has_bodies or is_reached:
            varying.add(node)
            call = node.target, node.args, node.kwargs
            overwritten |= storages(sources if has_bodies else written_tensors(*call))
    if wanted in varying or storages(wanted) & overwritten:
        return None
    run = ExampleRun(tracer.root, given)
    run.advance(tracer.graph, varying | skipped)
    value = run.values.get(wanted)
    return None if value is None or is_traced(value) else value


def _own(x: Any) -> Any:
    x = x.tensor.detach() if isinstance(x, Unshared) else x
    is_written_seldom = isinstance(x, torch.nn.Parameter) or not isinstance(x, torch.Tensor)
    return x if is_written_seldom else x.clone()


def _bindings(node: torch.fx.Node, real: Any) -> Iterator[tuple[Any, Any]]:
    for a, b in zip(pytree.tree_leaves(node.meta.get("val")), pytree.tree_leaves(real)):
        for number, value in zip(a.shape, b.shape) if isinstance(a, torch.Tensor) else [(a, b)]:
            formula = number.node._expr if isinstance(number, SYMBOLS) else sympy.true
            if formula.is_Symbol:
                yield formula, sympy.sympify(value)
            elif formula.is_Equality and _gives_a_flag(node):  # a truth value is `symbol == 1`
                yield formula.lhs, sympy.Integer(int(value))


def _gives_a_flag(node: torch.fx.Node) -> bool:
    formula = node.meta["val"].node._expr
    on_floats = any(isinstance(x.meta.get("val"), torch.SymFloat) for x in node.all_input_nodes)
    return node.target in _ITEMS or (on_floats and formula.lhs.is_Symbol and formula.lhs.is_integer)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with (
        events.paused(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        yield
