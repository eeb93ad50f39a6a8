"""`x = cat([x, y])` in a Loop, as a stack of the y that is joined once."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Tensor, replaced
from onnxscript_ops.graph.size import Read, of, only_atom, substituted
from onnxscript_ops.lowering import loop_rows
from onnxscript_ops.lowering.liveness import live_nodes
from onnxscript_ops.lowering.loops import Loop, Scope, State
from onnxscript_ops.lowering.writes import window_read_by
from onnxscript_ops.numerics.gathering import gather_slices, true_positions


def defer_join(loop: Loop, state: State, inside: Scope) -> None:
    """Move a state's Concat after the loop, if the body reads only its length and last rows."""
    builder, join, first = loop.builder, state.after.ir.producer(), state.first
    assert join is not None
    (_, *parts), axis = builder.operands(join), state.after.attribute("axis") % first.ndim
    total, depths = only_atom(state.before.shape[axis]), _tail_reads(loop, state, axis)
    if depths is None or not isinstance(total, Read) or total.source.ir is not state.before.ir:
        return
    shape: Sequence[Dim] = first.shape
    if not all(map(loop.is_invariant, replaced(state.before.shape, axis))):
        # A list that starts empty learns its other sizes from its first item.
        shape = replaced([inside.formula(size) for size in parts[0].shape], axis, 0)
        if depths or first.shape[axis] != 0 or not all(map(loop.is_invariant, shape)):
            return
    length = inside.formula(sum(part.shape[axis] for part in parts))
    if (width := loop_rows.longest(length, inside.order)) is None:
        return
    # By induction: if each part so far has had the full width, so has this one.
    so_far = inside.formula(first.shape[axis]) + width * loop.iteration
    is_even = inside.order.equal(substituted(length, {total: so_far}), width)

    with builder.at(join):
        part = g.concat(parts, axis)
    added = width if is_even else of(Read(builder.fresh_name("d"), part, axis))
    if depths:
        _keep_tail(loop, state, part, axis, max(depths.values()), list(depths))
    rows = loop_rows.stacked(loop, join, part, axis, added, width)
    counted = _counted(loop, state, join, axis, added)
    with loop_rows.result_of(loop, state) as finish:
        block = rows.padded(shape)
        if rows.lengths is not None:
            block = gather_slices(block, true_positions(rows.is_filled()), axis)
        finish(g.concat([first, block], axis))
    _leave_shape(loop, state.before, replaced(shape, axis, g.item(counted, is_count=True)))


def _tail_reads(loop: Loop, state: State, axis: int) -> dict[ir.Node, int] | None:
    """How far back each reader of the state's elements looks. None if one may look anywhere."""
    join, before = state.after.ir.producer(), state.before
    assert join is not None
    head, *parts = loop.builder.operands(join)
    reshaped = head.made_by("Reshape") if state.first.shape[axis] == 0 else None
    source = reshaped[0] if reshaped and head.shape[axis] == before.shape[axis] else head
    if source.ir is not before.ir or head.ir.is_graph_output() or not parts:
        return None
    if any(part.ir is x.ir for part in parts for x in (head, before)):
        return None
    users = {node for x in (before, head, state.after) for node in x.ir.consumers()}
    depths = {}
    for node in users & live_nodes(loop.body) - {join, head.ir.producer()}:
        if node.op_type == "Shape" and node.inputs[0] is before.ir:
            if [node.attributes.get_int(name) for name in ("start", "end")] != [axis, axis + 1]:
                return None
        elif (depth := _rows_from_end(node, axis, loop)) is None or head is not source:
            return None
        else:
            depths[node] = depth
    return depths


def _leave_shape(loop: Loop, dropped: Tensor, shape: Sequence[Dim]) -> None:
    """Replace a dropped state by a tensor without elements, which still gives its sizes."""
    builder, value = loop.builder, dropped.ir
    with builder.at(loop.body[0]):
        hollow = g.full([*shape, 0], 0, torch.int64)
    dead = [use for use in value.uses() if use.node.op_type != "Shape"]
    builder.replace(dropped, hollow)
    builder.wrap(value, dropped.dtype, dropped.shape)
    for node, place in dead:
        node.replace_input_with(place, value)


def _rows_from_end(node: ir.Node, axis: int, loop: Loop) -> int | None:
    """How far back a node reads along the axis, if it counts from the end."""
    window = window_read_by(node, loop.builder)
    if window is None or window.axis != axis or not isinstance(window.start, int):
        return None
    stop = window.stop
    ends_back = stop is None or (isinstance(stop, int) and not 0 <= stop < 1 << 62)
    return -window.start if window.start < 0 and ends_back else None


def _keep_tail(
    loop: Loop, state: State, part: Tensor, axis: int, depth: int, reads: list[ir.Node]
) -> None:
    """Serve the reads from a state that holds only the last rows."""
    builder, join = loop.builder, state.after.ir.producer()
    assert join is not None
    with builder.at(loop.node):
        first = g.sliced(state.first, axis, -depth)
    before = builder.wrap(ir.Value(), first.dtype, replaced(first.shape, axis, None))
    with builder.at(join):
        longer = g.concat([before, part], axis)
        after = g.sliced(longer, axis, -depth)
    for node in reads:
        node.replace_input_with(0, (longer if node.inputs[0] is state.after.ir else before).ir)
    last = loop.add_state(first, before, after)
    last.shape = replaced(first.shape, axis, None)


def _counted(loop: Loop, state: State, join: ir.Node, axis: int, added: Dim) -> Tensor:
    """A new state, which holds the length that the old one would have."""
    builder = loop.builder
    with builder.at(loop.node):
        first = g.constant(state.first.shape[axis], torch.int64)
    before = builder.wrap(ir.Value(), torch.int64, ())
    with builder.at(join):
        after = before + added
    loop.add_state(first, before, after)
    return before
