"""Branches and loops as If, Where and Loop.

A body may write to the tensors round it, and may hold checks. Those tensors and the checks' token
are then among its results. Which they are is found by translating it, and then doing so again.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.graph import checks
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.size import reads_in
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.torch_compat import expression
from onnxscript_ops.translation import assumptions
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.conformance import conform
from onnxscript_ops.translation.slots import Slot, subgraph_scope, values

#: Arms with up to this many elementwise operators are cheaper to compute both than to branch
#: between.
_MOST_CHEAP_OPERATORS = 3
_CHEAP = "abs add clamp contiguous exp mul neg relu scalar_tensor sigmoid sub tanh zeros".split()


@dataclasses.dataclass
class _Effects:
    """What a body does besides giving results."""

    written: list[Slot] = dataclasses.field(default_factory=list)
    has_checks: bool = False

    def now(self) -> list[Any]:
        token = checks.token() if checks.token() is not None else checks.first_token()
        return [*values(self.written), *[token] * self.has_checks]

    def assign(self, given: Sequence[Any]) -> None:
        for slot, value in zip(self.written, given):
            slot.write(_shaped_like(value, slot.read()))
        if self.has_checks:
            checks.set_token(given[-1])

    def run(self, body: Callable[[], list[Any]], given: Sequence[Any] | None = None) -> list[Any]:
        """The body's results, then its effects.

        In a loop, `given` has the last iteration's effects.
        """
        with subgraph_scope() as written:
            if given is not None:
                self.assign(given)
            token = checks.token()
            results, effects = body(), self.now()
            self._new_slots += [x for x in written() if x not in (*self.written, *self._new_slots)]
            self._new_checks |= checks.token() is not token and not self.has_checks
        return [*results, *effects]

    def has_grown(self) -> bool:
        has_grown = bool(self._new_slots) or self._new_checks
        self.written, self.has_checks = (
            self.written + self._new_slots,
            self.has_checks | self._new_checks,
        )
        self.__post_init__()
        return has_grown

    def __post_init__(self) -> None:
        self._new_slots: list[Slot] = []
        self._new_checks = False


def _shaped_like(value: Any, like: Any) -> Any:
    value.refine(like.shape)
    return value


def _effects_of(translator: BaseTranslator, body: Any, operands: Sequence[Any]) -> _Effects:
    """A body's effects as an earlier pass found them, so that nesting is not exponential."""
    positions, has_checks = translator.findings.get(body, ((), False))
    roots = dict.fromkeys(operands[position].root for position in positions)
    return _Effects(list(roots), has_checks)


def _remember(
    translator: BaseTranslator, body: Any, operands: Sequence[Any], effects: _Effects
) -> None:
    is_written = [isinstance(x, Slot) and x.root in effects.written for x in operands]
    translator.findings[body] = [i for i, flag in enumerate(is_written) if flag], effects.has_checks


def _apply(
    translator: BaseTranslator, body: Any, inputs: Sequence[Any], wanted: Any = None
) -> list[Any]:
    """A body's results as tensors. An input that is no slot is a value of the body's own."""
    slots = []
    for node, x in zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True):
        fake = node.meta.get("val", x)
        slots.append(x if isinstance(x, Slot) else Slot(conform(x, fake), fake))
        if isinstance(x, Slot) and isinstance(fake, torch.Tensor):
            conform(x.read(), fake)  # the body may have symbols of its own
    results = leaves(values(translator.walk(body, slots, wanted=wanted)))
    return [x if isinstance(x, g.Complex) else g.constant(x) for x in results]


def cond(
    translator: BaseTranslator, test: Any, then: Any, otherwise: Any, operands: Any
) -> list[Any]:
    node: Any = translator.node
    count = len(list(leaves(then.graph.output_node().args[0])))
    wanted = sorted({user.args[1] for user in node.users if user.users} & set(range(count)))
    if any(user.target is not operator.getitem for user in node.users):
        wanted = list(range(count))
    results = _chosen(translator, test, (then, otherwise), operands, wanted, node.meta)
    by_position = dict(zip(wanted, results))
    return [by_position.get(position) for position in range(count)]


