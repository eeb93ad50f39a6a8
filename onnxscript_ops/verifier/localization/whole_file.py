"""The file disagrees, although its nodes agree in every graph that we cut from it.

Such a graph lacks the file's declared shapes and whatever no output needs, so the cause is there.
"""

from __future__ import annotations

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import Difference, describe, worst
from onnxscript_ops.verifier.localization.blame import Verdict
from onnxscript_ops.verifier.localization.probe import Outcome, Probe
from onnxscript_ops.verifier.localization.search import Fault
from onnxscript_ops.verifier.references.provenance import Origin


def faults(probe: Probe, differences: list[Difference]) -> list[Fault]:
    """The faults that show only in the whole file. `differences` are those of its outputs."""
    whole = probe.graph.cone(probe.reference.outputs)
    difference = probe.fault(whole, differences)
    if difference is None:
        return []
    if not any(_misdeclared(probe, name) for name in whole.inputs):
        for step in probe.steps:
            if step.nodes and any(_misdeclared(probe, name) for name in step.outputs):
                origin = probe.reference.origin(step.nodes[-1])
                return [Fault((step,), step, difference, origin, whole_file=True)]
    return [Fault((), whole, difference, Origin("the whole model"), whole_file=True)]


def assign(fault: Fault, probe: Probe) -> tuple[Verdict, str]:
    """The verdict and the advice."""
    whole = probe.graph.cone(probe.reference.outputs)
    names = fault.piece.outputs if fault.steps else whole.inputs
    if evidence := next(filter(None, (_misdeclared(probe, name) for name in names)), ""):
        way_out = "Correct or remove the shapes that the file declares, or export it anew."
        return Verdict("translation", evidence, whole, probe, whole_file=True), way_out
    unused = [name for name in probe.graph.inputs if name not in whole.inputs]
    evidence = "Its nodes agree in a graph without unused parts and declared shapes."
    difference = worst(probe.differences(whole, _unoptimized(probe)))
    if difference.agrees:
        whose, evidence = "optimizer", evidence + " It is right with the graph optimizer off."
    else:
        refused = difference.symptom in ("load", "run")
        whose = "translation" if refused and not unused else "kernel"
    way_out = "Check the shapes that the file declares, and its nodes that no output needs."
    if unused:
        way_out = f"Remove the inputs that nothing reads: {', '.join(unused)}."
    return Verdict(whose, evidence, whole, probe, whole_file=True), way_out


def _unoptimized(probe: Probe) -> Outcome:
    try:
        session = probe.runtime.load(probe.graph.path, optimize=False, threads=probe.threads)
        return session.run(probe.reference.feeds)
    except runtimes.RuntimeFailure as failure:
        return failure


def _misdeclared(probe: Probe, name: str) -> str:
    """How the file's declared shape of a value is wrong, if it is. Optimizers trust such shapes."""
    value = probe.reference.values[name]
    declared = probe.graph.declared.get(name)
    for axis, (dim, size) in enumerate(
        zip(declared.tensor_type.shape.dim if declared else (), value.shape)
    ):
        if dim.HasField("dim_value") and 0 <= dim.dim_value != size:
            actual = describe(value)
            return f"The file fixes axis {axis} of {name} at {dim.dim_value}, and it is {actual}."
    return ""
