"""The baseline of a comparison crashes or hangs itself: find the node, with no values to go by."""

from __future__ import annotations

import bisect

from onnxscript_ops import runtimes
from onnxscript_ops.verify.blame import Verdict
from onnxscript_ops.verify.difference import Difference
from onnxscript_ops.verify.graph import Piece
from onnxscript_ops.verify.inquiry import Settings, describe_inputs, make_culprit
from onnxscript_ops.verify.probe import Probe
from onnxscript_ops.verify.reference import RuntimeReference
from onnxscript_ops.verify.report import Report, Run
from onnxscript_ops.verify.search import Fault


def locate(
    reference: RuntimeReference,
    failure: runtimes.RuntimeFailure,
    settings: Settings,
    report: Report,
) -> None:
    """Halve the graph to the shortest beginning that breaks down. Its last node is at fault."""
    graph, runtime, feeds = reference.graph, reference.runtime, reference.feeds
    order = graph.cone(reference.outputs).nodes

    def beginning(length: int) -> RuntimeReference:
        names = [name for index in order[:length] for name in graph.nodes[index].output]
        piece = graph.cone([name for name in names if name and graph.is_tensor(name)])
        return RuntimeReference(graph, runtime, piece, feeds)

    def breaks_down(length: int) -> bool:
        try:
            return length > 0 and not beginning(length).values
        except runtimes.RuntimeFailure:
            return True

    sound = bisect.bisect_left(range(len(order)), True, key=breaks_down) - 1
    before = beginning(sound)
    if sound == 0:
        before.values = feeds
    last = graph.nodes[order[sound]]
    piece: Piece = graph.cone([name for name in last.output if name], before.values)
    probe = Probe(before, runtime, settings.tolerance, settings.threads)
    difference, inputs = Difference.of_failure(failure), describe_inputs(feeds)
    evidence = f"The nodes before it run on {reference.name}."
    way_out = "Send the runtime's maintainers a reproducer."
    if isinstance(failure, runtimes.HangError):
        way_out = "If the node is only slow, raise the timeout. " + way_out
    fault = Fault((piece,), piece, difference, reference.origin(order[sound]))
    verdict = Verdict("kernel", evidence, piece, probe)
    report.ok, report.reference = False, reference.name
    report.runs = [Run(inputs, dict.fromkeys(reference.outputs, difference))]
    report.culprits = [make_culprit(probe, fault, "kernel", inputs, evidence, way_out, verdict, [])]
    report.notes.append("The baseline gave no result, so no values were compared.")
