"""`precision`, `samples` and `tolerance`: where the package `precision` meets an export."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from onnxscript_ops import runtimes
from onnxscript_ops.capture.state import State
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import checking, naming
from onnxscript_ops.exporter.progress import stage
from onnxscript_ops.exporter.signature import Signature
from onnxscript_ops.graph import checks
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.dtypes import FROM_ONNX
from onnxscript_ops.lowering import Pass, Target, listing_all_refusals, lower
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.precision import running
from onnxscript_ops.precision.float16 import narrowing as float16
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.precision.integers import grids
from onnxscript_ops.precision.integers import narrowing as integers
from onnxscript_ops.precision.report import PrecisionReport, stored_bytes
from onnxscript_ops.precision.running import Sample
from onnxscript_ops.torch_compat import is_fake, pytree
from onnxscript_ops.translation import walk
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.references import samples as sampling

Model = Callable[..., object] | ExportedProgram
Call = tuple[tuple[object, ...], dict[str, object]]


class Narrowing:
    """Narrows one export: to integers in `prepare`, before lowering, or to float16 in `finish`."""

    def __init__(self, goal: Goal, samples: list[object], verbose: bool | None) -> None:
        self._goal, self._given, self._verbose = goal, samples, verbose
        self._samples: list[Sample] = []
        self._plan: integers.Plan | None = None

    @staticmethod
    def goal(precision: str | None, samples: object, tolerance: float | None) -> Goal | None:
        """The goal that the arguments set, or None if there is nothing to narrow or to measure."""
        if samples is None and tolerance is None and precision in (None, "float32"):
            return None
        if precision is None:
            raise ExportError("samples and tolerance are for a precision: pass that too.")
        return Goal.of(precision, tolerance)

    @staticmethod
    def asked(
        precision: str | None,
        samples: Iterable[object] | None,
        tolerance: float | None,
        verbose: bool | None,
    ) -> Narrowing | None:
        if (goal := Narrowing.goal(precision, samples, tolerance)) is None:
            return None
        if isinstance(samples, torch.Tensor | Mapping | str) or not isinstance(
            samples, Iterable | None
        ):
            raise ExportError(
                f"samples must be a list of inputs like args, not a {type(samples).__name__}."
            )
        if goal.precision in integers.OPSETS:
            grids.require_torchao()
        return Narrowing(goal, [] if samples is None else list(samples), verbose)

    def opset(self, opset: int, is_given: bool, target: Target) -> int:
        """The given opset, raised if need be to the first that has the precision's type."""
        precision = self._goal.precision
        needed = integers.OPSETS.get(precision, opset)
        if needed > target.newest_opset:
            raise ExportError(f"Target {target.name!r} has no {precision}: pass precision='int8'.")
        if is_given and needed > opset:
            raise ExportError(f"precision={precision!r} needs opset_version={needed} or higher.")
        return max(opset, needed)

    def prepare(
        self,
        model: Model,
        captured: ExportedProgram,
        edges: Signature,
        builder: Builder,
        target: Target,
        table: Mapping[object, Callable[..., object]],
        checked: bool,
    ) -> Target:
        """Runs the model on the samples. Returns the target to lower for."""
        stored = [*captured.state_dict.values(), *captured.constants.values()]
        if any(isinstance(x, torch.Tensor) and (x.is_meta or is_fake(x)) for x in stored):
            raise ExportError("precision needs the model's weights, and these hold no data.")
        example = edges.examples(captured) if captured is model else edges.given
        calls = _calls(self._given, example, captured.call_spec.in_spec.child(0).num_children)
        self._samples = _measured(calls, model, captured, edges.state)
        if self._goal.precision not in integers.OPSETS:
            return target

        def draft(step: Pass, weights_are_fixed: bool) -> ir.Model:
            anew = Builder(
                builder.opset, optimize=builder.optimize, assume_finite=builder.assume_finite
            )
            with listing_all_refusals(anew, target):
                built = walk.translate(
                    captured, anew, table, just_captured=captured is not model, checked=checked
                )
            graph = built.model.graph
            lower(graph, anew, _starting_with(step, target), weights_are_fixed=weights_are_fixed)
            naming.name_everything(graph)
            for number, node in enumerate(filter(is_check, graph.all_nodes())):
                node.name = f"assumption {number}: {node.metadata_props[checks.CONDITION]}"
            self._fit_numbers(graph)
            return built.model

        learnt = captured.graph_signature.parameters
        with self._running():
            self._plan = integers.plan(
                draft, learnt, target, self._samples, self._goal, self._progress
            )
        return _starting_with(self._plan.quantize, target)

    def finish(self, model: ir.Model, target: Target, with_sources: bool) -> PrecisionReport:
        """Narrow the lowered model, and report on it.

        With `with_sources`, the metadata names modules and lines.
        """
        goal = self._goal
        self._fit_numbers(model.graph)
        stored = model.graph.initializers.values()
        before = self._plan.original_size if self._plan else stored_bytes(stored)
        with self._running():
            if self._plan is not None:
                error, wide = self._plan.error, self._plan.wide
            elif goal.precision == "float16":
                error, wide = float16.narrow(model, target, self._samples, goal, self._progress)
                checking.check(model)
            elif (error := running.deployed_error(model, self._samples)) > goal.tolerance:
                raise goal.out_of_reach(error, error)
            else:
                wide = []
        sizes = stored_bytes(stored), before
        report = PrecisionReport(
            goal.precision, goal.tolerance, error, len(self._samples), *sizes, tuple(wide)
        )
        (report if with_sources else dataclasses.replace(report, wide=())).store(model)
        if self._verbose:
            print(report, file=sys.stderr)
        return report

    def _progress(self, trials: int) -> contextlib.AbstractContextManager[Callable[[], object]]:
        return stage(f"narrowing to {self._goal.precision}", self._verbose, trials, "trials")

    def _fit_numbers(self, graph: ir.Graph) -> None:
        """Cast the samples' Python numbers to the dtypes that the graph has for them."""

        def fitted(
            tensors: Iterable[torch.Tensor], values: Iterable[ir.Value]
        ) -> list[torch.Tensor]:
            kinds = (FROM_ONNX[value.dtype] if value.dtype else None for value in values)
            return [x if x.ndim else x.to(kind) for x, kind in zip(tensors, kinds, strict=True)]

        def fitted_sample(x: Sample) -> Sample:
            return dataclasses.replace(
                x,
                inputs=fitted(x.inputs, graph.inputs),
                expected=fitted(x.expected, graph.outputs),
                bounds_all_outputs=self._goal.bounds_all_outputs,
                earlier=x.earlier and fitted_sample(x.earlier),
            )

        self._samples[:] = map(fitted_sample, self._samples)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except runtimes.RuntimeFailure as failure:
            raise self._goal.refusal(
                f"its error is measured in ONNX Runtime's CPU provider, which says: {failure}",
                "give samples that the graph takes, and a target and opset that run there",
            ) from failure


