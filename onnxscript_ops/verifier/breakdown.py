"""The baseline of a comparison crashes or hangs itself: find the node, with no values to go by."""

from __future__ import annotations

import bisect

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.diagnosis import Settings, describe_inputs, make_culprit
from onnxscript_ops.verifier.difference import Difference
from onnxscript_ops.verifier.localization.blame import Verdict
from onnxscript_ops.verifier.localization.probe import Probe
from onnxscript_ops.verifier.localization.search import Fault
from onnxscript_ops.verifier.references.provenance import Origin
from onnxscript_ops.verifier.references.reference import RuntimeReference
from onnxscript_ops.verifier.reporting.findings import Run
from onnxscript_ops.verifier.reporting.report import Report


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

    # Exposing values can cure it. Then no beginning breaks down, and all the nodes are listed.
    length = bisect.bisect_left(range(len(order) + 1), True, key=breaks_down)
    sound = length - 1 if length <= len(order) else 0
    before = beginning(sound)
    if sound == 0:
        before.values = feeds
    piece, origin = graph.cone(reference.outputs), Origin("the whole model")
    if length <= len(order):
        piece = graph.cone(
            [name for name in graph.nodes[order[sound]].output if name], before.values
        )
        origin = reference.origin(order[sound])
    probe = Probe(before, runtime, settings.tolerance, settings.threads)
    difference, inputs = Difference.of_failure(failure), describe_inputs(feeds)
    evidence = f"It breaks down on {reference.name}, where all that comes before it runs."
    way_out = "Send the runtime's maintainers a reproducer."
    if isinstance(failure, runtimes.HangError):
        way_out = "If the node is only slow, raise the timeout. " + way_out
    fault = Fault((piece,), piece, difference, origin)
    verdict = Verdict("kernel", evidence, piece, probe)
    report.ok, report.reference = False, reference.name
    report.runs = [Run(inputs, dict.fromkeys(reference.outputs, difference))]
    report.culprits = [make_culprit(probe, fault, "kernel", inputs, evidence, way_out, verdict, [])]
    report.notes.append("The baseline gave no result, so no values were compared.")
