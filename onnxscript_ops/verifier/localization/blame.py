"""Whose fault a disagreeing piece is, by experiment."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import onnx
import tqdm

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import worst
from onnxscript_ops.verifier.localization.probe import Probe
from onnxscript_ops.verifier.localization.search import Fault, Search
from onnxscript_ops.verifier.onnx_graph.graph import Piece
from onnxscript_ops.verifier.onnx_graph.instrument import instrument
from onnxscript_ops.verifier.references.reference import RuntimeReference

_WITNESS_SECONDS = 30  # onnx.reference pools an image in Python loops


@dataclasses.dataclass(frozen=True)
class Verdict:
    blame: str  # translation, kernel, optimizer
    evidence: str
    piece: Piece  # the fault's own, or fewer of its nodes
    probe: Probe  # in which `piece` disagrees
    witness: runtimes.Runtime | None = None  # gets it right, unoptimized
    whole_file: bool = False  # it takes the file as it is, not just the piece


class Witnesses(contextlib.ExitStack):
    """Other runtimes to ask, each started when it is first needed."""

    def __init__(self, accused: runtimes.Runtime) -> None:
        super().__init__()
        self._accused = accused.platform

    def __iter__(self) -> Iterator[runtimes.Runtime]:
        is_local = (self._accused.runtime, self._accused.provider) == ("onnxruntime", "CPU")
        if not is_local or self._accused.version != _local_version():
            yield self._onnxruntime
        if self._accused.runtime != "reference":
            yield self._reference

    @functools.cached_property
    def _onnxruntime(self) -> runtimes.Runtime:
        return self._start("onnxruntime")

    @functools.cached_property
    def _reference(self) -> runtimes.Runtime:
        return self._start("reference")

    def _start(self, spec: str) -> runtimes.Runtime:
        return self.enter_context(runtimes.resolve(spec, isolate=True, timeout=_WITNESS_SECONDS))


def assign(fault: Fault, probe: Probe, witnesses: Witnesses) -> Verdict:
    piece, reference = fault.piece, probe.reference
    if probe.test(piece, optimize=False) is None:
        evidence = "It is right with the graph optimizer off."
        return _fewer_nodes(Verdict("optimizer", evidence, piece, probe, probe.runtime))
    if isinstance(reference, RuntimeReference):
        return _without_optimizer(fault, probe, reference.runtime)
    if fault.difference.symptom == "load" and (complaint := _invalid(probe, piece)):
        return Verdict("translation", f"The ONNX is invalid: {complaint}", piece, probe)
    wrong_too = []
    for witness in witnesses:
        difference = probe.test(piece, optimize=False, runtime=witness)
        if difference is None:
            return _fewer_nodes(_without_optimizer(fault, probe, witness))
        if difference.gave_results:
            wrong_too.append(witness.platform.product)
    if _right_when_exposed(fault, probe):
        return Verdict("optimizer", _ALWAYS_ON, piece, probe)
    evidence = "No other runtime could run these nodes, so a kernel may be at fault instead."
    if wrong_too:
        evidence = f"These nodes differ from PyTorch on {' and '.join(wrong_too)} too."
    return Verdict("translation", evidence, piece, probe)


_ALWAYS_ON = (
    "It is right when the values between the nodes are outputs, and wrong otherwise even with "
    "the graph optimizer off: a rewrite that cannot be switched off."
)


def _without_optimizer(fault: Fault, probe: Probe, witness: runtimes.Runtime) -> Verdict:
    """The verdict on a fault that remains with the optimizer off, and that the witness lacks."""
    if _right_when_exposed(fault, probe):
        return Verdict("optimizer", _ALWAYS_ON, fault.piece, probe, witness)
    evidence = f"It is wrong with the graph optimizer off too, and right on {witness.platform}."
    return Verdict("kernel", evidence, fault.piece, probe, witness)


def _right_when_exposed(fault: Fault, probe: Probe) -> bool:
    piece, graph = fault.piece, probe.graph
    inner = [n for n in graph.made_by(piece) if n not in piece.outputs and graph.is_tensor(n)]
    if not inner:
        return False
    exposed = dataclasses.replace(piece, outputs=(*piece.outputs, *inner))
    values = probe.reference.values
    try:
        path = graph.save(instrument(graph.model([exposed], values), graph, exposed))
        session = probe.runtime.load(path, optimize=False, threads=probe.threads)
        results = session.run({name: values[name] for name in piece.inputs})
    except runtimes.RuntimeFailure:
        return False
    return probe.fault(piece, probe.differences(piece, results)) is None


def _fewer_nodes(verdict: Verdict) -> Verdict:
    """Narrow a verdict to fewer nodes, by the witness's values inside the operator."""
    probe, piece = verdict.probe, verdict.piece
    if isinstance(probe.reference, RuntimeReference) or len(piece.nodes) < 2:
        return verdict
    assert verdict.witness is not None
    feeds = {name: probe.reference.values[name] for name in piece.inputs}
    reference = RuntimeReference(probe.graph, verdict.witness, piece, feeds)
    inner = Probe(reference, probe.runtime, probe.tolerance, probe.threads)
    try:
        faults = Search(inner, tqdm.tqdm(disable=True)).faults()
    except runtimes.RuntimeFailure:  # the witness cannot expose those values
        return verdict
    if not faults:
        return verdict
    largest = worst([fault.difference for fault in faults])
    piece = next(fault.piece for fault in faults if fault.difference is largest)
    return dataclasses.replace(verdict, piece=piece, probe=inner)


def _invalid(probe: Probe, piece: Piece) -> str:
    model = probe.graph.model([piece], probe.reference.values)
    del model.graph.output[:]  # they carry no type, which the checker would object to
    try:
        onnx.checker.check_model(probe.graph.save(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())[:300]
    return ""


def _local_version() -> str:
    return runtimes.resolve().platform.version
