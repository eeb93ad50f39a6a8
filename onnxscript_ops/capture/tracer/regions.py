"""Stretches of a trace that become the bodies of `torch.cond` and `torch.while_loop`.

A region is traced in line, as any other Python is, and is cut out of the graph afterwards. So its
code may read and write whatever it likes.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer.recording import Recording, Unconvertible
from onnxscript_ops.torch_compat import symbols
from onnxscript_ops.torch_compat.fakes import SYMBOLS
from onnxscript_ops.torch_compat.private import HigherOrderOperator, is_impure

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

aten = torch.ops.aten
#: A key of the `meta` of a cond node, or of a loop's body: it was converted from plain Python.
CONVERTED = "converted"
_SIZE_READS = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int)
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
untraced = proxy_tensor.disable_proxy_modes_tracing


def _tracer() -> Any:
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


def kind_of(number: Any) -> type:
    return number.node.pytype if isinstance(number, SYMBOLS) else type(number)


def node_of(value: object) -> Node:
    """The node of a tensor or a symbolic number."""
    tracer = _tracer()
    held = tracer.unwrap_proxy(value)
    return held.node if isinstance(held, torch.fx.Proxy) else tracer.create_arg(held)


class Region:
    """The nodes of one arm or loop body.

    Each time that it is entered, it gains those that are traced.
    """

    def __init__(self, this: Recording, site: Site, given: tuple[Any, bool] | None = None) -> None:
        self.recording, self.site, self.tracer = this, site, _tracer()
        self.facts: dict[Any, bool] = {}
        self.sizes = this.ledger.sizes
        self.is_taken = given is not None and this.ledger.value_of(given[0]) == given[1]
        if given is not None:
            node, holds = given[0].node, given[1]
            self.facts = {node.expr: holds, ~node.expr: not holds}
            self.sizes = this.ledger.sizes_in(node.shape_env)
            with events.paused():
                self.sizes = self.sizes.satisfying(node.expr if holds else ~node.expr)
        self._nodes: list[Node] = []
        self._since: Node | None = None
        this.pending.append(self)

    def _last(self) -> Node:
        return self.tracer.graph._root.prev

    def __enter__(self) -> Region:
        ledger = self.recording.ledger
        self._outside = ledger.sizes, ledger.learns
        ledger.sizes, ledger.learns, self._since = self.sizes, False, self._last()
        self.recording.open.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._nodes, self._since = self._all_nodes(), None
        self.recording.open.pop()
        self.recording.ledger.sizes, self.recording.ledger.learns = self._outside

    @contextlib.contextmanager
    def in_line(self) -> Iterator[None]:
        """Trace as if there were no region.

        The nodes become one only if a BaseException is raised.
        """
        self.recording.pending.remove(self)
        self._since = self._last()
        try:
            yield
        except Exception:
            raise
        except BaseException:
            self.recording.pending.append(self)
            self.recording.forget_run()
            raise
        finally:
            self._nodes, self._since = self._all_nodes(), None

    def _all_nodes(self) -> list[Node]:
        nodes, node = list(self._nodes), self._since
        while node is not None and (node := node.next).op != "root":
            nodes.append(node)
        return [node for node in nodes if not node._erased]

    def own_nodes(self) -> dict[Node, None]:
        """The nodes that move into the body.

        Constants, and sizes of earlier tensors, stay outside for later code to use.
        """
        own: dict[Node, None] = {}
        self.recording.drop_strays()
        for node in self._all_nodes():
            if not _may_stay_outside(node) or any(x in own for x in node.all_input_nodes):
                own[node] = None
        return own

    def owns(self, value: object) -> bool:
        if not isinstance(value, (torch.Tensor, *SYMBOLS)):
            return False
        with self:
            return node_of(value) in self.own_nodes()

    def is_repeatable(self, but_for_bodies: bool = False) -> bool:
        """Whether the region writes to nothing, and draws no random numbers."""
        targets: list[Any] = [node.target for node in self.own_nodes()]
        plain = [op for op in targets if not isinstance(op, HigherOrderOperator)]
        return (but_for_bodies or plain == targets) and not any(map(is_impure, plain))

    def keep(self) -> None:
        """Leave the region's nodes in the enclosing graph."""
        self.recording.pending.remove(self)

    def before(self) -> Any:
        """A context in which new nodes are inserted before the region."""
        return self.tracer.graph.inserting_before(
            next(iter(self.own_nodes()), self.tracer.graph._root)
        )

    def discard(self) -> None:
        for node in reversed(self.own_nodes()):
            if node.users:
                raise Unconvertible(self.site, "a tensor of one of its paths is used on another")
            node.meta["site"] = self.site
            self.tracer.graph.erase_node(node)
        self.recording.pending.remove(self)

    def reads(self, results: Sequence[Node]) -> list[Node]:
        own = self.own_nodes()
        used = (*(x for node in own for x in node.all_input_nodes), *results)
        return [x for x in dict.fromkeys(used) if x not in own]

    def body(self, carried: Sequence[Node], outer: Sequence[Node], results: Sequence[Node]) -> Any:
        graph, attributes = torch.fx.Graph(), {}
        copies = {node: _parameter(graph, node) for node in (*carried, *outer)}
        for node in self.own_nodes():
            if node not in copies and node.target is not torch._C._set_grad_enabled:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op == "get_attr":
                    attributes[str(node.target)] = self.tracer.root._modules[node.target]
        graph.output(tuple(copies[node] for node in results))
        return torch.fx.GraphModule(attributes, graph)


