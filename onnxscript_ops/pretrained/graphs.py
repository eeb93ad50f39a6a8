"""The graphs of the hub's layout: `onnx/<part><suffix>.onnx`, and their external data."""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path

import onnx_ir as ir

from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.one_file import write_one_file
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.exporter.program import Program
from onnxscript_ops.exporter.serialization import PAGE
from onnxscript_ops.precision.goal import Goal, OfFirstOutput
from onnxscript_ops.pretrained.options import Options
from onnxscript_ops.pretrained.parts import Part, held_to
from onnxscript_ops.verifier.errors import one_line

#: The suffix of each precision, by which Transformers.js chooses a file.
SUFFIXES = {"float32": "", "float16": "_fp16", "int8": "_quantized", "int4": "_q4"}
#: One file is the easier to use, but it is written through two more copies of its weights.
_LARGEST_SINGLE_FILE = 256 << 20
#: A browser reads a file into one buffer, which holds less than 2 GiB.
_LARGEST_CHUNK = 2_000_000_000
#: Shape inference reads small constants, and cannot if they are external.
_SMALLEST_EXTERNAL = 1024


def file_of(part: str, precision: str) -> str:
    return f"onnx/{part}{SUFFIXES[precision]}.onnx"


def data_of(graph: Path) -> list[Path]:
    chunks: list[Path] = []
    while (chunk := _chunk(graph, len(chunks))).exists():
        chunks.append(chunk)
    return chunks


def _chunk(graph: Path, index: int) -> Path:
    return graph.with_name(f"{graph.name}_data" + f"_{index}" * (index > 0))


def write(part: Part, goal: Goal, folder: Path, options: Options) -> list[str]:
    """Export one part at one precision, and return notes for the user."""
    file, notes = file_of(part.name, goal.precision), []
    try:
        model, warned = _exported(part, goal, options)
    except ExportError as error:
        if part.plainer is None:
            raise
        model, warned = _exported(part.plainer, goal, options)
        notes.append(f"{file} takes only the processor's size of picture: {one_line(error)}.")
    _save(model, folder / file)
    return notes + [f"{file}: {warning}" for warning in warned]


def as_written(part: Part, path: Path) -> Part:
    """The part as its file has it, which may be the one with fewer dynamic axes."""
    if part.plainer is not None:
        with contextlib.suppress(Exception):  # the check reports a damaged file
            shapes = {x.name: x.shape or () for x in ir.load(path).graph.inputs}
            if isinstance(list(shapes["pixel_values"])[-1], int):
                return part.plainer
    return part


def _exported(part: Part, goal: Goal, options: Options) -> tuple[ir.Model, list[str]]:
    """The exported model, and what the export warns of, such as inputs at which it stops."""
    example, *others = held_to(part.calls, goal)
    if goal.precision != "float32":
        options = options | Options(
            precision=goal.precision,
            tolerance=OfFirstOutput(goal.tolerance) if part.has_cache else goal.tolerance,
            samples=[(list(call.inputs.values()),) for call in others],
        )
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("ignore", "Axis .* because the model needs the two to be equal")
        program = export(
            part.module,
            (list(example.inputs.values()),),
            input_names=list(example.inputs),
            output_names=list(example.outputs),
            dynamic_shapes=([part.axes[name] or None for name in example.inputs],),
            metadata=False,  # it has paths of this computer, and the folder is for publishing
            state=False,  # see `calling`
            **options,
        )
    assert isinstance(program, Program)
    limits = [x.condition for x in program.assumptions if not x.raises]
    if part.plainer is not None and limits:
        try:
            for call in others:
                program(list(call.inputs.values()))
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            raise ExportError(f"it would need {limits[0]}") from error
        finally:
            program.release()
    return program.model, [str(x.message) for x in warned if x.category is UserWarning]


def _save(model: ir.Model, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    weights = [
        (value, tensor)
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.nbytes >= _SMALLEST_EXTERNAL
    ]
    if sum(tensor.nbytes for _, tensor in weights) > _LARGEST_SINGLE_FILE:
        chunks: list[list[tuple[ir.Value, ir.TensorProtocol]]] = []
        room = 0
        for value, tensor in weights:
            if tensor.nbytes > room:
                chunks.append([])
                room = _LARGEST_CHUNK
            chunks[-1].append((value, tensor))
            room -= tensor.nbytes
        for index, chunk in enumerate(chunks):
            values, tensors = zip(*chunk)
            name = _chunk(path, index).name
            stored = ir.external_data.convert_tensors_to_external(
                tensors, path.parent, name, alignment=PAGE
            )
            for value, external in zip(values, stored):
                value.const_value = external
    write_one_file(model, path)
