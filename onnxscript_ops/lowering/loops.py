"""What can be told of a Loop before it runs: its counters, its length and its state's shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Dim, Tensor, ceil_div, constant, item, op, size_max
from onnxscript_ops.graph.builder import RESHAPES, Builder
from onnxscript_ops.graph.size import Read, of, reads_in, substituted
from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.lowering.inequalities import Order
from onnxscript_ops.lowering.rewriting import hand_over
from onnxscript_ops.lowering.target import Lowering

#: Positive exactly where the comparison of two integers holds.
_SLACK: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Less": lambda a, b: b - a,
    "LessOrEqual": lambda a, b: b - a + 1,
    "Greater": lambda a, b: a - b,
    "GreaterOrEqual": lambda a, b: a - b + 1,
}
#: A body's inputs, and a Loop's, begin with the iteration or the count, and the condition.
_BEFORE_STATE = 2


class State(NamedTuple):
    """One value that a Loop carries: into the loop, into and out of its body, and out again."""

    first: Tensor
    before: Tensor
    after: Tensor
    last: Tensor


class Progression(NamedTuple):
    """A number that is `first + stride * i` in iteration i."""

    first: Dim
    stride: int


@dataclasses.dataclass
class Loop:
    """A Loop node, with its counters as formulas of the iteration's number."""

    node: ir.Node
    builder: Builder

    def __post_init__(self) -> None:
        (self.body,) = subgraphs(self.node)
        number = self.builder.tensors[self.body.inputs[0]]
        self.iteration = of(Read(self.builder.fresh_name("i"), number, None, is_count=True))
        self.counters: dict[Read, Dim] = {}
        for state in self.states:
            after = _integer(state.after.ir, self.builder)
            for read in () if after is None else reads_in(after):
                is_own = read.source.ir is state.before.ir and read.axis is None
                if is_own and isinstance(step := after - of(read), int):  # type: ignore[operator]
                    self.counters[read] = item(state.first) + step * self.iteration

    @property
    def states(self) -> list[State]:
        places = self.node.inputs[_BEFORE_STATE:], self.body.inputs[_BEFORE_STATE:]
        values = zip(*places, self.body.outputs[1:], self.node.outputs)
        return [State(*(self.builder.tensors[x] for x in each)) for each in values]  # type: ignore[index]

    @property
    def count(self) -> Dim | None:
        """The number of iterations, if a size gives it."""
        is_counted = runs_its_count(self.node, self.builder)
        count = _integer(self.node.inputs[0], self.builder) if is_counted else None
        return None if count is None else size_max(count, 0)

    def is_invariant(self, size: Dim) -> bool:
        """Whether a size can be computed outside the body."""
        inside = {self.body, *self.body.subgraphs()}
        return not any(read.source.ir.graph in inside for read in reads_in(size))

    def progression(self, size: Dim) -> Progression | None:
        """A size as `first + stride * i`, or None.

        The `counters` must have been substituted in it.
        """
        (number,) = reads_in(self.iteration)
        try:
            first = substituted(size, {number: 0})
            stride = substituted(size, {number: 1}) - first
        except ZeroDivisionError:
            return None
        is_even = isinstance(stride, int) and size == first + stride * self.iteration
        return Progression(first, int(stride)) if is_even and self.is_invariant(first) else None

    def add_state(self, first: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Have the loop carry one more value. Returns its last value."""
        size = len(self.states)
        self.body.inputs.append(before.ir)
        self.body.outputs.insert(1 + size, self._as_result(after))
        results: list[ir.Value | None] = list(self.node.outputs)
        self._remake([*self.node.inputs, first.ir], [*results[:size], None, *results[size:]])
        return self.builder.wrap(self.node.outputs[size], first.dtype, first.shape)

    def add_stack(self, row: Tensor) -> Tensor:
        """Have the loop stack `row`, and return the stack.

        If that is empty, only its first size is sure.
        """
        self.body.outputs.append(self._as_result(row))
        self.node.resize_outputs(len(self.node.outputs) + 1)
        shape = [self.count, *(n if isinstance(n, int) else None for n in row.shape)]
        return self.builder.wrap(self.node.outputs[-1], row.dtype, shape)

    def keep_results(self, places: Sequence[int]) -> None:
        """Keep the results at these positions, and drop the other states and stacks."""
        size, inputs, body = len(self.states), list(self.node.inputs), self.body
        for place in sorted(set(range(len(self.node.outputs))) - set(places), reverse=True):
            body.outputs.pop(1 + place)
            if place < size:
                body.inputs.pop(_BEFORE_STATE + place)
                inputs.pop(_BEFORE_STATE + place)
        self._remake(inputs, [self.node.outputs[place] for place in places])

    def _as_result(self, x: Tensor) -> ir.Value:
        """`x` as a result of the body, which must come from a node in it and appear once."""
        node = x.ir.producer()
        if node is not None and node.graph is self.body and not x.ir.is_graph_output():
            return x.ir
        with self.builder.subgraph() as nodes:
            copy = op.Identity(x)
        self.body.extend(nodes)
        return copy.ir

    def _remake(
        self, inputs: Sequence[ir.Value | None], results: Sequence[ir.Value | None]
    ) -> None:
        """Replace the Loop node by a new one, since a node's results cannot be reordered."""
        old, attributes = self.node, list(self.node.attributes.values())
        self.node = ir.Node("", "Loop", inputs, attributes, num_outputs=len(results))
        self.node.metadata_props.update(old.metadata_props)
        self.node.metadata_props.pop("fx_outputs", None)
        old.append(self.node)
        for value, new in zip(results, self.node.outputs):
            if value is not None:
                like = self.builder.tensors[value]
                hand_over(value, self.builder.wrap(new, like.dtype, like.shape))
        old.attributes.clear()
        assert old.graph is not None
        old.graph.remove(old, safe=True)


class Scope(NamedTuple):
    """What is known inside some loops."""

    order: Order
    #: The formulas of those loops' counters.
    formulas: Mapping[Read, Dim]

    def inside(self, loop: Loop) -> Scope:
        formulas = {read: self.formula(size) for read, size in loop.counters.items()}
        facts = [] if loop.count is None else [self.formula(loop.count) - 1 - loop.iteration]
        return Scope(self.order.given(*facts), {**self.formulas, **formulas})

    def formula(self, size: Dim) -> Dim:
        """A size in terms of the iterations' numbers, simplified by what is known here."""
        return self.order.simplified(substituted(size, self.formulas))


def loops_in(graph: ir.Graph, builder: Builder) -> Iterator[Loop]:
    """The graph's loops, each before the loops that enclose it."""
    nodes = [node for node in graph.all_nodes() if node.op_type == "Loop"]
    return (Loop(node, builder) for node in reversed(nodes))


def count_loops(lowering: Lowering) -> None:
    """Give a trip count, and no condition, to each loop whose counter steps evenly to a bound."""
    builder = lowering.builder
    for loop in loops_in(lowering.graph, builder):
        node, body = loop.node, loop.body
        if node.inputs[0] is not None:
            continue
        with builder.at(node):
            if (count := _trip_count(loop)) is None:
                continue
            node.replace_input_with(0, count.ir)
            node.replace_input_with(1, constant(True).ir)
        with builder.at(body[0]):
            body.outputs[0] = op.Identity(builder.tensors[body.inputs[1]]).ir


def runs_its_count(node: ir.Node, builder: Builder) -> bool:
    """Whether a Loop has a trip count, and no condition that could end it earlier."""
    (body,), (count, start, *_) = subgraphs(node), builder.operands(node)
    again = _source(body.outputs[0])
    always = again is body.inputs[1] or builder.tensors[again].literal is True
    return count is not None and start.literal is True and always


def stacked_results(node: ir.Node) -> list[ir.Value]:
    return list(node.outputs[len(node.inputs) - _BEFORE_STATE :])


def keeps_its_shapes(node: ir.Node, builder: Builder) -> bool:
    """Whether a Loop's states were declared to keep their shapes, or provably do."""
    (body,) = subgraphs(node)
    firsts = builder.operands(node)[_BEFORE_STATE:]
    befores = map(builder.tensors.__getitem__, body.inputs[_BEFORE_STATE:])
    afters = map(builder.tensors.__getitem__, body.outputs[1:])
    return all(
        size in others
        for first, before, after in zip(firsts, befores, afters)
        for size, *others in zip(before.shape, first.shape, after.shape)
    )


def _trip_count(loop: Loop) -> Tensor | None:
    builder = loop.builder
    if (slack := _slack(loop.body.outputs[0], builder)) is None:
        return None
    after = loop.progression(substituted(slack, loop.counters))
    if after is None or after.stride >= 0:
        return None
    start, stride = builder.operands(loop.node)[1], -after.stride
    if _slack(start.ir, builder) == after.first + stride:  # the same test is made on entry
        return constant(size_max(ceil_div(after.first + stride, stride), 0), torch.int64)
    count = constant(1 + size_max(ceil_div(after.first, stride), 0), torch.int64)
    return count if start.literal is True else count * start.to(torch.int64)


def _slack(condition: ir.Value, builder: Builder) -> Dim | None:
    test = _source(condition).producer()
    if test is None or test.op_type not in _SLACK:
        return None
    left, right = (_integer(x, builder) for x in test.inputs)
    return None if left is None or right is None else _SLACK[test.op_type](left, right)


def _source(value: ir.Value) -> ir.Value:
    node = value.producer()
    is_same = node is not None and node.op_type in ("Identity", *RESHAPES)
    return _source(node.inputs[0]) if is_same else value  # type: ignore[union-attr, arg-type]


def _integer(value: ir.Value | None, builder: Builder) -> Dim | None:
    """The size that a tensor of one element is known to hold."""
    while value is not None:
        if (entries := builder.tensors[value].entries) is not None:
            return entries[0] if len(entries) == 1 else None
        node = value.producer()
        value = node.inputs[0] if node and node.op_type in ("Identity", *RESHAPES) else None
    return None