def _may_stay_outside(node: Node) -> bool:
    value = node.meta.get("val")
    if node.op == "get_attr":
        return isinstance(value, torch.Tensor)
    if not isinstance(value, SYMBOLS):
        return False
    if hasattr(node.target, "_schema"):
        return node.target in _SIZE_READS
    return node.target not in _DIVISIONS or not isinstance(node.args[1], Node)


def _parameter(graph: torch.fx.Graph, like: Node) -> Node:
    """A placeholder of a body. A body takes no floats, so a float is passed as a tensor."""
    with graph.inserting_before(
        next((n for n in graph.nodes if n.op != "placeholder"), graph._root)
    ):
        node = graph.placeholder(like.name)
    node.target, value = node.name, like.meta.get("val")
    node.meta["val"] = value
    if isinstance(value, torch.SymFloat):
        with untraced():
            node.meta["val"] = torch.empty((), dtype=torch.float64)
        node = graph.call_function(aten.item.default, (node,))
        node.meta.update(like.meta)
    return node


def _operands(nodes: Sequence[Node]) -> tuple[Node, ...]:
    values = (node.meta.get("val") for node in nodes)
    return tuple(
        node_of(as_tensor(value)) if isinstance(value, torch.SymFloat) else node
        for node, value in zip(nodes, values)
    )


def _attribute(body: torch.fx.GraphModule, stem: str) -> Node:
    tracer = _tracer()
    name = tracer.get_fresh_qualname(stem)
    tracer.root.register_module(name, body)
    return tracer.create_node("get_attr", name, (), {})


def _call(op: Any, args: tuple[Any, ...], result: Any) -> Node:
    """Record a call that is known to give `result`."""
    tracer = _tracer()
    proxy = tracer.proxy(tracer.create_node("call_function", op, args, {}))
    with untraced():
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)
    return proxy.node


def as_tensor(number: Any, kind: type = float) -> torch.Tensor:
    dtype = DTYPES[kind]
    with untraced():
        result = torch.empty((), dtype=dtype)
    operand = node_of(number) if isinstance(number, SYMBOLS) else number
    _call(aten.scalar_tensor.default, (operand,), result).kwargs = {"dtype": dtype}
    return result


