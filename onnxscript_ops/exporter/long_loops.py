"""Decides whether the long loops that a capture has kept serve as well as unrolled ones would."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from torch.export import ExportedProgram

from onnxscript_ops import targets
from onnxscript_ops.capture.control_flow.long_loops import LONG
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.errors import ExportError
from onnxscript_ops.graph import checks
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.size import of, reads_in
from onnxscript_ops.importer import scripts
from onnxscript_ops.lowering import Lowering, Target, lower
from onnxscript_ops.lowering.inequalities import typical
from onnxscript_ops.lowering.liveness import has_check, live_nodes, values_read
from onnxscript_ops.lowering.loops import Loop, loops_in
from onnxscript_ops.translation import walk

#: To copy so many elements takes about as long as an iteration's other work.
_FEW_ELEMENTS = 1 << 14


def judge_of_loops(
    target: Target, like: Builder, table: Mapping[Any, Callable[..., Any]]
) -> Callable[[ExportedProgram], bool] | None:
    """A function that tells by a trial whether a program's long loops may stay.

    It is None if the target or the options rule them all out.
    """
    if target.name not in targets.QUICK_AT_LOOPS or not like.optimize:
        return None

    def may_stay(program: ExportedProgram) -> bool:
        builder = Builder(like.opset, assume_finite=like.assume_finite)
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = walk.translate(program, builder, table, just_captured=True).model.graph
                Lowering(target, builder, graph).run(*targets.LINEARIZE_LOOPS)
                with scripts.recording(builder):
                    loops = [x for x in loops_in(graph, builder) if _is_long(x)]
                    is_slower = any(map(_is_slower, loops))
                lower(graph, builder, target)
        except ExportError:
            return False  # an operator may need a size that only unrolling makes constant
        causes = (node.metadata_props.get(checks.CAUSE) for node in graph.all_nodes())
        return not is_slower and Kind.ASSUMED not in causes and not _loses_sizes(graph)

    return may_stay


def _is_long(loop: Loop) -> bool:
    return isinstance(loop.count, int) and loop.count >= LONG // 2


def _is_slower(loop: Loop) -> bool:
    if has_check(loop.node):  # most checks are settled at export if it is unrolled
        return True
    return _copies_much(loop) or _counts_sizes(loop) or not _needs_inputs(loop)


def _counts_sizes(loop: Loop) -> bool:
    """Whether a shape depends on a counter. Unrolling would make it static, which is quicker."""
    tensors = (loop.builder.tensors[x] for node in live_nodes(loop.body) for x in node.outputs)
    reads = {read for x in tensors if x.has_shape for size in x.shape for read in reads_in(size)}
    return any(read.axis is None and not loop.is_invariant(of(read)) for read in reads)


def _copies_much(loop: Loop) -> bool:
    """Whether a write still copies a large state. Unrolled, its pieces would be joined once."""
    shapes = {x.before.shape for x in loop.states if typical(x.before.numel) > _FEW_ELEMENTS}
    writes = (node for node in live_nodes(loop.body) if node.op_type == "Write")
    return any(loop.builder.tensors[node.outputs[0]].shape in shapes for node in writes)


def _needs_inputs(loop: Loop) -> bool:
    """Whether the loop depends on a graph input. If not, unrolling lets it be folded."""
    seen, pending = set(), list(values_read(loop.node))
    while pending:
        value = pending.pop()
        if value.is_graph_input():
            return True
        if (node := value.producer()) is not None and node not in seen:
            seen.add(node)
            pending += values_read(node)
    return False


def _loses_sizes(graph: ir.Graph) -> bool:
    """Whether a graph of static inputs has an output whose size is not."""

    def are_static(values: Any) -> bool:
        return all(x.shape is not None and x.shape.is_static() for x in values)

    return are_static(graph.inputs) and not are_static(graph.outputs)
