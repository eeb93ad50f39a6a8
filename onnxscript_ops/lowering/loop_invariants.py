"""Leaves in a Loop's body only what changes from one iteration to the next, and is needed."""

from __future__ import annotations

import onnx_ir as ir
import torch

from onnxscript_ops.graph import Tensor, cond, full, is_static
from onnxscript_ops.graph.builder import RANDOM_OPS, RESHAPES, Builder
from onnxscript_ops.graph.inference import BROADCASTING
from onnxscript_ops.lowering.dead_code import is_check, is_used, remove_from, with_inner_nodes
from onnxscript_ops.lowering.liveness import has_check, live_nodes, values_read
from onnxscript_ops.lowering.loops import Loop, loops_in
from onnxscript_ops.lowering.target import Lowering

#: Operators that cannot fail on operands of the right types and ranks.
_TOTAL = frozenset("Cast Shape Transpose Unsqueeze".split())
#: Operators that are never hoisted. A runtime fuses the last two with their neighbours, if they are
#: in one graph.
_STAYING = RANDOM_OPS | {"Identity", "DequantizeLinear", "QuantizeLinear"}


def tighten_loops(lowering: Lowering) -> None:
    if not any(node.op_type == "Loop" for node in lowering.graph.all_nodes()):
        return
    builder = lowering.builder
    # A state is idle only once the nodes that follow its loop, inner or outer, have been dropped.
    is_shrinking = True
    while is_shrinking:
        remove_from(lowering.graph)
        is_shrinking = sum(map(_drop_idle_results, loops_in(lowering.graph, builder))) > 0
    for loop in loops_in(lowering.graph, builder):
        _skip_round_trips(loop)
        _hoist(loop, lowering)


def _drop_idle_results(loop: Loop) -> bool:
    """Drop a loop's results that neither its users nor its body need. Returns whether any went."""
    node, body = loop.node, loop.body
    befores = list(body.inputs[2:])
    kept = {place for place, value in enumerate(node.outputs) if is_used(value)}
    while True:
        live = live_nodes(body, [body.outputs[0], *(body.outputs[1 + place] for place in kept)])
        needed = {place for place, x in enumerate(befores) if live.intersection(x.consumers())}
        if needed <= kept:
            break
        kept |= needed
    if not kept or len(kept) == len(node.outputs):  # a Loop must have a result
        return False
    loop.keep_results(sorted(kept))
    remove_from(body)
    return True


def _skip_round_trips(loop: Loop) -> None:
    """Bypass the reshaping of a counter into a vector, for sizes, and back into a scalar."""
    builder = loop.builder
    for node in (node for node in loop.body if node.op_type == "Squeeze"):
        result = builder.tensors[node.outputs[0]]
        source = builder.operands(node)[0].made_by("Reshape")
        if source and not result.ir.is_graph_output():
            if all(x.has_shape and x.ndim == 0 for x in (source[0], result)):
                builder.replace(result, source[0])
    remove_from(loop.body)


def _hoist(loop: Loop, lowering: Lowering) -> None:
    builder, body, graph = loop.builder, loop.body, loop.node.graph
    assert graph is not None
    runs = builder.operands(loop.node)[0] is None or (
        isinstance(loop.count, int) and loop.count > 0
    )
    runs = runs and builder.operands(loop.node)[1].literal is True
    doubtful: list[ir.Node] = []
    for node in _invariant(body, builder):
        waits = any(x.producer() in doubtful for x in values_read(node))
        if runs or (not waits and _cannot_fail(node, builder)):
            body.remove(node)
            graph.insert_before(loop.node, node)
        else:
            doubtful.append(node)
    if not all(_is_trivial(node, builder) for node in doubtful):
        _hoist_under_a_condition(loop, doubtful)


def _invariant(body: ir.Graph, builder: Builder) -> list[ir.Node]:
    """The body's invariant nodes, in order.

    Those of constants alone stay for folding, unless another needs them.
    """
    fixed: dict[ir.Node, bool] = {}
    for node in body:
        if any(x.op_type in _STAYING - {"Identity"} or x.domain for x in with_inner_nodes([node])):
            continue
        values = list(values_read(node))
        # A check goes along with the nodes that wait for it.
        is_pinned = has_check(node) and not (is_check(node) and node.outputs[0].uses())
        if node.op_type in _STAYING or is_pinned or any(x.is_graph_output() for x in node.outputs):
            continue
        if all(x.graph is not body or x.producer() in fixed for x in values):
            fixed[node] = all(x.const_value is not None or fixed.get(x.producer()) for x in values)  # type: ignore[arg-type]
    moved: set[ir.Node] = set()
    for node, is_stored in reversed(fixed.items()):
        if not is_stored or node in moved:
            moved.update([node], (x.producer() for x in values_read(node)))  # type: ignore[misc]
    return [node for node in fixed if node in moved]


def _cannot_fail(node: ir.Node, builder: Builder) -> bool:
    if node.op_type in _TOTAL:
        return True
    if node not in builder.requests:
        return False
    operands: list[Tensor] = [x for x in builder.operands(node) if x is not None]
    result = builder.tensors[node.outputs[0]]
    if not all(x.has_shape for x in (*operands, result)):
        return False
    if node.op_type in RESHAPES:
        return operands[0].numel == result.numel
    if node.op_type == "Slice":
        return all(x.value is not None for x in operands[4:])
    if node.op_type == "Concat":
        return result.ndim == 1
    if node.op_type == "MatMul":
        a, b = operands
        return b.ndim == 2 and a.shape[-1] == b.shape[0]
    if node.op_type in ("Div", "Mod") and not result.is_float:
        if operands[1].value is None or not (operands[1].value > 0).all():
            return False
    sizes = (zip(x.shape[::-1], result.shape[::-1]) for x in operands)
    return node.op_type in BROADCASTING and all(m in (1, n) for pairs in sizes for m, n in pairs)


def _is_trivial(node: ir.Node, builder: Builder) -> bool:
    """Whether a node costs too little to be worth an If."""
    result = builder.tensors[node.outputs[0]]
    is_small = result.has_shape and is_static(*result.shape) and result.numel <= 16
    return node.op_type in RESHAPES or (is_small and result.dtype in (torch.int64, torch.bool))


def _hoist_under_a_condition(loop: Loop, nodes: list[ir.Node]) -> None:
    """Hoist nodes that could fail, under an If that holds only if the body runs."""
    builder, moved = loop.builder, set(with_inner_nodes(nodes))
    values = (x for node in nodes for x in node.outputs)
    uses = {x: [use for use in x.uses() if use.node not in moved] for x in values}
    given = [builder.tensors[x] for x, others in uses.items() if others]
    if not all(x.has_shape and x.dtype != torch.bfloat16 for x in given):
        return

    def computed() -> list[Tensor]:
        loop.body.remove(nodes)
        builder.nodes += nodes
        return given

    def unused() -> list[Tensor]:
        return [full([n if is_static(n) else 0 for n in x.shape], 0, x.dtype) for x in given]

    with builder.at(loop.node):
        count, start = builder.operands(loop.node)[:2]
        runs = start if count is None else count > 0 if start.literal else start & (count > 0)
        if runs.value is not None:
            return
        results = cond(runs, computed, unused)
    for old, new in zip(given, results):
        for node, place in uses[old.ir]:
            node.replace_input_with(place, new.ir)
