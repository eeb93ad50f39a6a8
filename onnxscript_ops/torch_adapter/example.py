"""Runs the graph that has been traced so far on the example, for the values that depend on data."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from onnxscript_ops.torch_adapter.fakes import SYMBOLS, pytree

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_WITHOUT_VALUE = ("_assert_scalar", "_set_grad_enabled", "_enter_autocast", "_exit_autocast")


class ExampleRun:
    """It goes on from where it stopped. The model's tensors are not written to."""

    def __init__(self, root: torch.nn.Module, given: dict[torch.fx.Node, Any]) -> None:
        self._root, self._given = root, given
        self._values: dict[torch.fx.Node, Any] = {}

    def advance(self, graph: torch.fx.Graph, skipped: Collection[torch.fx.Node]) -> dict[Any, Any]:
        """The values of the symbols that the new nodes define."""
        found: dict[Any, Any] = {}
        with _untraced():
            for node in graph.nodes:
                if node not in self._values and node not in skipped:
                    # A side of a branch may be traced although the example would fail in it.
                    with contextlib.suppress(Exception):
                        self._values[node] = self._run(node)
                        found.update(_bindings(node, self._values[node]))
        return found

    def _run(self, node: torch.fx.Node) -> Any:
        if node.op == "placeholder":
            return _own(self._given[node])
        if node.op == "get_attr":
            return _own(getattr(self._root, str(node.target)))
        if getattr(node.target, "__name__", "").startswith(_WITHOUT_VALUE):
            return None
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]


def _own(x: Any) -> Any:
    is_written_seldom = isinstance(x, torch.nn.Parameter) or not isinstance(x, torch.Tensor)
    return x if is_written_seldom else x.clone()


def _bindings(node: torch.fx.Node, real: Any) -> Iterator[tuple[Any, Any]]:
    for a, b in zip(pytree.tree_leaves(node.meta.get("val")), pytree.tree_leaves(real)):
        for number, value in zip(a.shape, b.shape) if isinstance(a, torch.Tensor) else [(a, b)]:
            formula = number.node._expr if isinstance(number, SYMBOLS) else sympy.true
            if formula.is_Symbol:
                yield formula, sympy.sympify(value)
            elif formula.is_Equality and node.target in _ITEMS:  # a truth value is `symbol == 1`
                yield formula.lhs, sympy.Integer(int(value))


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        yield
