"""One trace in progress: its ledger, its tracer, and the regions that are open in it."""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound

from onnxscript_ops.torch_adapter import symbols
from onnxscript_ops.torch_adapter.decisions import Decision, Kind, Ledger, decisions_recorded
from onnxscript_ops.torch_adapter.example import ExampleRun
from onnxscript_ops.torch_adapter.fakes import pytree, storage_of, written_tensors
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.pieces import pieces_counted
from onnxscript_ops.torch_adapter.sizes import COMPARISONS, sizes_read_from_their_tensors

if TYPE_CHECKING:
    from onnxscript_ops.torch_adapter.regions import Region

#: In a node's `meta`: its kernel has assumed something, so a constant size may not always be one.
GUESSED = "guessed"
aten = torch.ops.aten


class Unconvertible(BaseException):
    """A branch or a loop cannot be kept in the graph. No `except` of the model's may catch this."""

    def __init__(self, site: Any, reason: str) -> None:
        super().__init__(reason)
        self.site, self.reason = site, reason


class Recording:
    def __init__(self, decide: Callable[[Decision], Any], *, learns: bool = True) -> None:
        self.ledger = Ledger(decide, learns=learns)
        self.ledger.run_example = self._run_example
        #: The regions whose nodes are still in the graph, and those of them that are being traced.
        self.pending: list[Region] = []
        self.open: list[Region] = []
        #: Storages that are one on some paths and not on others, by the site that made them so.
        self.maybe_shared: list[tuple[dict[int, Any], Any]] = []
        self.outdated: dict[int, Any] = {}
        #: The floats that are integers on some paths, by the site that made them so.
        self.maybe_integers: dict[Any, Any] = {}
        #: The integers that are tensors on some paths, likewise.
        self.only_compared: dict[Any, Any] = {}
        self.real: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.tracer: Any = None
        self.calls = 0
        self.on_call: Callable[[], None] = lambda: None
        self._inputs: dict[torch.fx.Node, Any] = {}
        self._run: ExampleRun | None = None
        self._written_constants: set[int] = set()
        #: Arithmetic on the sizes of tensors that have left the graph.
        self._strays: list[torch.fx.Node] = []
        self._guessing: set[Any] = set()

    @property
    def follows_example(self) -> bool:
        """Whether the example is known to reach the code that is being traced."""
        return all(region.is_taken for region in self.open)

    def _attach(self, tracer: Any) -> None:
        """Pair the placeholders with the example, before any write gives a tensor another node."""
        self.tracer = tracer
        for node in tracer.graph.find_nodes(op="placeholder"):
            if isinstance(number := node.meta.get("val"), torch.SymInt):
                self._inputs[node] = number.node.hint
        for fake, real in self.real.values():
            if (tracked := tracer.tensor_tracker.get(fake)) is not None:
                self._inputs[tracked.proxy.node] = real

    def _run_example(self) -> None:
        if self.tracer is not None and self._inputs:
            # The nodes of a region leave the graph, so a run among them is not to be gone on with.
            run = None if self.pending else self._run
            run = run or ExampleRun(self.tracer.root, self._inputs)
            self._run = self._run if self.pending else run
            closed = (region for region in self.pending if region not in self.open)
            skipped = {node for region in closed for node in region.own_nodes()}
            self.ledger.data |= run.advance(self.tracer.graph, skipped)

    def call(self, record: Callable[..., Any], mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        self.calls += 1
        self.on_call()
        if self.tracer is None:
            self._attach(mode.tracer)
        if op in _READING_DATA:
            with mode:
                return _READING_DATA[op](*args, **kwargs)
        written = written_tensors(op, args, kwargs)
        self._written_constants.update(storage_of(x) for x in written if _is_real(x))
        if self._written_constants:
            args, kwargs = pytree.tree_map_only(
                self._is_written_constant,
                lambda x: record(aten.alias.default, (x,), {}),
                (args, kwargs),
            )
        if self.open and written:
            self._forget_contents(mode.tracer, op, written)
        if op in SQUEEZES:
            args = self._without_ones(record, mode, *args, **kwargs), *args[1:]
        before, graph = self.ledger.guesses, mode.tracer.graph
        start = graph._root.prev

        def kernel() -> Any:
            try:
                return record(op, args, kwargs)
            except Exception:
                if (node := graph._root.prev) is not start and node.target is op:
                    graph.erase_node(node)
                raise

        keeps_nodes = self.open and torch.Tag.inplace_view not in op.tags
        with _same_nodes() if keeps_nodes else contextlib.nullcontext():
            result = self.ledger.run_kernel(kernel, args)
        if self.ledger.guesses != before:
            self._guessing.add(op)  # PyTorch's cache will answer later calls without asking
        if op in self._guessing:
            node = graph._root.prev
            (node.args[0] if node.target is operator.getitem else node).meta[GUESSED] = True
        if self.open and torch.Tag.data_dependent_output in op.tags:
            args[0].item_memo = None  # or a later call would give this region's node
        for storage in map(storage_of, written if self.maybe_shared else ()):
            for group, site in self.maybe_shared:
                if storage in group:
                    self.outdated |= dict.fromkeys(group.keys() - {storage}, site)
        return result

    def _without_ones(self, record: Any, mode: Any, x: torch.Tensor, dim: Any = None) -> Any:
        """A rank is fixed. A dynamic axis that is 1 here is squeezed, unless it is an input's."""
        axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for axis in axes if x.ndim else ():
            if isinstance(size := x.shape[axis], torch.SymInt) and self.ledger.value_of(size) == 1:
                if self.open or size.node.expr not in symbols.required_axes(size.node.shape_env):
                    with mode:
                        self.ledger.check(x.size(axis), 1, Kind.ASSUMED)
                    x = record(aten.select.int, (x, axis, 0), {})
                    x = record(aten.unsqueeze.default, (x, axis), {})
        return x

    def _is_written_constant(self, x: Any) -> bool:
        return _is_real(x) and storage_of(x) in self._written_constants

    def _forget_contents(self, tracer: Any, op: Any, written: list[torch.Tensor]) -> None:
        """PyTorch follows the value of a small constant, as if each write were made once."""
        for x in written:
            tracked = tracer.tensor_tracker.get(x)
            if torch.Tag.inplace_view in op.tags and tracked is not None:
                if tracked.proxy.node not in self.open[-1].own_nodes():
                    raise Unconvertible(self.open[-1].site, f"{op} changes a tensor's shape in it")
            if tracked is not None:
                tracked.constant = None
            if isinstance(x, FakeTensor) and x.constant is not None:
                x.fake_mode.fake_tensor_converter.invalidate_constant_aliases(x.constant)

    def forget_run(self) -> None:
        self._run = None

    def may_share(self, site: Any, tensors: Sequence[torch.Tensor]) -> None:
        """Once one of these is written to, the others must not be read."""
        group = {storage_of(x): x for x in tensors}
        for earlier, _ in self.maybe_shared:
            if earlier.keys() & group.keys():
                group |= earlier
        self.maybe_shared.append((group, site))

    def drop_strays(self) -> None:
        while self._strays:
            if not (node := self._strays.pop())._erased and not node.users:
                node.graph.erase_node(node)

    def vet(self, node: torch.fx.Node) -> None:
        """Raises if a new node reads what a converted branch or loop has left unsound."""
        if node.op == "output":
            self.drop_strays()
        for source in node.all_input_nodes:
            if source._erased or "site" in source.meta:
                node.meta["site"] = source.meta.get("site")
                # C++ compares sizes, of whichever tensor first had them, and drops the answer.
                is_arithmetic = node.op == "call_function" and not hasattr(node.target, "namespace")
                if not (is_arithmetic or node.target is _SIZE):
                    reason = "a tensor that it makes is kept where we cannot follow it"
                    raise Unconvertible(node.meta["site"], reason)
                self._strays.append(node)
            value = source.meta.get("val")
            if self.outdated and isinstance(value, torch.Tensor) and node.target is not _SIZE:
                if (site := self.outdated.get(storage_of(value))) is not None:
                    reason = "a tensor is written to that shares memory on one of its paths only"
                    raise Unconvertible(site, reason)
            if self.only_compared and isinstance(value, torch.SymInt) and not _only_compares(node):
                if (site := self.only_compared.get(value.node.expr)) is not None:
                    raise Unconvertible(
                        site, "one path leaves a tensor, and the other a Python int"
                    )
            if isinstance(value, torch.SymFloat) and not _ignores_type_of_numbers(node):
                for symbol in value.node.expr.free_symbols & self.maybe_integers.keys():
                    reason = "a number is an int on one of its paths, and that decides a dtype"
                    raise Unconvertible(self.maybe_integers[symbol], reason)


def _only_compares(node: torch.fx.Node) -> bool:
    """Or hands the number on to a body."""
    hands_on = node.target is aten.scalar_tensor.default or isinstance(
        node.target, HigherOrderOperator
    )
    return hands_on or node.target in COMPARISONS


def _ignores_type_of_numbers(node: torch.fx.Node) -> bool:
    if node.op == "call_function" and not hasattr(node.target, "_schema"):
        return True
    values = (source.meta.get("val") for source in node.all_input_nodes)
    has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)
    return node.op != "output" and (has_floats or node.target is aten.scalar_tensor.default)


