"""Makes a Loop's cost linear in its length, where each iteration would copy a tensor that it fills.

The body gives only what it writes, and that is put in place after the loop. What the body reads of
the tensor then comes from its first value, or from a small state that holds the latest rows.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir
import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Tensor, op, replaced
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering import loop_rows
from onnxscript_ops.lowering.dead_code import subgraphs
from onnxscript_ops.lowering.inequalities import Order
from onnxscript_ops.lowering.liveness import live_nodes
from onnxscript_ops.lowering.loop_joins import defer_join
from onnxscript_ops.lowering.loop_rows import Rows
from onnxscript_ops.lowering.loops import Loop, Scope, State
from onnxscript_ops.lowering.rewriting import hand_over
from onnxscript_ops.lowering.target import Lowering
from onnxscript_ops.lowering.writes import window_read_by
from onnxscript_ops.numerics.gathering import gather_slices, true_positions
from onnxscript_ops.numerics.scattering import scatter_slices
from onnxscript_ops.numerics.writing import Window, read, written

#: The most overlap among windows that are added up, since all are held until the loop ends.
_MOST_OVERLAPS = 32


class _Access(NamedTuple):
    """A write to a state, or a read of it."""

    node: ir.Node
    window: Window
    #: The start and the length, as formulas of the iteration's number. The start is not clamped,
    #: and may be negative.
    start: Dim
    length: Dim
    #: How many of the iteration's writes come before this access.
    earlier: int


def defer_writes(lowering: Lowering) -> None:
    _defer_in(lowering.graph, lowering.builder, Scope(Order(), {}))


def _defer_in(graph: ir.Graph, builder: Builder, outside: Scope) -> None:
    for node in list(graph):
        if node.op_type != "Loop":
            for arm in subgraphs(node):
                _defer_in(arm, builder, outside)
            continue
        loop = Loop(node, builder)
        inside = outside.inside(loop)
        _defer_in(loop.body, builder, inside)  # an inner loop leaves a write for this one
        tried: set[ir.Value] = set()
        # A state that takes another's place may be replaced in its turn.
        while state := next((x for x in loop.states if x.before.ir not in tried), None):
            tried.add(state.before.ir)
            if state.after.made_by("Write"):
                _Filling(loop, state, outside, inside).defer()
            elif state.after.made_by("Concat"):
                defer_join(loop, state, inside)
        _count_by_iteration(loop)


def _count_by_iteration(loop: Loop) -> None:
    """Compute each counter from the iteration's number, so that it needs no state.

    Only a loop with a trip count is changed: not every runtime numbers the iterations of another.
    """
    for counter, formula in loop.counters.items() if loop.node.inputs[0] is not None else ():
        if counter.source.dtype == torch.int64 and counter.source.ndim == 0:
            walk = loop.progression(formula)
            assert walk is not None
            with loop.builder.at(loop.body[0]):
                number = loop.builder.tensors[loop.body.inputs[0]]
                number = number if walk.stride == 1 else number * walk.stride
                number = number if walk.first == 0 else number + walk.first
            idle = counter.source.ir
            loop.builder.replace(counter.source, number)
            loop.builder.wrap(idle, torch.int64, ())


class _Filling:
    """A state that the body changes only by writes, and reads only by slices and rows."""

    def __init__(self, loop: Loop, state: State, outside: Scope, inside: Scope) -> None:
        self.loop, self.state, self.builder = loop, state, loop.builder
        self.outside, self.inside, self.order = outside, inside, inside.order
        self.writes: list[_Access] = []
        self.reads: list[_Access] = []

    def defer(self) -> None:
        if not self._has_only_accesses():
            return
        self.axis = self.writes[0].window.axis
        self.size = self.inside.formula(self.state.before.shape[self.axis])
        walks = [self.loop.progression(write.start) for write in self.writes]
        strides = {walk and walk.stride for walk in walks}
        if len(strides) > 1 or (stride := strides.pop()) is None:
            return
        self.stride = stride
        if stride == 0:
            self._carry_windows()
        elif not self._stack_writes():
            self._stack_sums()

    def _has_only_accesses(self) -> bool:
        """List the state's writes and reads.

        False unless all are along one axis, and are its only uses.
        """
        versions, before = [self.state.after], self.state.before
        while versions[0].ir is not before.ir:
            if not (operands := versions[0].made_by("Write")):
                return False
            versions.insert(0, operands[0])
        if not all(map(self.loop.is_invariant, before.shape)):
            return False
        self.live = live_nodes(self.loop.body)
        writes = [x.ir.producer() for x in versions[1:]]
        for earlier, x in enumerate(versions):
            if x.ir.is_graph_output() and x is not versions[-1]:
                return False
            for node, place in (use for use in x.ir.uses() if use.node in self.live):
                is_write = node in writes
                window = (
                    self.builder.requests[node].attributes["window"]
                    if is_write
                    else window_read_by(node, self.builder)
                )
                if window is None or place != 0 or window.step != 1:
                    return False
                sizes = map(self.inside.formula, (window.start, window.shape_in(x)[window.axis]))
                access = _Access(node, window, *sizes, earlier)  # type: ignore[call-arg, arg-type]
                (self.writes if is_write else self.reads).append(access)
        is_local = all(write.node.graph is self.loop.body for write in self.writes)
        return is_local and len({x.window.axis for x in (*self.writes, *self.reads)}) == 1

    def _carry_windows(self) -> None:
        """Carry only the written windows, if each iteration writes to the same ones."""
        loop, first = self.loop, self.state.first
        windows = list(dict.fromkeys(write.window for write in self.writes))
        bounds = [n for w in windows for n in (w.start, w.stop) if n is not None]
        if not all(map(loop.is_invariant, bounds)) or not all(map(self._cannot_fail, windows)):
            return
        accesses = [*self.writes, *self.reads]
        if not all(
            a.window == b.window or self._are_apart(a, b) for a in self.writes for b in accesses
        ):
            return
        lasts = []
        for window in windows:
            with self.builder.at(loop.node):
                start = read(first, window)
            now = before = self.builder.wrap(ir.Value(), start.dtype, start.shape)
            own = (x for x in accesses if x.window == window)
            for access in sorted(own, key=lambda x: (x.earlier, x in self.writes)):
                if access.node.op_type != "Write":
                    self._serve(access, now)
                    continue
                with self.builder.at(access.node):
                    now = g.reshape(self.builder.operands(access.node)[1], start.shape)
            lasts.append(loop.add_state(start, before, now))
        for access in (x for x in self.reads if x.window not in windows):
            access.node.replace_input_with(0, first.ir)
        with loop_rows.result_of(loop, self.state) as finish:
            for window, last in zip(windows, lasts):
                first = written(first, g.reshape(last, window.shape_in(first)), window)
            finish(first)

    def _cannot_fail(self, window: Window) -> bool:
        """Whether the window can safely be read before the loop, which may run no iteration."""
        scope, count = self.outside, self.loop.count
        row, size = scope.formula(window.start), scope.formula(self.state.first.shape[self.axis])
        if not window.is_row or (
            count is not None and scope.order.at_most(1, scope.formula(count))
        ):
            return True
        return scope.order.at_most(-size, row) and scope.order.at_most(row + 1, size)

    def _are_apart(self, a: _Access, b: _Access) -> bool:
        at_most = self.order.at_most
        return any(
            at_most(0, low.start) and at_most(low.start + low.length, high.start)
            for low, high in ((a, b), (b, a))
        )

    def _stack_writes(self) -> bool:
        """Stack the writes, if no element is written twice, so that their order does not matter."""
        widths = [loop_rows.longest(write.length, self.order) or 0 for write in self.writes]
        offsets = [write.start - self.writes[0].start for write in self.writes]
        if not all(widths) or not g.is_static(*offsets) or not self._keeps_its_sign():
            return False
        spans = sorted((start, start + width) for start, width in zip(offsets, widths))
        nexts = [*(start for start, _ in spans[1:]), spans[0][0] + abs(self.stride)]
        if any(stop > start for (_, stop), start in zip(spans, nexts)):
            return False
        ages = [self._age(access, widths[0]) for access in self.reads]
        if None in ages:
            return False
        self._keep_latest([(x, age) for x, age in zip(self.reads, ages) if age])
        for access in (x for x, age in zip(self.reads, ages) if not age):
            access.node.replace_input_with(0, self.state.first.ir)
        stacks = [
            self._stacked(write, self.builder.operands(write.node)[1], width)
            for write, width in zip(self.writes, widths)
        ]
        with loop_rows.result_of(self.loop, self.state) as finish:
            result = self.state.first
            for write, rows in zip(self.writes, stacks):
                result = self._placed(result, write, rows)
            finish(result)
        return True

    def _keeps_its_sign(self) -> bool:
        """Whether all starts have one sign.

        A negative one counts from the end, and could equal another.
        """
        at_most = self.order.at_most
        return all(at_most(0, x.start) for x in self.writes) or all(
            x.window.is_row and at_most(x.start, -1) for x in self.writes
        )

    def _age(self, access: _Access, width: Dim) -> int | None:
        """How many iterations ago the oldest row that an access reads was written, or 0."""
        at_most, (write, *others) = self.order.at_most, self.writes
        if any(access.window == x.window and access.earlier <= x.earlier for x in self.writes):
            return 0
        offset = access.start - write.start
        if others or not isinstance(offset, int) or not at_most(0, write.start):
            return None
        if at_most(0, access.start):
            is_ahead = offset >= width if self.stride > 0 else at_most(offset + access.length, 0)
            if is_ahead:
                return 0
        elif access.start != self.loop.iteration - 1 or offset != -1 or access.earlier:
            return None  # only `x[t - 1]` may begin at the other end, which is unwritten till then
        if abs(self.stride) != 1 or write.length != 1 or not isinstance(access.length, int):
            return None
        if self.stride > 0:
            return -offset if offset + access.length <= 0 < access.length else None
        is_inside = at_most(access.start + access.length, self.size)
        return offset + access.length - 1 if offset > 0 and access.length and is_inside else None

    def _keep_latest(self, reads: list[tuple[_Access, int]]) -> None:
        """Serve reads of earlier iterations' rows from a state, which holds them in their order."""
        if not reads:
            return
        (write,), axis, is_forward = self.writes, self.axis, self.stride > 0
        depth, first = max(age for _, age in reads), self.state.first
        with self.builder.at(self.loop.node):
            # The loop may run no iteration, so a Slice is taken, which cannot fail.
            edge = g.size_max(self._first_start(write) + (not is_forward), 0)
            if not is_forward:
                known = g.sliced(first, axis, edge, edge + depth)
            else:
                known = g.sliced(first, axis, edge - depth, None if edge == 0 else edge)
            start = g.pad(known, {axis: (0, depth - known.shape[axis])})
            start.refine(replaced(start.shape, axis, depth))
        before = self.builder.wrap(ir.Value(), start.dtype, start.shape)
        with self.builder.at(write.node):
            row = g.reshape(self.builder.operands(write.node)[1], replaced(start.shape, axis, 1))
            kept = [g.narrow(before, axis, int(is_forward), depth - 1)] if depth > 1 else []
            after = g.concat([*kept, row] if is_forward else [row, *kept], axis)
        for access, age in reads:
            self._serve(access, before, depth - age if is_forward else age - access.length)
        self.loop.add_state(start, before, after)

    def _stack_sums(self) -> None:
        """`x[window] += y`, where the windows overlap, as one sum for each layer of the overlap."""
        if len(self.writes) != 1 or len(self.reads) != 1 or self.stride < 0:
            return
        (write,), (access,), axis, stride = self.writes, self.reads, self.axis, self.stride
        width = loop_rows.longest(write.length, self.order)
        if access.window != write.window or write.window.is_row or not self._keeps_its_sign():
            return
        if width is None or width > _MOST_OVERLAPS * stride:
            return
        if (term := self._added_to(access.node.outputs[0], write.node)) is None:
            return
        x = self.state.first
        with self.builder.at(write.node):
            term = g.expand(term, replaced(x.shape, axis, write.length))
        nothing = -0.0 if x.is_float else 0  # +0.0 would change the sign of a zero
        rows = self._stacked(write, term, width, nothing)
        with loop_rows.result_of(self.loop, self.state) as finish:
            parts = rows.parts(x.shape)
            # An element gets the end of an earlier window before the beginning of a later one.
            for offset in reversed(range(0, width, stride)):
                layer = g.sliced(parts, axis + 1, offset, offset + stride)
                layer = g.pad(layer, {axis + 1: (0, stride - layer.shape[axis + 1])}, nothing)
                start = g.size_max(self._first_start(write), 0) + offset
                window = Window(axis, start, start + rows.iterations * stride)
                old = read(x, window)
                layer = g.narrow(g.flatten(layer, axis, axis + 1), axis, 0, old.shape[axis])
                x = written(x, old + layer, window)
            finish(x)

    def _added_to(self, old: ir.Value, write: ir.Node) -> Tensor | None:
        """The y of a write of `old + y`, if nothing else sees `old` or the sum."""
        terms: list[Tensor] = []
        while not old.is_graph_output():
            users = [use.node for use in old.uses() if use.node in self.live]
            if users == [write]:
                return terms[0] if len(terms) == 1 else None
            if len(users) != 1 or users[0].op_type not in ("Add", "Expand"):
                break
            if users[0].op_type == "Add":
                terms += [x for x in self.builder.operands(users[0]) if x.ir is not old]
            old = users[0].outputs[0]
        return None

    def _stacked(self, write: _Access, new: Tensor, width: int, padding: float = 0) -> Rows:
        length = width if self.order.equal(write.length, width) else write.length
        return loop_rows.stacked(self.loop, write.node, new, self.axis, length, width, padding)

    def _placed(self, x: Tensor, write: _Access, rows: Rows) -> Tensor:
        at_most, start, width = self.order.at_most, write.start, rows.width
        is_whole = self.order.equal(write.length, g.slice_length(self.size, start, start + width))
        if self.stride != width or not is_whole or not at_most(0, start):
            return scatter_slices(x, *self._located(write, rows), self.axis)
        # Each begins where the last has ended, and only the end of the axis cuts one short.
        block, start = rows.padded(x.shape), self._first_start(write)
        window = Window(self.axis, start, start + block.shape[self.axis])
        length = self.outside.formula(window.shape_in(x)[self.axis])
        if rows.lengths is not None:
            block = g.narrow(block, self.axis, 0, length)
        if self.outside.order.equal(length, x.shape[self.axis]):
            return block
        block = g.reshape(block, window.shape_in(x))
        return written(x, block, window)

    def _located(self, write: _Access, rows: Rows) -> tuple[Tensor, Tensor]:
        """Where along the axis the stacked elements go, and those elements."""
        starts = g.arange(rows.iterations) * self.stride + self._first_start(write)
        places = g.flatten(g.unsqueeze(starts, 1) + g.arange(rows.width))
        block = rows.padded(self.state.first.shape)
        if rows.lengths is None:
            return places, block
        kept = true_positions(rows.is_filled())
        return g.take_along(places, kept, 0), gather_slices(block, kept, self.axis)

    def _first_start(self, write: _Access) -> Dim:
        """Where a write starts in the first iteration.

        It is wrong, and unused, if there is none.
        """
        walk = self.loop.progression(write.start)
        assert walk is not None
        return walk.first

    def _serve(self, access: _Access, source: Tensor, start: Dim | None = None) -> None:
        """Have a read give `source`, or its rows from `start` on."""
        old = self.builder.tensors[access.node.outputs[0]]
        with self.builder.at(access.node):
            new = source if start is None else g.narrow(source, self.axis, start, access.length)
            new = g.squeeze(new, self.axis) if new.ndim > old.ndim else new
            new = op.Identity(new) if old.ir.is_graph_output() else new
        hand_over(old.ir, new)