def as_number(
    this: Recording, x: torch.Tensor, example: object, is_non_negative: bool = False
) -> Any:
    """`x.item()` as a new symbol. `example` is its value at the traced sizes, or None."""
    env = x.fake_mode.shape_env  # type: ignore[attr-defined]
    kind = next(kind for kind, dtype in DTYPES.items() if dtype == x.dtype)
    number = symbols.new_number(env, kind, example, symbols.SIZE_RANGE if is_non_negative else None)
    if kind is float and example is not None:
        this.ledger.data[number.node.expr] = sympy.Float(example)
    _call(aten.item.default, (node_of(x),), number)
    return number


def opaque_flag(this: Recording, comparison: Callable[..., Any], a: Any, b: Any) -> torch.SymBool:
    """A comparison of floats as an opaque symbol, since sympy's reasoning ignores NaN."""
    env = (a if isinstance(a, SYMBOLS) else b).node.shape_env
    key = comparison, *(x.node.expr if isinstance(x, SYMBOLS) else x for x in (a, b))
    if key not in this.flags:
        this.flags[key] = symbols.new_number(env, bool, None).node
    flag = torch.SymBool(symbols.with_formula(this.flags[key]))
    if None not in (examples := [this.ledger.value_of(x) for x in (a, b)]):
        this.ledger.data[flag.node.expr.lhs] = sympy.Integer(int(comparison(*examples)))
    _call(comparison, tuple(node_of(x) if isinstance(x, SYMBOLS) else x for x in (a, b)), flag)
    return flag


def blank(like: torch.Tensor, sizes: dict[int, Any]) -> torch.Tensor:
    """A tensor that no node gives yet.

    `sizes` has a formula, or an example, for each axis that changes.
    """
    with untraced():
        env = symbols.active_env()
        new = {
            axis: n
            if isinstance(n, torch.SymInt)
            else symbols.new_number(env, int, n, symbols.SIZE_RANGE)
            for axis, n in sizes.items()
        }
        shape = [new.get(axis, size) for axis, size in enumerate(like.shape)]
        result = torch.empty(shape, dtype=like.dtype, device=like.device)
        if like.requires_grad and torch.is_grad_enabled():
            result = result.requires_grad_().clone()
            result.register_hook(_refuse_gradient)
    return result


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise Unconvertible(None, "a derivative is taken through it")


def carry(initial: torch.Tensor, value: torch.Tensor) -> Node:
    """In the body of a loop, declare that `value` starts as `initial`."""
    return _call(aten.alias.default, (node_of(initial),), value)


def cond(
    condition: torch.SymBool,
    arms: Sequence[tuple[Region, list[Node]]],
    results: Any,
    is_explicit: bool,
) -> None:
    """Replace two regions, each with the nodes that it gives, by one cond that gives `results`."""
    outer = list(dict.fromkeys(x for region, given in arms for x in region.reads(given)))
    bodies = [region.body((), outer, given) for region, given in arms]
    for region, _ in reversed(arms):
        region.discard()
    if not results and not any(
        node.op == "call_function" for x in bodies for node in x.graph.nodes
    ):
        return
    names = [_attribute(*pair) for pair in zip(bodies, ("true_graph_", "false_graph_"))]
    operands = node_of(condition), *names, _operands(outer)
    node = _call(torch.ops.higher_order.cond, operands, tuple(results))
    if not is_explicit:
        node.meta[CONVERTED] = True


def while_loop(region: Region, carried: list[Node], given: list[Node], results: Any) -> None:
    """Replace a region by a loop that runs while the first of the carried values is true."""
    initial = tuple(node.args[0] for node in carried)
    for node in carried:
        node.args = ()
    outer = region.reads(given)
    body = region.body(carried, outer, given)
    body.meta[CONVERTED] = True
    region.discard()
    proceed = torch.fx.Graph()
    proceed.output([_parameter(proceed, node) for node in (*carried, *outer)][0])
    names = [
        _attribute(torch.fx.GraphModule({}, proceed), "while_loop_cond_graph_"),
        _attribute(body, "while_loop_body_graph_"),
    ]
    operands = *names, initial, _operands(outer)
    _call(torch.ops.higher_order.while_loop, operands, tuple(results))