def _is_real(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


def _equal(a: torch.Tensor, b: torch.Tensor) -> Any:
    return a.shape == b.shape and (a == b).all().item()


def _allclose(a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(a, b, *args, **kwargs).all().item()


def _tensor_split(x: torch.Tensor, at: torch.Tensor, dim: int = 0) -> Any:
    if at.ndim:
        return aten.tensor_split.indices(x, [at[i].item() for i in range(len(at))], dim)
    return aten.tensor_split.sections(x, int(at.item()), dim)


#: Their kernels read data where no node shows it, so they are traced as other operators.
_READING_DATA: dict[Any, Any] = {
    aten.equal.default: _equal,
    aten.allclose.default: _allclose,
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
}
SQUEEZES = (
    torch.ops.prims.squeeze.default,
    *(
        getattr(x, name)
        for x in (aten.squeeze, aten.squeeze_copy)
        for name in ("default", "dim", "dims")
    ),
)
_SIZE = aten.sym_size.int
_same_nodes = proxy_tensor._proxy_tensor_disable_update_tensor_tracker
_active: contextvars.ContextVar[Recording | None] = contextvars.ContextVar(
    "recording", default=None
)


def active() -> Recording | None:
    return _active.get()


@patch("A kernel must be run again at the example's sizes, and must not write to a real tensor.")
def calls_watched(this: Recording) -> Iterator[None]:
    proxy_call, from_tensor = proxy_tensor.proxy_call, FakeTensorMode.from_tensor

    def watched(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        def record(op: Any, args: Any, kwargs: Any) -> Any:
            return proxy_call(mode, op, pre_dispatch, args, kwargs)

        return this.call(record, mode, op, args, kwargs)

    def faked(mode: FakeTensorMode, real: torch.Tensor, **options: Any) -> FakeTensor:
        fake = from_tensor(mode, real, **options)
        this.real[id(fake)] = fake, real
        return fake

    with (
        mock.patch.object(proxy_tensor, "proxy_call", watched),
        mock.patch.object(FakeTensorMode, "from_tensor", faked),
    ):
        yield


@patch("A slice between bounds from data can make symbols that no result holds, which is an error.")
def spare_symbols() -> Iterator[None]:
    bind = proxy_tensor._set_unbacked_bindings

    def bound(*args: Any) -> None:
        with contextlib.suppress(PendingUnbackedSymbolNotFound):
            bind(*args)

    with mock.patch.object(proxy_tensor, "_set_unbacked_bindings", bound):
        yield


@contextlib.contextmanager
def recording(this: Recording) -> Iterator[Recording]:
    token = _active.set(this)
    try:
        with (
            decisions_recorded(this.ledger),
            calls_watched(this),
            sizes_read_from_their_tensors(),
            spare_symbols(),
            pieces_counted(this.ledger.example_of),
        ):
            yield this
    finally:
        _active.reset(token)
