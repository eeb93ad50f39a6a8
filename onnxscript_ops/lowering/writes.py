"""Makes many writes into one tensor cost about one pass over it.

The tensor stays a patchwork of what was written, and slices of it are patchworks too. One is joined
only where something else reads it. A write whose place cannot be proved is left as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxscript_ops.graph import Dim, Tensor, replaced
from onnxscript_ops.graph.builder import RESHAPES, Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.graph.size import reads_in
from onnxscript_ops.graph.slicing import clamped, from_start
from onnxscript_ops.lowering.inequalities import Order
from onnxscript_ops.lowering.joining import joined
from onnxscript_ops.lowering.liveness import live_nodes
from onnxscript_ops.lowering.patchwork import Patchwork, Pieced, Unproven
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering
from onnxscript_ops.numerics.writing import Window

_VIEWS = frozenset(("Column", "Expand", "Gather", "Slice", *RESHAPES))
#: A patchwork with more pieces is joined, so that the time of the pass stays linear in the graph.
_MOST_PIECES = 400


def join_writes(lowering: Lowering) -> None:
    writes = [node for node in lowering.graph.all_nodes() if node.op_type == "Write"]
    if len(writes) < 2:
        return
    builder, live, order = lowering.builder, live_nodes(lowering.graph), Order()
    plans: dict[ir.Node, Pieced] = {}
    for graph in dict.fromkeys(node.graph for node in writes):
        assert graph is not None
        plans |= _Planner(graph, builder, live, order).plans()

    def rule(node: ir.Node, request: Request) -> Tensor | None:
        with contextlib.suppress(Unproven):
            if node in plans:
                return joined(plans[node], builder.tensors[node.outputs[0]].dtype)
        return None

    if plans:
        rewrite(lowering.graph, builder, rule)


def window_read_by(node: ir.Node, builder: Builder) -> Window | None:
    """The slice or the row of its first operand that a node gives, if that is what it does."""
    request = builder.request_of(node) if node.op_type in ("Column", "Gather", "Slice") else None
    if request is None or request.tolerant:
        return None
    x, *others = builder.operands(node)
    known = [None if y is None else y.entries for y in others]
    if not x.has_shape or any(y is not None and len(n or ()) != 1 for y, n in zip(others, known)):
        return None
    numbers: list[Any] = [None if entries is None else entries[0] for entries in known]
    if node.op_type == "Column":
        return Window.row(x.ndim - 1, request.attributes["index"])
    if node.op_type == "Gather":
        axis = request.attributes.get("axis", 0) % x.ndim
        return Window.row(axis, numbers[0]) if others[0].ndim == 0 else None
    numbers += [None, None]
    start, stop, axis, step = numbers[:4]
    step = 1 if step is None else step
    if not (isinstance(axis, int) and isinstance(step, int) and step > 0):
        return None
    return Window(axis % x.ndim, start, stop, step)


class _Planner:
    """Finds the patchworks of one graph, without changing it."""

    def __init__(self, graph: ir.Graph, builder: Builder, live: set[ir.Node], order: Order) -> None:
        self.graph, self.builder, self.live, self.order = graph, builder, live, order
        #: The results of writes, and the views of those.
        self.pieced: dict[ir.Value, Pieced] = {}
        #: The values in `pieced` that must be joined. Later nodes take them as they are.
        self.needed: set[ir.Value] = set()

    def plans(self) -> dict[ir.Node, Pieced]:
        for node in (node for node in self.graph if node in self.live):
            is_view = node.op_type in _VIEWS and self._is_lazy(node.inputs[0])
            if node.op_type == "Write" or is_view:
                try:
                    self._note(node, self._written(node) if not is_view else self._viewed(node))
                except Unproven:
                    self.needed.update(x for x in node.inputs if x in self.pieced)
        nodes = {x: x.producer() for x in self.pieced if x in self.needed}
        return {node: self.pieced[x] for x, node in nodes.items() if node is not None}

    def _note(self, node: ir.Node, pieced: Pieced) -> None:
        result = node.outputs[0]
        is_needed = self._is_read(result) or len(pieced.pieces) > _MOST_PIECES
        if is_needed and node.op_type == "Write" and self._is_quick_as_it_is(node):
            raise Unproven
        self.pieced[result] = pieced
        self.needed.update([result] * is_needed)

    def _is_lazy(self, value: ir.Value | None) -> bool:
        return value in self.pieced and value not in self.needed

    def _is_read(self, value: ir.Value) -> bool:
        """Whether anything but a write or a view needs the value."""
        uses = (use for use in value.uses() if use.node in self.live)
        return value.is_graph_output() or not all(
            user.graph is self.graph
            and (place < 2 if user.op_type == "Write" else place == 0 and self._is_view(user))
            for user, place in uses
        )

    def _is_view(self, node: ir.Node) -> bool:
        if node.op_type not in _VIEWS or node not in self.builder.requests:
            return False
        x, y = self.builder.operands(node)[0], self.builder.tensors[node.outputs[0]]
        if not (x.has_shape and y.has_shape) or _tells_a_size(y):
            return False
        if node.op_type in RESHAPES:
            return [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]
        return node.op_type == "Expand" or window_read_by(node, self.builder) is not None

    def _is_quick_as_it_is(self, write: ir.Node) -> bool:
        """Whether a write is best left as a scatter, which copies once and not twice."""
        x, window = (
            self.builder.operands(write)[0],
            self.builder.requests[write].attributes["window"],
        )
        is_finished = not self._is_lazy(x.ir) and not x.made_by("Expand")
        return is_finished and (window.is_row or window.step != 1)

    def _operand(self, x: Tensor) -> Pieced:
        if self._is_lazy(x.ir):
            return self.pieced[x.ir]
        node = x.ir.producer()
        if node is not None and x.ir not in self.pieced and self._is_view(node):
            if node.op_type == "Expand" or (node.graph is self.graph and not self._is_read(x.ir)):
                with contextlib.suppress(Unproven):
                    return self._viewed(node)
        return Patchwork.of(x, self.order)

    def _written(self, node: ir.Node) -> Pieced:
        x, new, *_ = self.builder.operands(node)
        window = self.builder.requests[node].attributes["window"]
        if not isinstance(window.step, int) or window.step < 1:
            raise Unproven
        start = self._start(window, x)
        return self._operand(x).put(window.axis, start, self._operand(new), window.step)

    def _viewed(self, node: ir.Node) -> Pieced:
        if not self._is_view(node):
            raise Unproven
        x, y = self.builder.operands(node)[0], self.builder.tensors[node.outputs[0]]
        source, shape = self._operand(x), [self.order.simplified(size) for size in y.shape]
        if node.op_type == "Expand":
            return source.rearranged(shape, self._broadcast_axes(source.shape, shape))
        if node.op_type in RESHAPES:
            kept = (axis for axis, size in enumerate(x.shape) if size != 1)
            return source.rearranged(shape, [None if n == 1 else next(kept) for n in y.shape])
        window = window_read_by(node, self.builder)
        assert window is not None and isinstance(window.step, int)
        axis, start = window.axis, self._start(window, x)
        if window.is_row:
            return source.cut(axis, start, 1).rearranged(shape, replaced(range(x.ndim), axis))
        return source.cut(axis, start, shape[axis], window.step)

    def _broadcast_axes(self, before: Sequence[Dim], after: Sequence[Dim]) -> list[int | None]:
        axes: list[int | None] = [None] * (len(after) - len(before))
        for axis, (old, new) in enumerate(zip(before, after[len(axes) :])):
            if old != 1 and not self.order.equal(old, new):
                raise Unproven
            axes.append(None if old == 1 else axis)
        return axes

    def _start(self, window: Window, x: Tensor) -> Dim:
        start, size = window.start, x.shape[window.axis]
        if window.step != 1 and isinstance(start, int) and start >= 0:
            return start  # it names the phase, even where the axis is shorter
        return self.order.simplified((from_start if window.is_row else clamped)(start, size))


def _tells_a_size(x: Tensor) -> bool:
    """Whether one of its sizes is known only by reading its shape."""
    return any(read.source.ir is x.ir for size in x.shape for read in reads_in(size))
