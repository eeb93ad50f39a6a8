"""Writes a model as one file, or as a graph and its external data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxscript_ops.exporter.one_file import write_one_file

#: Protobuf holds 2 GB, and the graph needs some of that. `torch.onnx` draws the line here too.
MOST_BYTES_IN_ONE_FILE = 1536 << 20
#: Windows maps files in steps of this, and it is a whole number of pages everywhere else.
PAGE = 1 << 16
#: Padding would add over a sixteenth to a smaller weight.
_LARGEST_UNALIGNED = 16 * PAGE - 1


def write(
    model: ir.Model,
    path: Path,
    *,
    include_initializers: bool = True,
    keep_initializers_as_inputs: bool = False,
    external_data: bool | None = None,
) -> None:
    """Write a model with the options of `torch.onnx.ONNXProgram.save`, and aligned weights."""
    graph = model.graph
    with _restored(graph):
        if keep_initializers_as_inputs:
            inputs = set(graph.inputs)
            graph.inputs.extend(x for x in graph.initializers.values() if x not in inputs)
        if not include_initializers:
            graph.initializers.clear()
        stored = (x.const_value for x in graph.initializers.values())
        size = sum(tensor.nbytes for tensor in stored if tensor is not None)
        if not external_data and size <= MOST_BYTES_IN_ONE_FILE:
            return write_one_file(model, path)
        data = data_of(path).name
        ir.save(model, path, external_data=data, alignment=PAGE, align_threshold=_LARGEST_UNALIGNED)


def data_of(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


@contextlib.contextmanager
def _restored(graph: ir.Graph) -> Iterator[None]:
    initializers, inputs = dict(graph.initializers), len(graph.inputs)
    try:
        yield
    finally:
        graph.initializers.update(initializers)
        del graph.inputs[inputs:]
