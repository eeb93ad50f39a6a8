"""`verify` holds a model against PyTorch, `compare` against another runtime."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.state import KEYWORD
from onnxscript_ops.verifier import breakdown, narrowed
from onnxscript_ops.verifier.diagnosis import Diagnosis, Settings
from onnxscript_ops.verifier.difference import Tolerance
from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.inputs import feeds
from onnxscript_ops.verifier.onnx_graph import loading
from onnxscript_ops.verifier.onnx_graph.graph import Graph
from onnxscript_ops.verifier.references import provenance
from onnxscript_ops.verifier.references.eager import EagerModel
from onnxscript_ops.verifier.references.reference import RuntimeReference
from onnxscript_ops.verifier.references.replay import Replay
from onnxscript_ops.verifier.references.stateful import Stateful
from onnxscript_ops.verifier.reporting.report import Report, VerificationError
from onnxscript_ops.verifier.verification import Verification


def verify(
    program: torch.onnx.ONNXProgram,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    model: Callable[..., Any] | None = None,
    runtime: str | runtimes.Runtime = "onnxruntime",
    rtol: float | None = None,
    atol: float | None = None,
    other_sizes: bool = True,
    thorough: bool = False,
    threads: int = 2,
    timeout: float = 120,
    progress: bool | None = None,
) -> Report:
    """Check an exported model against PyTorch, and name the operators that go wrong.

    Args:
        program: From `onnxscript_ops.export` or `torch.onnx.export`.
        args, kwargs: The model's inputs; by default those that it was exported with.
        model: The module or function that was exported, which is left unchanged. Without it the
            reference is the captured program, which shares whatever the capture got wrong.
        runtime: See `onnxscript_ops.runtimes.resolve`. It runs in a process of its own.
        rtol, atol: By default they follow each tensor's dtype and magnitude, and a larger
            difference passes if it is shown to be only rounding. Given here, they are binding.
            A graph that was exported with `precision` is otherwise held to its `tolerance`.
        other_sizes: Also try other inputs: larger and smaller ones, those on the other side of
            each branch, and with `model` of each assumption and range, and sizes of 1.
        thorough: Check every operator even when the outputs agree.
        threads: The runtime's. One thread would hide a kernel that races.
        timeout: Seconds after which a load or a run counts as a hang.
        progress: Show a progress bar; by default when standard error is a terminal.

    Raises:
        InputError: The inputs do not fit the model.
        runtimes.UnavailableError: The runtime or its provider is not installed.
    """
    settings = Settings(Tolerance(rtol, atol), thorough, threads, timeout, progress)
    if not isinstance(program, torch.onnx.ONNXProgram) or program.exported_program is None:
        raise InputError(
            "verify needs an ONNXProgram with its exported_program; for a bare model use compare."
        )
    replay = Replay(program.exported_program, asserting=model is None)
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not args and not kwargs:
        opened = program.exported_program.example_inputs
        args, kwargs = getattr(program, "_example", None) or opened or ((), {})
    example = tuple(args or ()), dict(kwargs or {})
    if (state := getattr(program, "_state", None)) is not None:
        example[1].pop(KEYWORD, None)
        example[1][KEYWORD] = program.initial_state  # type: ignore[attr-defined]
    arguments = replay.flatten(*objects.opened(example))
    replay.follow_autocast(arguments)

    def eager(calls: int = 0) -> EagerModel | None:
        if model is None:
            return None
        return EagerModel(Stateful(model, state, calls) if state else model, replay, example)

    with narrowed.diagnosis_for(program.model, runtime, settings) as diagnosis:
        graph, assumptions = Graph(program.model), getattr(program, "assumptions", [])
        verification = Verification(diagnosis, graph, replay, arguments, eager(), assumptions)
        if verification.check_given():
            if state and state.variables:
                verification.check_later_calls(len(state.variables), eager)
            if other_sizes:
                verification.check_other_sizes()
            verification.check_branches(with_other_values=other_sizes)
        has_wrong_nodes = any(c.nodes for c in diagnosis.report.culprits)
        if has_wrong_nodes and not provenance.describes(graph, replay.nodes):
            diagnosis.note(
                "The model's nodes are not marked as coming from this program, "
                "so a fault in the translation cannot be narrowed down."
            )
        return diagnosis.report


def verify_export(
    program: torch.onnx.ONNXProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """`verify`, raising VerificationError on a fault."""
    report = verify(program, args, kwargs, **options)
    if not report.ok:
        raise VerificationError(report)
    return report


def compare(
    model: onnx.ModelProto | loading.Path,
    inputs: feeds.Inputs | None = None,
    *,
    runtime: str | runtimes.Runtime = "onnxruntime",
    against: str | runtimes.Runtime | None = None,
    seed: int = 0,
    sizes: feeds.Sizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    thorough: bool = False,
    threads: int = 2,
    timeout: float = 120,
    progress: bool | None = None,
) -> Report:
    """Check any ONNX model on `runtime` against a baseline, and name the nodes that go wrong.

    Args:
        inputs: Tensors or arrays, by name or in order, or a .npz, .npy or .pt file of them.
            By default they are drawn from `seed`.
        against: The baseline, which runs unoptimized on one thread; by default `runtime` itself.
        sizes: For drawn inputs: `{"batch": 2}` sets a symbolic size, `{"x": (2, 8)}` a shape.

    The other arguments and the errors are those of `verify`.
    """
    settings = Settings(Tolerance(rtol, atol), thorough, threads, timeout, progress)
    if inputs is not None and sizes:
        raise InputError("Sizes are for generated inputs: give either inputs or sizes.")
    graph = Graph(loading.own_copy(model))
    fed = (
        feeds.generate(graph, seed, sizes or {}) if inputs is None else feeds.checked(graph, inputs)
    )
    outputs = [name for name in graph.outputs if graph.is_tensor(name)]
    if not outputs:
        raise InputError("None of the model's outputs is a numeric tensor.")
    with Diagnosis(runtime, settings) as diagnosis:
        if isinstance(model, str | os.PathLike):
            diagnosis.report._sources |= loading.files_of(model)
        if isinstance(inputs, str | os.PathLike):
            diagnosis.report._sources.add(pathlib.Path(inputs).absolute())
        if left_out := [name for name in graph.outputs if name not in outputs]:
            diagnosis.note(f"Not compared, as they are not numeric tensors: {', '.join(left_out)}.")
        baseline = diagnosis.runtime if against is None else diagnosis.start(against)
        reference = RuntimeReference(graph, baseline, graph.cone(outputs), fed)
        try:
            diagnosis.explain(reference, diagnosis.run(reference))
        except (runtimes.CrashError, runtimes.HangError) as failure:
            breakdown.locate(reference, failure, settings, diagnosis.report)
        except runtimes.RuntimeFailure as failure:
            drawn = inputs is None and isinstance(failure, runtimes.RunError)
            raise InputError(
                f"The baseline, {baseline.platform}, cannot run the model"
                f"{' on generated inputs, so give inputs or sizes' * drawn}: {one_line(failure)}."
            ) from None
        return diagnosis.report
