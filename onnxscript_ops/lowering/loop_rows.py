"""What a Loop's iterations give, stacked by the Loop and then laid end to end."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Tensor, op, replaced
from onnxscript_ops.graph.size import reads_in, substituted
from onnxscript_ops.lowering.inequalities import Order
from onnxscript_ops.lowering.loops import Loop, State
from onnxscript_ops.lowering.rewriting import hand_over

_HUGE = 1 << 40


class Rows(NamedTuple):
    """The iterations' parts, each padded to `width` along `axis`, since a Loop stacks one shape."""

    stack: Tensor
    axis: int
    width: int
    #: The length of each part, or None if all have the full width.
    lengths: Tensor | None

    @property
    def iterations(self) -> Dim:
        return self.stack.shape[0]

    def parts(self, shape: Sequence[Dim]) -> Tensor:
        """The parts, along a new axis before `axis`.

        An empty stack takes its sizes from `shape`.
        """
        parts = g.reshape(self.stack, [self.iterations, *replaced(shape, self.axis, self.width)])
        return g.move_axis(parts, 0, self.axis)

    def padded(self, shape: Sequence[Dim]) -> Tensor:
        return g.flatten(self.parts(shape), self.axis, self.axis + 1)

    def is_filled(self) -> Tensor:
        """A mask of the places in `padded` that are not padding."""
        assert self.lengths is not None
        return g.arange(self.width) < g.reshape(self.lengths, [self.iterations, 1])


def longest(length: Dim, order: Order) -> int | None:
    """A positive constant that the length never exceeds."""
    reads = reads_in(length)
    with contextlib.suppress(ZeroDivisionError):
        guess = substituted(length, {x: 0 if x.axis is None else _HUGE for x in reads})
        if isinstance(guess, int) and 0 < guess < _HUGE // 1024 and order.at_most(length, guess):
            return guess
    return None


def stacked(
    loop: Loop, at: ir.Node, part: Tensor, axis: int, length: Dim, width: int, padding: float = 0
) -> Rows:
    """Have the loop stack a part that is computed before the node `at`."""
    if length == width:
        return Rows(loop.add_stack(part), axis, width, None)
    with loop.builder.at(at):
        part, filled = g.pad(part, {axis: (0, width - length)}, padding), g.constant(length)
        part.refine(replaced(part.shape, axis, width))
    return Rows(loop.add_stack(part), axis, width, loop.add_stack(filled))


@contextlib.contextmanager
def result_of(loop: Loop, state: State) -> Iterator[Callable[[Tensor], None]]:
    """Record nodes after the loop.

    Yields a function that takes the replacement for a state's last value.
    """
    builder, last = loop.builder, state.last.ir
    results: list[Tensor] = []
    with builder.at(loop.node):
        yield results.append
        if last.is_graph_output() and results[0].ir.producer() not in builder.nodes:
            results.append(op.Identity(results[0]))
        if builder.nodes:
            loop.node.append(builder.nodes)
        builder.nodes = []
    hand_over(last, results[-1])
    loop.keep_results([place for place, x in enumerate(loop.node.outputs) if x is not last])
