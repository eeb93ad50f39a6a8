"""Runs a target's passes, and says what it cannot run and which setting would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxscript_ops.errors import ExportError, Unavailable, Unsupported
from onnxscript_ops.graph import op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.graph.scope import Scope
from onnxscript_ops.importer import scripts
from onnxscript_ops.lowering.dead_code import remove_dead_nodes
from onnxscript_ops.lowering.legalization import legalize
from onnxscript_ops.lowering.target import Lowering, Target
from onnxscript_ops.origin import UNKNOWN_SOURCE


def lower(
    graph: ir.Graph, builder: Builder, target: Target, *, weights_are_fixed: bool = True
) -> Lowering:
    """Take a translated graph through the target's passes, in place, or raise ExportError."""
    lowering = Lowering(target, builder, graph, weights_are_fixed)
    lowering.run(*target.passes)
    if unsupported := _unsupported(lowering):
        raise ExportError.listing(unsupported)
    for domain, version in builder.domains.items():
        graph.opset_imports.setdefault(domain, version)
    return lowering


@contextlib.contextmanager
def listing_all_refusals(builder: Builder, target: Target) -> Iterator[None]:
    """If translation refuses some calls, add those that lowering would have refused next."""
    try:
        yield
    except ExportError as error:
        if not error.unsupported:
            raise
        results = [x for n in builder.nodes if "fx_outputs" in n.metadata_props for x in n.outputs]
        lowering = Lowering(target, builder, ir.Graph([], results, nodes=builder.nodes))
        lowering.run(legalize, remove_dead_nodes)
        raise ExportError.listing(
            [*error.unsupported, *_unsupported(lowering)]
        ) from error.__cause__


def _still_refused(lowering: Lowering) -> list[ir.Node]:
    nodes = lowering.graph.all_nodes() if lowering.refused else ()
    return [node for node in nodes if node in lowering.refused]


def _unsupported(lowering: Lowering) -> list[Unsupported]:
    calls: dict[tuple[str | None, ...], list[ir.Node]] = {}
    for node in _still_refused(lowering):
        calls.setdefault(tuple(map(node.metadata_props.get, ("fx_node", "aten_op"))), []).append(
            node
        )
    found: dict[tuple[str, str], Unsupported] = {}
    for nodes in calls.values():
        origin, refusal = nodes[0].metadata_props, lowering.refused[nodes[0]][0]
        name, reason = origin.get("aten_op", nodes[0].op_type), str(refusal)
        if (name, reason) in found:
            found[name, reason].count += 1
            continue
        way_out = refusal.way_out
        if isinstance(refusal, Unavailable):
            causes = list(filter(None, (lowering.refused[node][1] for node in nodes)))
            way_out = _setting_that_works(lowering, causes) or way_out
        source = origin.get("source") or UNKNOWN_SOURCE
        found[name, reason] = Unsupported(name, reason, way_out, source)
    return list(found.values())


def _setting_that_works(lowering: Lowering, requests: Sequence[Request]) -> str:
    """Find the lowest opset, or else the target, that can serve the requests, by trying."""
    builder, target = lowering.builder, lowering.target
    later = range(builder.opset + 1, target.newest_opset + 1) if requests else ()
    trials = [(f"pass opset_version={number} or higher", number, target) for number in later]
    trials.append(
        ("pass target='onnx', for a runtime that has it", builder.opset, target.standard())
    )
    saved = builder.opset, builder.optimize
    builder.optimize = False  # what computed the requests' inputs is no longer there to look at
    try:
        for advice, builder.opset, candidate in trials:
            if _serves(candidate, builder, requests):
                return advice
        return ""
    finally:
        builder.opset, builder.optimize = saved


def _serves(target: Target, builder: Builder, requests: Sequence[Request]) -> bool:
    with scripts.recording(builder), builder.subgraph() as nodes:
        builder.scope = Scope()
        results = [op.Identity(builder.record(request)[0]).ir for request in requests]
    trial = Lowering(target, builder, ir.Graph([], results, nodes=nodes))
    trial.run(legalize, remove_dead_nodes)
    return not _still_refused(trial)