def _starting_with(step: Pass, target: Target) -> Target:
    return dataclasses.replace(target, passes=(step, *target.passes))


def _calls(samples: list[object], example: Call, positional: int) -> dict[str, Call]:
    """The example and the samples, by the words that name each. A sample is read as `args` is, and
    takes the example's keywords where it has none of its own."""
    calls = {"The example": example} if any(example) or not samples else {}
    for index, sample in enumerate(samples):
        args = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
        keywords: Mapping[str, object] = {}
        if len(args) == positional + 1 and isinstance(args[-1], Mapping):
            args, keywords = args[:-1], args[-1]
        call = args, {**example[1], **keywords}
        if not _is_same(call, example):
            calls[f"samples[{index}]"] = call
    return calls


def _is_same(call: Call, other: Call) -> bool:
    (leaves, layout), (others, other_layout) = map(pytree.tree_flatten, (call, other))
    return layout == other_layout and all(a is b for a, b in zip(leaves, others))


def _measured(
    calls: dict[str, Call], model: Model, captured: ExportedProgram, state: State | None
) -> list[Sample]:
    reference = None if isinstance(model, ExportedProgram) else model
    found: list[Sample] = []
    try:
        for sample in sampling.samples(captured, reference, state, list(calls.values())):
            found.append(sample)
    except InputError as error:
        raise ExportError(f"{list(calls)[len(found)]} cannot be measured. {error}") from error
    return found
