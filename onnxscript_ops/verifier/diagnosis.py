"""One report in the making: run the model as deployed, and look inside only when there is cause."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import onnx
import tqdm

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import (
    Difference,
    Tolerance,
    describe,
    measure,
    measure_form,
)
from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.localization import advice, blame, whole_file
from onnxscript_ops.verifier.localization.probe import Outcome, Probe
from onnxscript_ops.verifier.localization.search import Fault, Search
from onnxscript_ops.verifier.onnx_graph.graph import Graph, Piece, Values
from onnxscript_ops.verifier.references.provenance import Origin
from onnxscript_ops.verifier.references.reference import Reference
from onnxscript_ops.verifier.reporting.findings import Culprit, Node, Point, Run
from onnxscript_ops.verifier.reporting.report import Report


@dataclasses.dataclass(frozen=True)
class Settings:
    tolerance: Tolerance
    thorough: bool
    threads: int
    timeout: float
    progress: bool | None  # None: on a terminal

    def __post_init__(self) -> None:
        for name, bound in dataclasses.asdict(self.tolerance).items():
            if bound is not None and not 0 <= bound < math.inf:
                raise InputError(f"{name} must be a finite number from 0 up, not {bound}.")
        if self.threads < 1:
            raise InputError(f"threads must be 1 or more, not {self.threads}.")
        if not 0 < self.timeout < 1e6:
            raise InputError(f"timeout must be between 0 and 1e6 seconds, not {self.timeout}.")


class Diagnosis(contextlib.ExitStack):
    """On leaving it, the processes that it started end."""

    #: Whether the graph has a tolerance of its own, which covers what its kernels round.
    rounds_on_purpose = False

    def __init__(self, runtime: str | runtimes.Runtime, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.runtime = self.start(runtime)
        self.report = Report(str(self.runtime.platform), reference="")
        self._witnesses = self.enter_context(blame.Witnesses(self.runtime))
        hidden = None if settings.progress is None else not settings.progress
        self._progress = self.enter_context(
            tqdm.tqdm(desc="the whole model", total=1, disable=hidden, leave=False, miniters=0)
        )
        self._session: runtimes.Session | runtimes.RuntimeFailure | None = None
        self._found: list[tuple[Fault, Culprit]] = []
        self._of_capture: list[Culprit] = []

    def start(self, runtime: str | runtimes.Runtime) -> runtimes.Runtime:
        if not isinstance(runtime, str):
            return runtime
        timeout = self.settings.timeout
        return self.enter_context(runtimes.resolve(runtime, isolate=True, timeout=timeout))

    def run(self, reference: Reference) -> Run:
        """Run the model untouched and optimized, as its user will run it."""
        outcome = self.deployed(reference.graph, reference.feeds, reference.outputs)
        if isinstance(outcome, runtimes.RuntimeFailure):
            differences = dict.fromkeys(reference.outputs, Difference.of_failure(outcome))
            return Run(describe_inputs(reference.feeds), differences)
        differences = {}
        for name, got, expected in zip(reference.outputs, outcome, reference.expected):
            differences[name] = measure(got, expected, self.settings.tolerance)
            if not differences[name].agrees and reference.is_random(reference.graph.cone([name])):
                differences[name] = measure_form(got, expected)
        return Run(describe_inputs(reference.feeds), differences)

    def probe(self, reference: Reference) -> Probe:
        return Probe(reference, self.runtime, self.settings.tolerance, self.settings.threads)

    def add(self, reference: Reference, run: Run, culprit: Culprit | None = None) -> None:
        """Add a run in which no node is in question, with its fault of the capture, if any."""
        self.report.reference = reference.name
        self.report.runs.append(run)
        if culprit and all(culprit.source != known.source for known in self._of_capture):
            self._of_capture.append(culprit)
            self._conclude()

    def explain(self, reference: Reference, run: Run) -> None:
        """Add the run to the report, with the reasons for whatever differs in it."""
        report = self.report
        self.add(reference, run)
        probe = self.probe(reference)
        if report._tracer is None:
            self._check_placement(reference)
            report._tracer = functools.partial(_trace_later, probe)
        random = any(d.detail.startswith("random") for d in run.outputs.values())
        if random:
            self.note("The model is random: each operator after the draw was checked on one draw.")
        if (run.agrees or self._drifts_alike(run)) and not (random or self.settings.thorough):
            return
        search = Search(probe, self._progress)
        faults = search.faults(harmless_too=self.settings.thorough)
        if not (faults or run.agrees or run.error.relative <= 2 * search.rounding):
            faults = whole_file.faults(probe, list(run.outputs.values()))
        first = not self._found
        for fault in faults:
            if not any(_overlap(fault, known) for known, _ in self._found):
                self._found.append((fault, self._culprit(fault, probe, run)))
        self._found.sort(key=lambda pair: pair[0].piece.nodes[-1:])
        drifts = not (self._found or run.agrees or report.drift)
        if drifts or (first and faults) or not report.trace:
            report.trace = _trace(search, [fault for fault, _ in self._found])
        if drifts:
            report.drift = _amplifier(search, report.trace, run)
        if self._found:
            report.drift = None
        self._conclude()

    def _conclude(self) -> None:
        report = self.report
        # The trace numbers the faults of nodes from 0, so those come first.
        report.culprits = [*(culprit for _, culprit in self._found), *self._of_capture]
        report.ok = not report.culprits and not (report.drift and self.settings.tolerance.explicit)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def _drifts_alike(self, run: Run) -> bool:
        """Whether the run is no further off than another that was shown to be only rounding."""
        drift = self.report.drift
        return drift is not None and run.error.relative <= 2 * drift.error.relative < 0.01

    def reload(self) -> None:
        """Forget the loaded session, since the graph has changed."""
        self._session = None

    def deployed(self, graph: Graph, feeds: Values, outputs: Sequence[str]) -> Outcome:
        if self._session is None:
            path = graph.path
            if list(outputs) != graph.outputs:
                path = graph.save(graph.model([graph.cone(outputs)], feeds))
            try:
                self._session = self.runtime.load(
                    path, threads=self.settings.threads, **graph.load_options
                )
            except runtimes.RuntimeFailure as failure:
                self._check_versions(graph)
                self._session = failure
        if isinstance(self._session, runtimes.RuntimeFailure):
            return self._session
        try:
            return self._session.run(feeds)
        except runtimes.RuntimeFailure as failure:
            return failure

    def _check_versions(self, graph: Graph) -> None:
        """Raise if the runtime is too old for the file, since no node is then to blame."""
        empty = onnx.parser.parse_model("<ir_version: 4> g (float x) => (float y) {y = Neg(x)}")
        empty.ir_version = graph.proto.ir_version
        empty.opset_import.extend(graph.proto.opset_import)
        opsets = [o.version for o in empty.opset_import if o.domain in ("", "ai.onnx")]
        try:
            if opsets:
                self.runtime.load(empty)
        except runtimes.LoadError:
            raise InputError(
                f"{self.runtime.platform} does not load models of opset {opsets[0]} and IR "
                f"version {empty.ir_version}: export for an opset that it has."
            ) from None

    def _check_placement(self, reference: Reference) -> None:
        provider = self.runtime.platform.provider
        try:
            placement = self.runtime.placement(reference.graph.path, reference.feeds)
        except runtimes.RuntimeFailure as failure:
            self.note(f"It is unknown which nodes {provider} runs: {one_line(failure)}.")
            return
        back = self.report.handed_back = [n for n, ran in placement.items() if ran != provider]
        if back and len(back) == len(placement):
            self.note(
                f"{provider} handed every node back to the CPU, so this says nothing about it."
            )
        elif back:
            names = ", ".join(back[:5]) + " and others" * (len(back) > 5)
            self.note(f"{provider} handed {len(back)} of its nodes back to the CPU: {names}.")

    def _culprit(self, fault: Fault, probe: Probe, run: Run) -> Culprit:
        self._progress.set_description("whose fault it is")
        ops = probe.reference.origins(fault.piece) if fault.steps else []
        if fault.whole_file:
            verdict, way_out = whole_file.assign(fault, probe)
        else:
            verdict = blame.assign(fault, probe, self._witnesses)
            way_out = advice.advise(verdict, fault.difference.symptom)
            fault = dataclasses.replace(fault, piece=verdict.piece)
        evidence = verdict.evidence
        given = self.report.runs[0]
        if run.inputs != given.inputs and not any(
            c.inputs == given.inputs for c in self._of_capture
        ):
            evidence += " It is right at the given sizes, so one of them may be baked in."
        return make_culprit(
            probe, fault, verdict.blame, run.inputs, evidence, way_out, verdict, ops
        )


def make_culprit(
    probe: Probe,
    fault: Fault,
    whose: str,
    inputs: str,
    evidence: str,
    way_out: str,
    verdict: blame.Verdict | None,
    others: Sequence[Origin],
) -> Culprit:
    nodes = [probe.graph.nodes[index] for index in fault.piece.nodes]
    return Culprit(
        **dataclasses.asdict(fault.origin),
        ops=tuple(dict.fromkeys(origin.op for origin in (fault.origin, *others))),
        nodes=tuple(Node(node.name or node.output[0], node.op_type) for node in nodes),
        blame=whose,
        error=fault.difference,
        inputs=inputs,
        evidence=evidence,
        advice=way_out,
        _verdict=verdict,
    )


def describe_inputs(feeds: Values) -> str:
    shown = [f"{name} {describe(tensor)}" for name, tensor in list(feeds.items())[:4]]
    return ", ".join(shown) + f" and {len(feeds) - 4} more" * (len(feeds) > 4) or "no inputs"


def _overlap(fault: Fault, other: Fault) -> bool:
    same_operator = bool(fault.origin.fx_node) and fault.origin == other.origin
    return same_operator or not set(fault.piece.outputs).isdisjoint(other.piece.outputs)


def _step_origin(probe: Probe, step: Piece) -> Origin:
    return probe.reference.origin(step.nodes[-1]) if step.nodes else Origin("a constant")


def _trace(search: Search, faults: Sequence[Fault]) -> list[Point]:
    probe = search.probe
    chained = probe.join([s for s in probe.steps if not probe.reference.is_random(s)], "all")
    (outcome,) = probe.run([chained], optimize=False)
    accumulated = {}
    if not isinstance(outcome, runtimes.RuntimeFailure):
        accumulated = dict(zip(chained.outputs, probe.differences(chained, outcome)))
    culprit = {step.outputs: n for n, fault in enumerate(faults) for step in fault.steps}
    points = []
    for step in probe.steps:
        origin = _step_origin(probe, step)
        errors = [accumulated[name].relative for name in step.outputs if name in accumulated]
        number = culprit.get(step.outputs)
        own = (search.own_error[step] if number is None else faults[number].difference).relative
        points.append(Point(origin.op, origin.module, own, max(errors, default=None), number))
    return points


def _trace_later(probe: Probe) -> list[Point]:
    search = Search(probe, tqdm.tqdm(disable=True))
    search.scan()
    return _trace(search, [])


def _amplifier(search: Search, trace: list[Point], run: Run) -> Culprit:
    """The operator whose output error is the largest multiple of its input error."""
    probe = search.probe
    error = {n: p.accumulated or 0.0 for s, p in zip(probe.steps, trace) for n in s.outputs}

    def growth(step: Piece) -> float:
        before = max([error.get(name, 0.0) for name in step.inputs] + [1e-7])
        return max(error[name] for name in step.outputs) / before

    step = max(probe.steps, key=growth)
    fault = Fault((step,), step, run.error, _step_origin(probe, step))
    evidence = (
        "Every operator is right on its own, and the reference moves about as far when only "
        "the last bits of its values change."
    )
    way_out = "Nothing is wrong with the export. For closer results, use a wider type around here."
    return make_culprit(probe, fault, "rounding", run.inputs, evidence, way_out, None, [])
