"""`verify` holds a model against PyTorch, `compare` against another runtime."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.verify import breakdown
from onnxscript_ops.verify.diagnosis import Diagnosis, Settings
from onnxscript_ops.verify.difference import Tolerance
from onnxscript_ops.verify.errors import InputError, one_line
from onnxscript_ops.verify.inputs import feeds
from onnxscript_ops.verify.inputs.sizes import Resizer
from onnxscript_ops.verify.onnx_graph import loading
from onnxscript_ops.verify.onnx_graph.graph import Graph
from onnxscript_ops.verify.references import provenance
from onnxscript_ops.verify.references.pytorch import TorchReference
from onnxscript_ops.verify.references.reference import RuntimeReference
from onnxscript_ops.verify.references.replay import Replay
from onnxscript_ops.verify.reporting.findings import Run
from onnxscript_ops.verify.reporting.report import Report, VerificationError


def verify(
    program: torch.onnx.ONNXProgram,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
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
        runtime: See `onnxscript_ops.runtimes.resolve`. It runs in a process of its own.
        rtol, atol: By default they follow each tensor's dtype and magnitude, and a larger
            difference passes if it is shown to be only rounding. Given here, they are binding.
        other_sizes: Also try larger and smaller inputs, where the shapes are dynamic.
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
    replay = Replay(program.exported_program)
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not args and not kwargs:
        args, kwargs = program.exported_program.example_inputs or ((), {})
    arguments = replay.flatten(args or (), kwargs or {})
    with Diagnosis(runtime, settings) as diagnosis:
        graph = Graph(program.model)
        reference = TorchReference(graph, replay, arguments)
        diagnosis.explain(reference, diagnosis.run(reference))
        if other_sizes:
            _try_other_sizes(diagnosis, reference)
        if not diagnosis.report.ok and not provenance.describes(graph, replay.nodes):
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


def _try_other_sizes(diagnosis: Diagnosis, given: TorchReference) -> None:
    resizer = Resizer(given.replay, given.arguments)

    def run(arguments: list[Any]) -> tuple[TorchReference, Run]:
        reference = TorchReference(given.graph, given.replay, arguments)
        result = diagnosis.run(reference)
        if not result.agrees:
            resizer.check_guards(arguments)
        return reference, result

    for reference, result in resizer.others(run):
        diagnosis.explain(reference, result)
    if unvaried := resizer.unvaried():
        diagnosis.note(f"No other size was found that PyTorch runs for {', '.join(unvaried)}.")
