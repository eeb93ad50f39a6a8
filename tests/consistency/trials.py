"""Runs calls through the library, in one of three modes, and says how each went."""

import dataclasses
import functools
import itertools
import re
import warnings

import onnx_ir as ir
import torch

import onnxscript_ops
from onnxscript_ops import capture, runtimes, targets, torch_compat
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import evaluation
from tests.consistency import resizing
from tests.consistency.calls import Call
from tests.consistency.judging import difference
from tests.consistency.known import ONLY_TOGETHER

_LOWEST_OPSET = re.compile(r"opset_version=(\d+) or higher")


@dataclasses.dataclass(frozen=True)
class Trial:
    call: Call
    mode: str
    opset: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    #: "agrees", "untraceable", one of `known.FAILURES`, or "error", which no row can excuse.
    kind: str
    message: str = ""

    @property
    def failed(self):
        return self.kind not in ("agrees", "untraceable")

    @property
    def is_verdict(self):
        """An untraceable call cannot be put in a graph, so that there is nothing to translate."""
        return self.kind != "untraceable"


AGREES = Outcome("agrees")


class _Untraceable(Exception):
    pass


class _Fixed(Exception):
    """The graph does not take sizes that PyTorch does."""


_KINDS = {
    ExportError: "refused",
    _Fixed: "fixed",
    runtimes.LoadError: "load",
    runtimes.RunError: "run",
}


class Batch(torch.nn.Module):
    """Several calls, with all their tensors as inputs."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.eval()

    def forward(self, *inputs):
        supply = iter(inputs)
        return [x for call in self.calls for x in call.run(supply)]


@dataclasses.dataclass
class Runner:
    runtime: runtimes.Runtime
    target: str = targets.DEFAULT_TARGET

    @functools.cached_property
    def newest_opset(self):
        """The newest that the target allows and the runtime loads."""
        probe = Call(torch.ops.aten.clone.default, [torch.ones(1)], {})
        later = range(targets.find(self.target).newest_opset, targets.DEFAULT_OPSET, -1)
        loaded = (n for n in later if self.run_one(Trial(probe, "eager", n)).kind != "load")
        return next(loaded, targets.DEFAULT_OPSET)

    def run(self, trials):
        """An outcome for each trial. They have one mode and opset, and so can share an export."""
        if len(trials) == 1 or trials[0].mode == "eager":
            return [self.run_one(trial) for trial in trials]
        together = self._attempt(trials)
        if together == AGREES:
            return [AGREES] * len(trials)
        alone = [self.run_one(trial) for trial in trials]
        is_explained = any(each != AGREES for each in alone) or _LOWEST_OPSET.search(
            together.message
        )
        if together.failed and not is_explained:
            alone[0] = Outcome(together.kind, f"{ONLY_TOGETHER}: {together.message}")
        return alone

    def run_one(self, trial):
        outcome = self._attempt([trial])
        advice = _LOWEST_OPSET.search(outcome.message)
        if outcome.kind == "refused" and advice and trial.opset < targets.DEFAULT_OPSET:
            return self.run_one(dataclasses.replace(trial, opset=int(advice[1])))
        return outcome

    def _attempt(self, trials):
        mode = {"eager": self._eager, "static": self._static, "dynamic": self._dynamic}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                calls = [trial.call for trial in trials]
                for call, results in mode[trials[0].mode](calls, trials[0].opset):
                    if message := difference(call, results):
                        replayed = f", replayed as {call}" * (trials[0].mode == "dynamic")
                        return Outcome("wrong", message + replayed)
        except _Untraceable as error:
            return Outcome("untraceable", _one_line(error.__cause__)[:500])
        except Exception as error:
            kind = next((name for cls, name in _KINDS.items() if isinstance(error, cls)), "error")
            return Outcome(kind, _one_line(error))
        return AGREES

    def _eager(self, calls, opset):
        (call,) = calls
        try:
            results = evaluation.evaluate_on(
                self.runtime, call.op, call.args, call.kwargs, opset=opset, target=self.target
            )
        except Exception:
            _fake(call)
            raise
        yield call, call.compared(results)

    def _static(self, calls, opset):
        try:
            run, _ = self._export(Batch(calls), _inputs(calls), opset)
        except ExportError:
            _capture(calls, dynamic=False)
            raise
        return run(calls)

    def _dynamic(self, calls, opset):
        captured = [resizing.for_capture(call) for call in calls]
        run, program = self._export(_capture(captured, dynamic=True), (), opset)
        declared = [value.shape for value in program.model.graph.inputs]
        parts = _slices(len(call.tensors) for call in captured)
        yield from run(captured)
        replays = [
            _replays(call, small, declared[part])
            for call, small, part in zip(calls, captured, parts)
        ]
        for others in itertools.zip_longest(*replays):
            every = [other or small for other, small in zip(others, captured)]
            alike = [
                x if resizing.is_alike(x, small) else small for x, small in zip(every, captured)
            ]
            for chosen in (every, alike):
                try:
                    yield from run(chosen)
                    break
                except runtimes.RunError as error:
                    checks = [x.condition for x in program.assumptions if x.condition in str(error)]
                    if not checks:
                        raise
                    if chosen == alike:
                        raise _Fixed(f"{checks[0]} stops {', '.join(map(str, alike))}") from error

    def _export(self, model, args, opset):
        """The program, after a function that runs it on calls and pairs each with its results."""
        program = onnxscript_ops.export(
            model, args, opset_version=opset, target=self.target, verbose=False
        )
        assert program.model.opset_imports[""] == opset, "another opset than was asked for"
        session = self.runtime.load(ir.to_proto(program.model))
        names = [value.name for value in program.model.graph.inputs]

        def run(calls):
            given = [torch.view_as_real(x) if x.is_complex() else x for x in _inputs(calls)]
            outputs = session.run(dict(zip(names, given, strict=True)))
            expected = [x for call in calls for x in call.expected.results]
            results = [_like(*pair) for pair in zip(outputs, expected, strict=True)]
            parts = _slices(len(call.expected.results) for call in calls)
            return [(call, results[part]) for call, part in zip(calls, parts)]

        return run, program


def _replays(call, captured, declared):
    allows = functools.partial(resizing.is_worth_replaying, captured=captured, declared=declared)
    others = resizing.replays(call, captured, allows)
    for other in others:
        if not resizing.fits(other, declared):
            raise _Fixed(f"inputs of {' '.join(map(str, declared))} cannot take {other}")
    return others


def can_be_exported(call):
    """A graph must have outputs, and a capture takes Python's numbers for constants."""
    results = call.expected.results
    return bool(results) and all(isinstance(x, torch.Tensor) for x in results)