def _chosen(
    translator: BaseTranslator, test: Any, bodies: Any, operands: Any, wanted: Any, meta: Any
) -> Any:
    if (answer := assumptions.known(test)) is not None:
        return _apply(translator, bodies[not answer], operands, wanted)
    condition = g.convert(values(test), torch.bool)
    if regions.CONVERTED in meta and all(map(_is_cheap, bodies)):
        pairs = list(zip(*(_apply(translator, body, operands, wanted) for body in bodies)))
        if all(a.shape == b.shape for a, b in pairs):
            return [g.where(condition, a, b) for a, b in pairs]
    effects = _effects_of(translator, bodies[0], operands)

    def side(answer: bool) -> list[Any]:
        assumptions.learn(test, answer)
        results = effects.run(lambda: _apply(translator, bodies[not answer], operands, wanted))
        return results or [g.constant(0)]  # an If must have a result

    results = g.cond(condition, lambda: side(True), lambda: side(False))
    while effects.has_grown():
        results = g.cond(condition, lambda: side(True), lambda: side(False))
    _remember(translator, bodies[0], operands, effects)
    effects.assign(results[len(wanted) :])
    return results[: len(wanted)]


def _is_cheap(body: torch.fx.GraphModule) -> bool:
    """Whether a body is a few elementwise operators, which neither fail nor write."""
    calls = [node for node in body.graph.nodes if node.op == "call_function"]
    names = [getattr(node.target, "overloadpacket", node.target).__name__ for node in calls]
    real_work = [name for name in names if name not in ("contiguous", "scalar_tensor", "zeros")]
    if len(real_work) > _MOST_CHEAP_OPERATORS or not set(names) <= set(_CHEAP):
        return False
    return all(sum(map(_has_axes, node.all_input_nodes)) <= 1 for node in calls)


def _has_axes(node: torch.fx.Node) -> bool:
    return getattr(node.meta.get("val"), "ndim", 0) > 0


def while_loop(
    translator: BaseTranslator, test: Any, body: Any, state: Any, others: Any
) -> list[Any]:
    builder = current()
    outside = builder.scope
    initial = [x if isinstance(x, g.Complex) else g.constant(x) for x in values(state)]
    if (body, "rows") not in translator.findings:
        translator.findings[body, "rows"] = _with_appends_as_rows(body)
    body, appended = translator.findings[body, "rows"]
    carried = [position for position in range(len(initial)) if position not in appended]

    fakes: Any = translator.node and translator.node.meta.get("val")
    rows: dict[int, Any] = {}

    def spread(now: Sequence[Any]) -> list[Any]:
        given = dict(zip(carried, now))
        return [given.get(position, first) for position, first in enumerate(initial)]

    def holds(*now: Any) -> Any:
        # The condition is translated twice and shares the body's symbols, but each time they mean
        # other values. So it sees only what was known before the loop.
        enclosing, builder.scope = builder.scope, outside.child()
        try:
            return _apply(translator, test, [*spread(now), *others])[0]
        finally:
            builder.scope = enclosing

    def one_pass(step: g.Tensor, *now: Any) -> list[Any]:
        results = _apply(translator, body, [*spread(now), *others], [*carried, *appended])
        rows.update(zip(appended, results[len(carried) :]))
        return results

    results = _loop(translator, body, others, None, one_pass, [initial[i] for i in carried], holds)
    by_position = dict(zip([*carried, *appended], results))
    for position in appended:
        if isinstance(total := expression(fakes[position].shape[0]), int):
            _refine_rows(by_position[position], total - initial[position].shape[0], rows[position])
        by_position[position] = _after_rows(initial[position], by_position[position])
    return [by_position[position] for position in range(len(initial))]


