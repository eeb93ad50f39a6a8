"""`export`: capture, translate, clean up, name, check, save."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.onnx import OperatorExportTypes, TrainingMode

from onnxscript_ops import capture, targets
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import checking, ledger, old_scripts, saving, signature
from onnxscript_ops.exporter.program import Program
from onnxscript_ops.exporter.progress import stage
from onnxscript_ops.graph.builder import EXCLUSIVE, Builder
from onnxscript_ops.lowering import listing_all_refusals, lower
from onnxscript_ops.ops.block_quantization import opset_for_blocks
from onnxscript_ops.registry.declarations import overload_of
from onnxscript_ops.translation import walk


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
    metadata: bool = True,
    assumptions: str = "check",
    assume_finite: bool = False,
    state: bool = False,
) -> torch.onnx.ONNXProgram:
    """Export a model to an ONNX graph that gives PyTorch's results, or raise ExportError.

    The arguments are those of `torch.onnx.export`, and these:

    Args:
        target: The runtime that the graph is for. "onnxruntime" works round what its CPU provider
            lacks or gets wrong; "onnx" writes whatever the standard allows.
        assumptions: What to do where the graph holds only for some inputs. "check" has it stop at
            others, "refuse" raises ExportError, and "ignore" writes no checks.
        metadata: Whether each node says which operator, module and source line it comes from.
        assume_finite: Write no guard against NaN, infinity or a fully masked row of attention.
        state: Make what the model writes to into inputs, and outputs named `next.<path>`.
    """
    if not dynamo:
        return old_scripts.with_old_defaults(export, dict(locals()))
    _refuse(
        report=report and "the error lists what is unsupported, and verify=True checks results",
        profile=profile and "run a profiler such as cProfile around the call",
        training=training == TrainingMode.TRAINING and "call model.train() instead",
        operator_export_type=operator_export_type != OperatorExportTypes.ONNX
        and "only standard operators are written; use custom_translation_table for others",
        export_modules_as_functions=export_modules_as_functions
        and "each node's metadata has its module's path instead",
        assumptions=assumptions not in ledger.POLICIES and f"it is one of {ledger.POLICIES}",
        autograd_inlining=not autograd_inlining and "torch.export always inlines",
        dynamic_axes=dynamic_axes and dynamic_shapes and "give it or dynamic_shapes, not both",
    )
    runtime = targets.find(target)
    builder = Builder(
        targets.checked_opset(runtime, opset_version),
        optimize=optimize and do_constant_folding,
        assume_finite=assume_finite,
    )
    table = {overload_of(op): function for op, function in (custom_translation_table or {}).items()}
    if f is not None and not hasattr(f, "write"):
        saving.destination_of(f)
    if isinstance(model, torch.onnx.ExportableModule) and not (
        isinstance(args, torch.Tensor) or args or kwargs
    ):
        args, kwargs = model.example_arguments()
        input_names, output_names = (
            input_names or model.input_names(),
            output_names or model.output_names(),
        )
        dynamic_shapes = dynamic_shapes or model.dynamic_shapes()
    edges = signature.Signature(
        args, kwargs, input_names, output_names, dynamic_shapes, dynamic_axes, state
    )

    with EXCLUSIVE, capture.paused_collector():
        with stage("capturing", verbose):
            captured = edges.capture(model)
        if opset_version is None:
            builder.opset = max(builder.opset, opset_for_blocks(captured))
        if dump_exported_program:
            Path(artifacts_dir).mkdir(parents=True, exist_ok=True)
            torch.export.save(captured, Path(artifacts_dir, "onnx_export.pt2"))
        with (
            stage("translating", verbose, len(captured.graph.nodes)) as step,
            listing_all_refusals(builder, runtime),
        ):
            translated = walk.translate(
                captured,
                builder,
                table,
                just_captured=captured is not model,
                on_node=step,
                checked=assumptions != "ignore",
            )
        graph = translated.model.graph
        graph.opset_imports.update(
            {d: v for d, v in (custom_opsets or {}).items() if d in builder.domains}
        )
        with stage("cleaning up", verbose):
            fixed = export_params and not keep_initializers_as_inputs
            rearranged = lower(graph, builder, runtime, weights_are_fixed=fixed).rearranged
            if assume_finite:
                translated.model.metadata_props["assume_finite"] = "true"
            axes = ledger.input_axes(graph)
            edges.name(graph, captured)
            listed = ledger.settle(translated.model, axes, captured, assumptions)
            checking.check(translated.model)
    if written := list(dict.fromkeys([*translated.written, *edges.assigned])):
        advice = "" if state else "pass state=True to carry the model's own, or "
        warnings.warn(
            f"The model writes to {', '.join(written)}. The outputs take that into account, but "
            f"the next call does not: {advice}return the new values if you need them.",
            stacklevel=2,
        )

    program = Program(translated.model, captured, rearranged, captured is not model, edges.state)
    program.assumptions = listed
    if verify:
        from onnxscript_ops.verify import verify_export

        if captured is model:
            verify_export(program, *edges.examples(captured))
        else:
            verify_export(program, *edges.given, model=model)
    if not metadata:
        for node in graph.all_nodes():
            node.metadata_props.clear()
    if keep_initializers_as_inputs or not export_params:
        weights = [x for x in graph.initializers.values() if builder.tensors[x].value is None]
        graph.inputs.extend(weights)
        for weight in [] if export_params else weights:
            del graph.initializers[str(weight.name)]
    if f is not None:
        with stage("saving", verbose):
            if hasattr(f, "write"):
                f.write(ir.to_proto(program.model).SerializeToString())
            else:
                program.save(f, external_data=external_data)
    edges.register_objects()
    return program


def _refuse(**reasons: Any) -> None:
    for argument, reason in reasons.items():
        if reason:
            raise ExportError(f"The argument `{argument}` cannot be honoured: {reason}.")