def pytorch_can_trace(trial):
    """Whether `torch.export` alone captures a call that we could not."""
    if trial.mode == "eager":  # only PyTorch's own fake tensors were asked
        return False
    dynamic = trial.mode == "dynamic"
    calls = [resizing.for_capture(trial.call) if dynamic else trial.call]
    inputs = _inputs(calls)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.export.export(Batch(calls), inputs, dynamic_shapes=_shapes(inputs, dynamic))
    except Exception:
        return False
    return True


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _shapes(inputs, dynamic):
    every_axis = tuple((torch.export.Dim.AUTO,) * x.ndim for x in inputs)
    return (every_axis,) if dynamic and inputs else None


def _inputs(calls):
    return tuple(x.clone() for call in calls for x in call.tensors)


def _like(output, expected):
    is_pair = output.shape[-1:] == (2,) and output.dtype in (torch.float32, torch.float64)
    return torch.view_as_complex(output) if expected.is_complex() and is_pair else output


def _slices(lengths):
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _capture(calls, dynamic):
    inputs = _inputs(calls)
    try:
        with capture.paused_collector():
            example = capture.Example((inputs, {}), _shapes(inputs, dynamic))
            return capture.capture(Batch(calls), example, state=False, compare=False).program
    except ExportError as error:
        raise _Untraceable from error


def _fake(call):
    try:
        with torch_compat.faking(torch_compat.new_fake_mode()):
            call.run(torch.empty(x.shape, dtype=x.dtype) for x in call.tensors)
    except Exception as error:
        raise _Untraceable from error
