"""`export`: reads its arguments, then captures, translates, lowers, narrows, verifies and saves."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any, NoReturn

import torch
from torch.export import ExportedProgram
from torch.onnx import OperatorExportTypes, TrainingMode

from onnxscript_ops import capture, targets
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import ledger, old_scripts, probes, saving, stages
from onnxscript_ops.exporter.narrowing import Narrowing
from onnxscript_ops.exporter.signature import Signature
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.importer.scripts import EXCLUSIVE
from onnxscript_ops.registry.declarations import overload_of


def export(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any],
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = True,
    dynamic_shapes: Any = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    report: bool = False,
    optimize: bool = True,
    verify: bool = False,
    profile: bool = False,
    dump_exported_program: bool = False,
    artifacts_dir: str | os.PathLike[str] = ".",
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    training: TrainingMode = TrainingMode.EVAL,
    operator_export_type: OperatorExportTypes = OperatorExportTypes.ONNX,
    do_constant_folding: bool = True,
    custom_opsets: Mapping[str, int] | None = None,
    export_modules_as_functions: Any = False,
    autograd_inlining: bool = True,
    target: str = targets.DEFAULT_TARGET,
    precision: str | None = None,
    samples: Iterable[object] | None = None,
    tolerance: float | None = None,
    metadata: bool = True,
    assumptions: str = "check",
    assume_finite: bool = False,
    state: bool | None = None,
    compare: bool = True,
) -> torch.onnx.ONNXProgram:
    """Export a model to an ONNX graph that gives PyTorch's results, or raise ExportError.

    The arguments are those of `torch.onnx.export`, and these:

    Args:
        target: The runtime that the graph is for. "onnxruntime" works round what its CPU provider
            lacks or gets wrong; "onnx" writes whatever the standard allows.
        precision: "float16", "int8" or "int4": narrow as much as `tolerance` allows. The program's
            `precision` reports on it. "float32" narrows nothing.
        samples: More inputs like `args`, on which the error is measured besides the example.
        tolerance: The relative error that each output may have. By default it is 0.01 for float16,
            0.1 for int8 and 0.25 for int4.
        assumptions: What to do where the graph holds only for some inputs. "check" has it stop at
            others, "refuse" raises ExportError, and "ignore" writes no checks.
        metadata: Whether each node says which operator, module and source line it comes from.
        assume_finite: Write no guard against NaN, infinity, a fully masked row of attention or a
            negative index of an embedding.
        state: For a model whose writes change its later calls, which is refused by default. True
            makes them inputs, and outputs named `next.<path>`. False exports the first call.
        compare: Whether to run the model on the example, and hold the captured program against it.
    """
    arguments = dict(locals())
    probes.require_fit_torch()
    if not dynamo:
        return old_scripts.with_old_defaults(export, arguments)
    narrowing = Narrowing.asked(precision, samples, tolerance, verbose)
    _refuse_unsupported_arguments(narrows=narrowing is not None, **arguments)
    runtime = targets.find(target)
    opset = targets.checked_opset(runtime, opset_version)
    builder = Builder(opset, optimize=optimize and do_constant_folding, assume_finite=assume_finite)
    table = {overload_of(op): function for op, function in (custom_translation_table or {}).items()}
    if f is not None and not hasattr(f, "write"):
        saving.destination_of(f)  # a bad path fails now, and not after the work
    edges = Signature(
        model, args, kwargs, input_names, output_names, dynamic_shapes, dynamic_axes, state
    )
    weights_are_fixed = export_params and not keep_initializers_as_inputs

    run = stages.Stages(model, edges, runtime, builder, table, narrowing, assumptions, verbose)
    with EXCLUSIVE, capture.paused_collector():
        captured = run.capture(compare)
        run.choose_opset(captured, is_given=opset_version is not None)
        run.plan_narrowing(captured)
        if dump_exported_program:
            stages.dump(captured, artifacts_dir)
        translated = run.translate(captured, custom_opsets)
        program = run.lower(captured, translated, weights_are_fixed)
    run.narrow(program, with_sources=metadata)
    if verify:
        run.verify(captured, program)
    if not metadata:
        stages.strip_metadata(program.model.graph)
    if not weights_are_fixed:
        run.make_weights_inputs(program.model.graph, keep_values=export_params)
    if f is not None:
        run.save(program, f, external_data)
    edges.register_objects()
    return program


def _refuse_unsupported_arguments(
    *,
    narrows: bool,
    report: bool,
    profile: bool,
    training: TrainingMode,
    operator_export_type: OperatorExportTypes,
    export_modules_as_functions: object,
    assumptions: str,
    autograd_inlining: bool,
    dynamic_axes: object,
    dynamic_shapes: object,
    keep_initializers_as_inputs: bool,
    export_params: bool,
    **supported: object,
) -> None:
    def refuse(argument: str, reason: str) -> NoReturn:
        raise ExportError(f"The argument `{argument}` cannot be honoured: {reason}.")

    if report:
        refuse("report", "the error lists what is unsupported, and verify=True checks results")
    if profile:
        refuse("profile", "run a profiler such as cProfile around the call")
    if training == TrainingMode.TRAINING:
        refuse("training", "call model.train() instead")
    if operator_export_type != OperatorExportTypes.ONNX:
        reason = "only standard operators are written; use custom_translation_table for others"
        refuse("operator_export_type", reason)
    if export_modules_as_functions:
        refuse("export_modules_as_functions", "each node's metadata has its module's path instead")
    if assumptions not in ledger.POLICIES:
        refuse("assumptions", f"it is one of {ledger.POLICIES}")
    if not autograd_inlining:
        refuse("autograd_inlining", "torch.export always inlines")
    if dynamic_axes and dynamic_shapes:
        refuse("dynamic_axes", "give it or dynamic_shapes, not both")
    if narrows and (keep_initializers_as_inputs or not export_params):
        reason = "a tolerance holds only for the weights that it was measured with, so store them"
        refuse("precision", reason)