def scan(
    translator: BaseTranslator, body: Any, state: Any, sequences: Any, others: Any
) -> list[Any]:
    sequences = values(sequences)

    def one_pass(step: g.Tensor, *now: Any) -> list[Any]:
        return _apply(translator, body, [*now, *(x[step] for x in sequences), *others])

    return _loop(translator, body, others, sequences[0].shape[0], one_pass, values(state), None)


def _loop(
    translator: BaseTranslator,
    body: Any,
    others: Any,
    count: Any,
    one_pass: Any,
    state: Any,
    holds: Any,
) -> list[Any]:
    """Record a Loop. Returns the last state, and then the iterations' other results, stacked."""
    effects, size = _effects_of(translator, body, others), len(state)
    resized = translator.findings.setdefault((body, "resized"), [set() for _ in state])

    def traced(step: g.Tensor, *now: Any) -> list[Any]:
        assumptions.enter_loop()
        results = effects.run(lambda: one_pass(step, *now[:size]), now[size:])
        for axes, before, after in zip(resized, now, results):
            axes.update(a for a, (m, n) in enumerate(zip(before.shape, after.shape)) if m != n)
        split = len(results) - (len(now) - size)
        return [*results[:size], *results[split:], *results[size:split]]

    while True:
        given, extra = [set(axes) for axes in resized], effects.now()
        results = g.loop(
            count,
            traced,
            [*state, *extra],
            proceed=holds and (lambda *now: holds(*now[:size])),
            resizes=[*given, *[()] * len(extra)],
        )
        if not effects.has_grown() and given == resized:
            break
    _remember(translator, body, others, effects)
    effects.assign(results[size : size + len(extra)])
    return [*results[:size], *results[size + len(extra) :]]


def _with_appends_as_rows(body: torch.fx.GraphModule) -> tuple[Any, list[int]]:
    """The body with its appends to lists turned into rows that Loop stacks, and their positions."""
    if regions.CONVERTED not in body.meta:
        return body, []
    twin, copies = torch.fx.GraphModule(body, torch.fx.Graph()), {}  # type: ignore[var-annotated]
    results: Any = twin.graph.graph_copy(body.graph, copies)
    for name, part in body.named_children():
        twin.add_module(name, part)
    pairs = zip(body.graph.find_nodes(op="placeholder"), body.graph.output_node().args[0])  # type: ignore[arg-type]
    rows = {i: row for i, pair in enumerate(pairs) if (row := _appended_row(*pair)) is not None}
    twin.graph.output([copies.get(rows.get(i), result) for i, result in enumerate(results)])
    return twin, list(rows)


def _appended_row(before: torch.fx.Node, after: Any) -> torch.fx.Node | None:
    if after.target is not aten.cat.default or len(after.args[0]) != 2 or len(after.users) != 1:
        return None
    earlier, row = after.args[0]
    if earlier.target is not aten.reshape.default or row.target is not aten.unsqueeze.default:
        return None
    is_first_axis = after.args[1:] in ((), (0,)) and row.args[1] == 0
    is_alone = len(earlier.users) == 1 and all(
        user is earlier or (user.target is aten.sym_size.int and set(user.users) <= {earlier})
        for user in before.users
    )
    return row.args[0] if is_first_axis and is_alone and earlier.args[0] is before else None


def _refine_rows(rows: Any, count: g.Dim, row: Any) -> None:
    """Give a loop's stack the row sizes known outside it. A loop of known length has rows."""
    # Until the model is assembled, only the values of a finished body belong to a graph.
    outer = (all(read.source.ir.graph is None for read in reads_in(size)) for size in row.shape)
    rows.refine([count, *(size if is_outer else None for size, is_outer in zip(row.shape, outer))])


def _after_rows(first: Any, rows: Any) -> Any:
    """Concatenate two tensors of which either may be empty, with meaningless other sizes."""
    if first.shape[0] == 0:
        return rows
    sizes = [m if g.is_static(m) else g.size_max(m, n) for m, n in zip(first.shape, rows.shape)][1:]
    return g.concat([g.reshape(x, [x.shape[0], *sizes]) for x in (first, rows)], 0)
