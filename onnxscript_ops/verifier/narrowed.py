"""Holds a graph that was exported with `precision` to its tolerance, as a whole.

Its operators round on purpose, so to check each one would find only that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.float16.narrowing import emulated
from onnxscript_ops.precision.report import PrecisionReport
from onnxscript_ops.precision.running import Trial
from onnxscript_ops.verifier.diagnosis import Diagnosis, Settings, describe_inputs
from onnxscript_ops.verifier.difference import Difference, measure_form
from onnxscript_ops.verifier.references.reference import Reference
from onnxscript_ops.verifier.reporting.findings import Culprit, Run

#: A tolerance is for inputs like the samples. Those that `verify` makes up are not, so they show a
#: fault only from this many times the tolerance, and below that get a note.
_MADE_UP = 2


def diagnosis_for(
    model: ir.Model, runtime: str | runtimes.Runtime, settings: Settings
) -> Diagnosis:
    """The diagnosis for a graph. `rtol` and `atol` take the place of its own tolerance."""
    report = PrecisionReport.stored_in(model)
    if report is None or report.precision == "float32" or settings.tolerance.explicit:
        return Diagnosis(runtime, settings)
    return _Narrowed(model, report, runtime, settings)


class _Narrowed(Diagnosis):
    rounds_on_purpose = True

    def __init__(
        self,
        model: ir.Model,
        promise: PrecisionReport,
        runtime: str | runtimes.Runtime,
        settings: Settings,
    ) -> None:
        super().__init__(runtime, settings)
        self._promise = promise
        self._model: ir.Model | None = None
        self._emulated: Trial | None = None
        self.note(
            f"The graph is in {promise.precision}, so each output is held to a relative error of "
            f"{promise.tolerance:g}, and no operator is checked alone."
        )
        if promise.precision == "float16" and self.runtime.platform.provider == "CPU":
            self._model = model
            self.note("A CPU hides what float16 loses, so it was also run with a GPU's roundings.")

    def run(self, reference: Reference) -> Run:
        outcome = self.deployed(reference.graph, reference.feeds, reference.outputs)
        outcomes = [outcome]
        if self._model is not None and not isinstance(outcome, runtimes.RuntimeFailure):
            try:
                self._emulated = self._emulated or emulated(self._model)
                outcomes.append(self._emulated.run(list(reference.feeds.values())))
            except runtimes.RuntimeFailure as failure:
                outcomes.append(failure)
        inputs, results = describe_inputs(reference.feeds), []
        for each in outcomes:
            if isinstance(each, runtimes.RuntimeFailure):
                return Run(inputs, dict.fromkeys(reference.outputs, Difference.of_failure(each)))
            results.append(each)
        rows = zip(reference.outputs, reference.expected, zip(*results))
        return Run(inputs, {name: self._measure(got, want, inputs) for name, want, got in rows})

    def _measure(
        self, results: Sequence[torch.Tensor], expected: torch.Tensor, inputs: str
    ) -> Difference:
        if not (form := measure_form(results[0], expected)).agrees:
            return form
        error, tolerance = (
            max(relative_error(x, expected) for x in results),
            self._promise.tolerance,
        )
        is_made_up = bool(self.report.runs)
        detail = f"a relative error of {error:.2g}, for a tolerance of {tolerance:g}"
        if math.isinf(error):
            detail = "has NaN, infinity or a number where PyTorch has none"
        is_wrong = error > tolerance * (_MADE_UP if is_made_up else 1)
        if error > tolerance and not is_wrong:
            self.note(f"On made-up inputs ({inputs}) it has {detail}: add samples of such sizes.")
        gaps = (results[0].double() - expected.double()).abs().nan_to_num(0, math.inf)
        absolute = gaps.max().item() if gaps.numel() else 0.0
        return Difference("values" * is_wrong, detail, absolute, error, error, error)

    def explain(self, reference: Reference, run: Run) -> None:
        if run.agrees:
            return self.add(reference, run)
        precision = self._promise.precision
        evidence = f"On its samples the graph had an error of {self._promise.error:.2g}."
        advice = (
            "Export again with such inputs among the samples. To look for a faulty operator, "
            "verify an export without precision."
        )
        facts = "", "", "", "precision", run.error, run.inputs, evidence, advice
        self.add(reference, run, Culprit(precision, (precision,), (), *facts))
