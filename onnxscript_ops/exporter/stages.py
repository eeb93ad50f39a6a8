"""The stages of one export, which `pipeline.export` runs in order."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from onnxscript_ops import errors
from onnxscript_ops.exporter import checking, ledger
from onnxscript_ops.exporter.long_loops import judge_of_loops
from onnxscript_ops.exporter.narrowing import Model, Narrowing
from onnxscript_ops.exporter.program import Program
from onnxscript_ops.exporter.progress import stage
from onnxscript_ops.exporter.signature import Signature
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering import Target, listing_all_refusals, lower
from onnxscript_ops.ops.block_quantization import opset_for_blocks
from onnxscript_ops.translation import walk
from onnxscript_ops.verifier import verify_export


@dataclasses.dataclass
class Stages:
    """Holds what the stages share. Each method is one stage."""

    model: Model
    edges: Signature
    target: Target
    builder: Builder
    table: Mapping[object, Callable[..., object]]
    narrowing: Narrowing | None
    assumptions: str
    verbose: bool | None

    def capture(self, compare: bool) -> ExportedProgram:
        with stage("capturing", self.verbose):
            # Narrowing chooses node by node, which it can do only where a loop is unrolled.
            judge = (
                None if self.narrowing else judge_of_loops(self.target, self.builder, self.table)
            )
            return self.edges.capture(self.model, compare, judge)

    def choose_opset(self, captured: ExportedProgram, is_given: bool) -> None:
        """Raise the default opset to one that has the graph's quantized types."""
        if not is_given:
            self.builder.opset = max(self.builder.opset, opset_for_blocks(captured))
        if self.narrowing:
            self.builder.opset = self.narrowing.opset(self.builder.opset, is_given, self.target)

    def plan_narrowing(self, captured: ExportedProgram) -> None:
        """Run the model on the samples, and choose what to quantize before lowering."""
        if self.narrowing:
            self.target = self.narrowing.prepare(
                self.model,
                captured,
                self.edges,
                self.builder,
                self.target,
                self.table,
                self._checks,
            )

    def translate(
        self, captured: ExportedProgram, custom_opsets: Mapping[str, int] | None
    ) -> walk.Translated:
        with (
            stage("translating", self.verbose, len(captured.graph.nodes)) as step,
            listing_all_refusals(self.builder, self.target),
        ):
            translated = walk.translate(
                captured,
                self.builder,
                self.table,
                just_captured=captured is not self.model,
                on_node=step,
                checked=self._checks,
            )
        translated.model.graph.opset_imports.update(
            {d: v for d, v in (custom_opsets or {}).items() if d in self.builder.domains}
        )
        return translated

    def lower(
        self, captured: ExportedProgram, translated: walk.Translated, weights_are_fixed: bool
    ) -> Program:
        """Run the target's passes, name the graph's values and checks, and validate it."""
        model, graph = translated.model, translated.model.graph
        with stage("cleaning up", self.verbose), _faults_explained():
            lowered = lower(graph, self.builder, self.target, weights_are_fixed=weights_are_fixed)
            if self.builder.assume_finite:
                model.metadata_props["assume_finite"] = "true"
            axes = ledger.input_axes(graph)
            self.edges.name(graph, captured)
            assumptions = ledger.settle(model, axes, captured, self.assumptions)
            checking.check(model)
        if translated.written_inputs:
            errors.warn(
                f"The model writes to {', '.join(translated.written_inputs)}. The outputs take "
                "that into account, but a graph leaves its inputs as they are: return the new "
                "values if you need them."
            )
        just_captured = captured is not self.model
        example = self.edges.given if just_captured else None
        program = Program(
            model, captured, lowered.rearranged, just_captured, self.edges.state, example
        )
        program.assumptions = assumptions
        return program

    def narrow(self, program: Program, with_sources: bool) -> None:
        if self.narrowing:
            program.precision = self.narrowing.finish(program.model, self.target, with_sources)

    def verify(self, captured: ExportedProgram, program: Program) -> None:
        if isinstance(self.model, ExportedProgram):
            verify_export(program, *self.edges.examples(captured))
        else:
            verify_export(program, *self.edges.given, model=self.model)

    def make_weights_inputs(self, graph: ir.Graph, keep_values: bool) -> None:
        weights = [x for x in graph.initializers.values() if self.builder.tensors[x].value is None]
        graph.inputs.extend(weights)
        for weight in [] if keep_values else weights:
            del graph.initializers[str(weight.name)]

    def save(
        self, program: Program, f: str | os.PathLike[str] | IO[bytes], external_data: bool
    ) -> None:
        with stage("saving", self.verbose):
            if hasattr(f, "write"):
                f.write(ir.to_proto(program.model).SerializeToString())
            else:
                program.save(f, external_data=external_data)

    @property
    def _checks(self) -> bool:
        return self.assumptions != "ignore"


@contextlib.contextmanager
def _faults_explained() -> Iterator[None]:
    """No code of the user's runs in a pass, so such an error is a fault of our own."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError) as error:
        raise errors.ExportError(
            "The model was translated, but a pass over its graph has failed. The fault is the "
            "exporter's, and not the model's.\n  What to do: pass optimize=False, which leaves out "
            "most passes, and report the error that is this one's cause."
        ) from error


def dump(captured: ExportedProgram, folder: str | os.PathLike[str]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.export.save(captured, Path(folder, "onnx_export.pt2"))


def strip_metadata(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        node.metadata_props.clear()
