"""One trace in progress: its ledger, its tracer, and the regions that are open in it."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.fx.experimental import proxy_tensor

from onnxscript_ops.capture.tracer.example import ExampleRun, Unshared, constant_value
from onnxscript_ops.capture.tracer.guards import Guard, Kind, Ledger
from onnxscript_ops.capture.tracer.measuring import at_any_size
from onnxscript_ops.torch_compat import Args, Keywords, Operator, symbols
from onnxscript_ops.torch_compat.fakes import expression, pytree, storage_of, written_tensors
from onnxscript_ops.torch_compat.private import FakeTensor

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site
    from onnxscript_ops.capture.tracer.regions import Region

#: A key of a node's `meta`: its kernel has assumed something, so a size that looks constant may not
#: be.
GUESSED = "guessed"
#: A key of a node's `meta`: the site of a Python `sum`, which gives the number 0, and not this
#: tensor, if it has no terms.
MAYBE_A_NUMBER = "maybe_a_number"
aten = torch.ops.aten


class Restart(BaseException):
    """The plan has changed, so the model must be traced again.

    `except Exception` lets this pass.
    """


class Unconvertible(Restart):
    """The code at a site cannot be converted, and is to be left to a check."""

    def __init__(self, site: Site | None, reason: str, *, peels: bool = False) -> None:
        super().__init__(reason)
        #: With `peels`, it may be enough to check that there is a first iteration.
        self.site, self.reason, self.peels = site, reason, peels


#: Wraps the recording of a call. It takes a function that records the call, and the call's
#: operator, arguments and keywords.
Rule = Callable[[Callable[[], Any], Any, Any, Any], Any]


class Recording:
    def __init__(self, decide: Callable[[Guard], Any], *, learns: bool = True) -> None:
        self.ledger = Ledger(decide, learns=learns)
        self.ledger.run_example = self._run_example
        #: The regions whose nodes are still in the graph, and those of them that are being traced.
        self.pending: list[Region] = []
        self.open: list[Region] = []
        #: Groups of storages that are shared on some paths only, each with the site that made them
        #: so.
        self.maybe_shared: list[tuple[dict[int, torch.Tensor], Site]] = []
        self.outdated: dict[int, Site] = {}
        #: Pairs of a storage and its copy, where PyTorch returns a view and no copy at some sizes.
        self._spared: list[set[int]] = []
        #: The argument and the result of each reshape that keeps the strides if it keeps the shape,
        #: by the result's storage.
        self.reshaped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: The floats that are integers on some paths, each with the site that made it so.
        self.maybe_integers: dict[sympy.Basic, Site] = {}
        #: The integers that are tensors on some paths, each with the site that made it so.
        self.only_compared: dict[sympy.Basic, Site] = {}
        #: The storages whose strides differ from path to path, each with the site that made it so.
        self.unknown_layouts: dict[int, Site] = {}
        #: The innermost branch or loop that has written to each storage.
        self.writers: dict[int, Site] = {}
        #: The symbol of each comparison of floats.
        self.flags: dict[object, Any] = {}
        self.rules: list[Rule] = []
        #: The condition under which a tensor is contiguous, by its sizes and strides.
        self.layout_questions: dict[object, sympy.Basic | None] = {}
        #: Whether `contiguous` gives the tensor itself, where that does not depend on its sizes.
        self.contiguous: dict[object, bool] = {}
        self.has_written = self.has_flags = self.is_merging = False
        self.real: dict[int, tuple[FakeTensor, torch.Tensor]] = {}
        self.tracer: Any = None
        self.mode: Any = None
        self.calls = 0
        #: How many small constants have been written to in a region.
        self.forgotten_constants = 0
        #: The model's parameters and buffers, as the trace has them.
        self.weights: list[torch.Tensor] = []
        self.on_call: Callable[[], None] = lambda: None
        self._inputs: dict[torch.fx.Node, Any] = {}
        #: By the id of its fake, the placeholder of each weight and input.
        self._placeholders: dict[int, torch.fx.Node] = {}
        self._parameters: dict[int, torch.fx.Node] = {}
        self._run: ExampleRun | None = None
        self._written_constants: set[int] = set()
        #: By storage, the small fake tensors whose values PyTorch follows. They are held weakly,
        #: since `zeros_like` gives an untraced copy of a result that something else holds.
        self._constants: dict[int, list[weakref.ref[FakeTensor]]] = {}
        #: Arithmetic on the sizes of tensors that have left the graph.
        self.strays: list[torch.fx.Node] = []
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
                self._placeholders[id(fake)] = tracked.proxy.node
                if isinstance(real, torch.nn.Parameter):
                    self._parameters[storage_of(fake)] = tracked.proxy.node

    def constant(self, x: torch.Tensor) -> torch.Tensor | None:
        """The value of a tensor that no input reaches, or else None."""
        if not isinstance(x, FakeTensor):
            return x
        if any(region.site.is_loop for region in self.open) or self.mode is None:
            return None
        if (tracked := self.tracer.tensor_tracker.get(x)) is None or not self._inputs:
            return self.real[id(x)][1] if id(x) in self.real and not self.has_written else None
        # An input may share a weight's memory, as the example of a carried state does.
        weights = {self._placeholders.get(id(x)) for x in self.weights}
        others = self._in_other_arms()
        return constant_value(self.tracer, self._inputs, weights, others, tracked.proxy.node)

    def _in_other_arms(self) -> set[torch.fx.Node]:
        """The nodes that are still in the graph, though the code being traced comes after none."""
        closed = (region for region in self.pending if region not in self.open)
        return {node for region in closed for node in region.own_nodes()}

    def _run_example(self) -> None:
        if self.tracer is not None and self._inputs:
            # A region's nodes will leave the graph, so a run that includes them is not resumed
            # later.
            run = None if self.pending else self._run
            run = run or ExampleRun(self.tracer.root, self._inputs)
            self._run = self._run if self.pending else run
            self.ledger.data |= run.advance(self.tracer.graph, self._in_other_arms())

    def call(
        self,
        record: Callable[..., Any],
        mode: proxy_tensor.ProxyTorchDispatchMode,
        op: Operator,
        args: Args,
        kwargs: Keywords,
    ) -> Any:
        self.calls += 1
        self.on_call()
        if self.tracer is None:
            self._attach(mode.tracer)
        call = functools.partial(self._record, record, mode, op, args, kwargs)
        for rule in () if self.is_merging else self.rules:
            call = functools.partial(rule, call, op, args, kwargs)
        self.mode = mode
        result = call()
        if self.unknown_layouts:
            sites = (self.unknown_layouts.get(key) for key in _storages((args, kwargs)))
            if site := next(filter(None, sites), None):
                self.unknown_layouts |= dict.fromkeys(_storages(result), site)
        if self.reshaped and torch.Tag.pointwise in getattr(op, "tags", ()):
            for key in self.reshaped.keys() & _storages(args):
                self.reshaped |= dict.fromkeys(_storages(result), self.reshaped[key])
        return result

    def _record(
        self, record: Callable[..., Any], mode: Any, op: Any, args: Any, kwargs: Any
    ) -> Any:
        if op in _READING_DATA:
            with mode:
                return _READING_DATA[op](*args, **kwargs)
        written = written_tensors(op, args, kwargs)
        self.has_written |= bool(written)
        self._written_constants.update(storage_of(x) for x in written if _is_real(x))
        self._protect_weights(written)
        if self._written_constants:
            args, kwargs = pytree.tree_map_only(
                self._is_written_constant,
                lambda x: record(aten.alias.default, (x,), {}),
                (args, kwargs),
            )
        if self.open and written:
            self._forget_contents(mode.tracer, op, written)
            self.writers |= dict.fromkeys(_storages(written), self.open[-1].site)
        if op in SQUEEZES:
            ones = self._without_ones(record, mode, *args, **kwargs)
            args = args if written else (ones, *args[1:])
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
            result = self.ledger.run_kernel(
                lambda: at_any_size(kernel, self.ledger, op, (args, kwargs)), args
            )
        if self.ledger.guesses != before:
            self._guessing.add(op)  # PyTorch's cache will answer later calls without asking
        if op in self._guessing:
            node = graph._root.prev
            (node.args[0] if node.target is operator.getitem else node).meta[GUESSED] = True
        if isinstance(result, FakeTensor) and result.constant is not None:
            self._constants.setdefault(storage_of(result), []).append(weakref.ref(result))
        for x in written:
            if getattr(mode.tracer.tensor_tracker.get(x), "constant", None) is None:
                self._forget_constant(mode.tracer, x)
        self.has_flags |= isinstance(result, torch.SymBool)
        if self.open and torch.Tag.data_dependent_output in op.tags:
            args[0].item_memo = None  # a later call must not reuse this region's node
        if op in _VIEW_OR_COPY:
            self._note_copy(op, args[0], result)
        for storage in map(storage_of, written if self.maybe_shared else ()):
            own = self._with_spared({storage})
            for group, site in self.maybe_shared:
                if not own.isdisjoint(group):
                    self.outdated |= dict.fromkeys(self._with_spared(set(group)) - own, site)
        return result

    def _note_copy(self, op: Operator, x: torch.Tensor, result: torch.Tensor) -> None:
        if len(pair := {storage_of(x), storage_of(result)}) == 1 or _is_real(x):
            return
        if x._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
            self._spared.append(pair)
            if op.__name__.startswith("reshape") and _may_have_one_shape(x, result):
                self.reshaped[storage_of(result)] = x, result

    def _with_spared(self, storages: set[int]) -> set[int]:
        """These storages, and the copies that may be views of them.

        The translation follows writes between those.
        """
        while more := [x for x in self._spared if len(x & storages) == 1]:
            storages = storages.union(*more)
        return storages

    def _without_ones(
        self,
        record: Callable[..., Any],
        mode: proxy_tensor.ProxyTorchDispatchMode,
        x: torch.Tensor,
        dim: Any = None,
    ) -> Any:
        """Prepare a squeeze, whose result must have a fixed rank.

        A dynamic axis that is 1 here is taken to be 1 under a check, unless it is an input's.
        """
        axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for axis in axes if x.ndim else ():
            if isinstance(size := x.shape[axis], torch.SymInt) and self.ledger.value_of(size) == 1:
                if self.open or size.node.expr not in symbols.required_axes(size.node.shape_env):
                    with mode:
                        self.ledger.check(x.size(axis), 1, Kind.ASSUMED)
                    x = record(aten.select.int, (x, axis, 0), {})
                    x = record(aten.unsqueeze.default, (x, axis), {})
        return x

    def _protect_weights(self, written: list[torch.Tensor]) -> None:
        """Stop the example's run from sharing a parameter with the model, once it is written to."""
        for storage in map(storage_of, written):
            if (node := self._parameters.pop(storage, None)) is not None:
                self._inputs[node], self._run = Unshared(self._inputs[node]), None

    def _is_written_constant(self, x: Any) -> bool:
        return _is_real(x) and storage_of(x) in self._written_constants

    def _forget_contents(self, tracer: Any, op: Any, written: list[torch.Tensor]) -> None:
        """Forget the values of small constants: a region may skip or repeat its writes."""
        for x in written:
            tracked = tracer.tensor_tracker.get(x)
            if torch.Tag.inplace_view in op.tags and tracked is not None:
                if tracked.proxy.node not in self.open[-1].own_nodes():
                    raise Unconvertible(self.open[-1].site, f"{op} changes a tensor's shape in it")
            self._forget_constant(tracer, x)

    def _forget_constant(self, tracer: Any, written: torch.Tensor) -> None:
        """PyTorch would go on with the old value for the other views of a small constant."""
        views = (reference() for reference in self._constants.pop(storage_of(written), ()))
        for x in (written, *(x for x in views if x is not None)):
            if (tracked := tracer.tensor_tracker.get(x)) is not None:
                self.forgotten_constants += tracked.constant is not None
                tracked.constant = None
            if isinstance(x, FakeTensor) and x.constant is not None:
                self.forgotten_constants += 1
                x.fake_mode.fake_tensor_converter.invalidate_constant_aliases(x.constant)

    @contextlib.contextmanager
    def merging(self) -> Iterator[None]:
        """Mark the calls inside as our own, so that the rules for the model's calls skip them."""
        outside, self.is_merging = self.is_merging, True
        try:
            yield
        finally:
            self.is_merging = outside

    def forget_run(self) -> None:
        self._run = None

    def may_share(self, site: Site, tensors: Sequence[torch.Tensor]) -> None:
        """Record that these may share memory: a write to one makes the others unreadable."""
        group = {storage_of(x): x for x in tensors}
        apart = []
        for earlier, its_site in self.maybe_shared:
            if earlier.keys().isdisjoint(group.keys()):
                apart.append((earlier, its_site))
            else:
                group |= earlier
        self.maybe_shared = [*apart, (group, site)]

    def is_shared(self, x: torch.Tensor) -> bool:
        return any(storage_of(x) in group for group, _ in self.maybe_shared)

    def may_be_one(self, a: int, b: int) -> bool:
        """Whether two storages are one at some sizes. Raises if that depends on a site's path."""
        own, others = self._with_spared({a}), self._with_spared({b})
        for group, site in self.maybe_shared:
            if not own.isdisjoint(group) and not others.isdisjoint(group):
                raise Unconvertible(site, "Python asks whether its result is a copy")
        return b in own

    def drop_strays(self) -> None:
        while self.strays:
            if not (node := self.strays.pop())._erased and not node.users:
                node.graph.erase_node(node)


def _storages(tree: object) -> list[int]:
    return [storage_of(x) for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _may_have_one_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = [(expression(m), expression(n)) for m, n in zip(a.shape, b.shape)]
    return a.ndim == b.ndim and all(m == n or {type(m), type(n)} != {int} for m, n in pairs)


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


#: Operators whose kernels read data without leaving a node, and what is traced in their place.
_READING_DATA: dict[Any, Any] = {
    aten.equal.default: _equal,
    aten.allclose.default: _allclose,
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
}
SQUEEZES = (
    torch.ops.prims.squeeze.default,
    *(
        getattr(x, name)
        for x in (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
        for name in ("default", "dim", "dims")
    ),
)
_VIEW_OR_COPY = {
    *(x.default for x in (aten.contiguous, aten.ravel, aten.reshape, aten.reshape_as)),
    aten.flatten.using_ints,
}
_same_nodes = proxy_tensor._proxy_tensor_disable_update_tensor_tracker
