"""Holds a graph against PyTorch: on given inputs, at other sizes, and on each side of a branch."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.diagnosis import Diagnosis, describe_inputs
from onnxscript_ops.verifier.difference import Difference, measure, measure_form, worst
from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.inputs import conditions
from onnxscript_ops.verifier.inputs.sizes import MOST_TRIES, Resizer
from onnxscript_ops.verifier.inputs.variants import variants
from onnxscript_ops.verifier.localization import capture
from onnxscript_ops.verifier.onnx_graph import branches, quantized
from onnxscript_ops.verifier.onnx_graph.graph import Graph, Values
from onnxscript_ops.verifier.references import provenance
from onnxscript_ops.verifier.references.eager import EagerModel
from onnxscript_ops.verifier.references.pytorch import TorchReference
from onnxscript_ops.verifier.references.replay import Replay
from onnxscript_ops.verifier.reporting.findings import Culprit, Run

_STOP = "assumption"  # the word in the name of a node that checks one
_CALLS_IN_A_ROW = 3


class Verification:
    """Checks one graph against `model` or, without one, against the captured program."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        graph: Graph,
        replay: Replay,
        arguments: list[Any],
        model: EagerModel | None,
        assumptions: Sequence[Any],
    ) -> None:
        self._diagnosis, self._report = diagnosis, diagnosis.report
        self._graph, self._replay, self._model = graph, replay, model
        self._arguments = arguments
        self._given = TorchReference(graph, replay, arguments)
        self._resizer = Resizer(replay, arguments, self._given.axis_labels(), self._check_other)
        self._assumptions = [
            (entry, conditions.of_text(entry.condition, self._resizer.named))
            for entry in assumptions
        ]
        self._checked: list[Values] = []  # the feeds of each run that gave results
        self._is_captured_right = True  # on the given inputs

    def check_given(self) -> bool:
        """Check the given inputs.

        False if PyTorch raises on them and the graph stops too. Raises InputError.
        """
        if self._model:
            self._model.follow_autocast(self._arguments)
        try:
            self._check(self._given)
        except _NoResult as refusal:
            if self._agrees_by_stopping(self._given):
                return False
            error = refusal.__cause__ or refusal
            raise InputError(f"PyTorch cannot run these inputs: {one_line(error)}.") from error
        return True

    def check_later_calls(self, count: int, after: Callable[[int], EagerModel | None]) -> None:
        """Check calls in a row.

        The last `count` arguments are state, and `after(n)` is the model at its n-th call.
        """
        arguments, model = self._arguments, self._model
        try:
            for calls in range(2, _CALLS_IN_A_ROW + 1):
                arguments = [*arguments[:-count], *self._replay.run(arguments)[-count:]]
                self._model = after(calls)
                if not self._check_other(arguments):
                    self._diagnosis.note(
                        f"PyTorch cannot take these inputs {calls} times in a row."
                    )
                    return
        finally:
            self._model = model

    def check_other_sizes(self) -> None:
        resizer = self._resizer
        resizer.try_nearby(within_ranges=self._model is None)
        for _, condition in self._assumptions:
            if condition is not None:
                resizer.try_both_sides(condition)
        if self._model:
            resizer.try_ones()
        resizer.try_unvaried(within_ranges=self._model is None)
        for formula in dict.fromkeys(
            conditions.recorded(self._replay.program, self._model is not None)
        ):
            resizer.try_both_sides(conditions.of_formula(formula))
        if resizer.is_cut_short:
            self._diagnosis.note(
                f"There were more than {MOST_TRIES} sizes to try: the rest were left."
            )
        elif unvaried := ", ".join(resizer.unvaried()):
            side = "the model" if self._model else "the captured program"
            advice = "" if self._model else " Pass model=, in case the capture is at fault."
            self._diagnosis.note(
                f"No other size was found that {side} runs for {unvaried}.{advice}"
            )
        if too_large := ", ".join(dict.fromkeys(resizer.too_large)):
            self._diagnosis.note(
                f"The program may change with {too_large}, which is too large to try unasked. "
                "Give such inputs to check it."
            )

    def check_branches(self, with_other_values: bool) -> None:
        """Look for inputs that take the sides which no run has taken, and report those left."""
        model, sides = branches.counting(self._graph.proto, provenance.source_of_branch)
        if not sides:
            return
        try:
            session = self._diagnosis.runtime.load(self._graph.save(model), optimize=False)
        except runtimes.RuntimeFailure as failure:
            self._diagnosis.note(f"It is unknown which branches ran: {one_line(failure)}.")
            return

        def taken(feeds: Values) -> set[branches.Side]:
            try:
                return {side for side, count in zip(sides, session.run(feeds)) if count}
            except runtimes.RuntimeFailure:
                return set()

        left = set(sides).difference(*map(taken, self._checked))
        for arguments in variants(self._arguments) if with_other_values else ():
            if not left:
                break
            new = left & taken(TorchReference(self._graph, self._replay, arguments).feeds)
            if new and self._check_other(arguments):
                left -= new
        places = [f"{side.source}, when {str(side.taken_if).lower()}" for side in sorted(left)]
        self._report.unreached = list(dict.fromkeys(places))
        if places:
            self._diagnosis.note(
                "No input reached these sides of branches, so they are unchecked: "
                f"{'; '.join(self._report.unreached)}."
            )

    def _check_other(self, arguments: list[Any]) -> bool:
        reference = TorchReference(self._graph, self._replay, arguments)
        try:
            self._check(reference)
        except _NoResult:
            self._agrees_by_stopping(reference)
            return False
        return True

    def _check(self, reference: TorchReference) -> None:
        """Add one run to the report. Raises _NoResult if PyTorch has none for these inputs."""
        try:
            results = (self._model or self._replay).run(reference.arguments)
        except Exception as error:
            raise _NoResult from error
        if complaint := reference.expect(results):
            wrong = dict.fromkeys(reference.outputs, Difference.total("shape", complaint))
            run = Run(describe_inputs(reference.feeds), wrong)
            return self._blame_capture(reference, run, run.error)
        run = self._diagnosis.run(reference)
        if run.error.symptom == "values" and quantized.may_round_activations(self._graph):
            run = self._with_float_products(reference, run)
        if self._has_stopped(run.error):
            return self._report_stop(reference, run)
        if not (run.agrees or self._model or reference is self._given):
            if not self._replay.is_within_guards(reference.arguments):
                raise _NoResult
        if run.error.gave_results:
            self._checked.append(reference.feeds)
        if self._model and (not run.agrees or self._diagnosis.settings.thorough):
            if (difference := self._capture_error(reference)) is not None:
                return self._blame_capture(reference, run, difference)
        self._diagnosis.explain(reference, run)

    def _with_float_products(self, reference: TorchReference, rounded: Run) -> Run:
        """The run with quantized products in float32, since their rounding would hide a fault."""
        diagnosis = self._diagnosis
        if (
            diagnosis.settings.tolerance.explicit
            or diagnosis.rounds_on_purpose
            or diagnosis.runtime.platform.runtime != "onnxruntime"
        ):
            return rounded
        quantized.keep_activations(self._graph)
        diagnosis.reload()
        run = diagnosis.run(reference)
        if run.error.rms < rounded.error.rms:
            diagnosis.note(
                "ONNX Runtime rounds activations to int8 to multiply them by quantized weights, "
                f"which moves the outputs by {rounded.error.rms:.2%}. This check used float32 "
                "there: accuracy_level=1 on MatMulNBits, and in the session's entry "
                f"{', '.join(quantized.FLOAT_PRODUCTS)}."
            )
        return run

    def _capture_error(self, reference: TorchReference) -> Difference | None:
        """How the captured program differs from the model, if by more than rounding."""
        if isinstance(captured := reference.captured, Exception):
            return Difference.total("run", f"does not run: {one_line(captured)}")
        probe = self._diagnosis.probe(reference)
        whole, pairs = self._graph.cone(reference.outputs), list(zip(captured, reference.expected))
        differences = [measure(*pair, probe.tolerance) for pair in pairs]
        if not worst(differences).agrees and reference.is_random(whole):
            differences = [measure_form(*pair) for pair in pairs]
        if worst(differences).agrees:
            return None
        for step in probe.steps:
            probe.note_roughness(step, [Difference()] * len(step.outputs))
        return probe.fault(whole, differences)

    def _blame_capture(self, reference: TorchReference, run: Run, error: Difference) -> None:
        assert self._model is not None
        is_given = reference is self._given
        self._is_captured_right &= not is_given
        example = self._arguments if self._is_captured_right else None
        parting = capture.locate(self._model, self._replay, reference.arguments, example)
        evidence = "The captured program differs from the model already, before any translation."
        if parting.branch:
            evidence += f" The model branches at {parting.branch}, and the graph has one side."
        if parting.line:
            evidence += f" The first result that differs is computed at {parting.line}."
        advice = "Export with onnxscript_ops.export, which keeps both sides or checks the size."
        if is_given or provenance.is_ours(self._graph):
            advice = (
                "If the model has not changed since the export, and is in the same mode, "
                "report it to the exporter's maintainers."
            )
        for entry in self._broken_assumptions()[:1]:
            evidence += f" The graph assumes `{entry.condition}`, and the run did not stop."
            advice = "Keep to the assumption, or use a runtime that stops at its check."
        source = parting.branch or parting.line
        if not source and any(known.blame == "capture" for known in self._report.culprits):
            return self._diagnosis.add(reference, run)  # nothing tells it from that one
        source = source or parting.last
        self._diagnosis.add(
            reference, run, _culprit(parting.op, source, error, run, evidence, advice)
        )

    def _has_stopped(self, error: Difference) -> bool:
        """Whether a failed run stopped at a check.

        Some runtimes name no node, so the sizes tell too.
        """
        return error.symptom == "run" and (
            _STOP in error.detail or bool(self._broken_assumptions())
        )

    def _broken_assumptions(self) -> list[Any]:
        sizes = self._resizer.current
        return [entry for entry, c in self._assumptions if c and c.holds(sizes) is False]

    def _agrees_by_stopping(self, reference: TorchReference) -> bool:
        """Whether the graph stops where PyTorch has raised.

        If so, the run is added to the report.
        """
        if not self._assumptions:
            return False
        outcome = self._diagnosis.deployed(self._graph, reference.feeds, reference.outputs)
        if not isinstance(outcome, runtimes.RunError):
            return False
        if stopped := self._has_stopped(Difference.of_failure(outcome)):
            agreement = Difference(detail="the graph stops, where PyTorch raises")
            outputs = dict.fromkeys(reference.outputs, agreement)
            self._diagnosis.add(reference, Run(describe_inputs(reference.feeds), outputs))
        return stopped

    def _report_stop(self, reference: TorchReference, run: Run) -> None:
        """Report a graph that stops where PyTorch has a result.

        It may, if the export has warned of it.
        """
        named = [entry for entry, _ in self._assumptions if entry.condition in run.error.detail]
        named.sort(key=lambda entry: (entry.source in run.error.detail, len(entry.condition)))
        entry = next(iter(named[-1:] or self._broken_assumptions()), None)
        if entry and entry.raises and not self._model and reference is not self._given:
            raise _NoResult
        what = f"`{entry.condition}`" if entry else textwrap.shorten(run.error.detail, 200)
        error = Difference.total("stop", f"stops at its check of the assumption {what}")
        run = dataclasses.replace(run, outputs=dict.fromkeys(run.outputs, error))
        evidence = "PyTorch has a result for these inputs, and the graph declares that it has none."
        advice = "Keep to the assumption, or export for inputs on its other side."
        is_needless = entry is not None and entry.raises and self._model is not None
        if is_needless:
            evidence = "The export took PyTorch to raise on these inputs, and it has a result."
            advice = "Report it to the exporter's maintainers."
        stop = _culprit("assumption", entry.source if entry else "", error, run, evidence, advice)
        if is_needless or reference is self._given:
            return self._diagnosis.add(reference, run, stop)
        self._diagnosis.add(reference, run)
        if all((known.source, known.error) != (stop.source, error) for known in self._report.stops):
            self._report.stops.append(stop)


class _NoResult(Exception):
    """PyTorch has no result for these inputs."""


def _culprit(
    op: str, source: str, error: Difference, run: Run, evidence: str, advice: str
) -> Culprit:
    return Culprit(op, (op,), (), "", source, "", "capture", error, run.inputs, evidence, advice)
