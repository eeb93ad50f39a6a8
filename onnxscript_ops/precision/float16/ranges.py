"""What must stay in float32 because its values come near the ends of float16's range."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.precision.operators import (
    ARITHMETIC,
    is_matrix,
    is_one_of,
    operands,
    stored_source,
)
from onnxscript_ops.precision.probing import Probe
from onnxscript_ops.precision.running import GROWTH, Sample, contents

_HALF = torch.finfo(torch.float16)
#: A sample's values must be this many times inside the range.
_ROOM = 16
#: Float inputs are also scaled up and down by this, which shows what grows faster than they do.
_STRESS = 8
_DRIFT = 0.7 * GROWTH
_AGES = "its values grow or shrink from call to call, and would leave the range"
_LENGTHENS = "its values grow or shrink with a dynamic axis, and would leave the range"

Peaks: TypeAlias = dict[str, torch.Tensor]


def out_of_range(model: ir.Model, samples: Sequence[Sample]) -> tuple[dict[str, str], set[str]]:
    """Why each node is out of range, by its name, and the names of the nodes that are tried."""
    touched = {
        str(node.name): [
            str(x.name) for x in (*operands(node).values(), *node.outputs) if x.const_value is None
        ]
        for node in model.graph.all_nodes()
        if is_one_of(node, ARITHMETIC) and node.outputs[0].dtype == ir.DataType.FLOAT
        if len(node.outputs) == 1
    }
    tables = dict(_tables_at_their_largest(model.graph))
    probe = Probe(model.clone(), {name: 1 for names in touched.values() for name in names}, tables)
    faults: dict[str, str] = {}
    reached: set[str] = set()
    runs = [probe.run(sample.inputs) for sample in samples]
    for peaks, nodes in runs:
        reached |= nodes
        faults = dict(_faults(peaks, _ROOM)) | faults
    for sample in (x for x in samples if any(t.is_floating_point() for t in x.inputs)):
        for factor in (_STRESS, 1 / _STRESS):
            scaled = [x * factor if x.is_floating_point() else x for x in sample.inputs]
            with contextlib.suppress(runtimes.RunError):  # the graph takes no such inputs
                faults = dict(_faults(probe.run(scaled)[0], _ROOM / _STRESS)) | faults
    for sample, (peaks, _) in zip(samples, runs):
        if sample.earlier:
            grown = _drifting(probe.run(sample.earlier.inputs)[0], peaks)
            faults = dict.fromkeys(grown, _AGES) | faults
    smallest = min(range(len(samples)), key=lambda place: _bulk(samples[place]))
    if tables:
        with contextlib.suppress(runtimes.RunError):
            peaks, _ = probe.run(samples[smallest].inputs, tables)
            faults = dict(_faults(peaks, _ROOM / _STRESS)) | faults
    for longer in _lengthened(model.graph, samples[smallest].inputs):
        with contextlib.suppress(runtimes.RunError):
            grown = _drifting(runs[smallest][0], probe.run(longer)[0])
            faults = dict.fromkeys(grown, _LENGTHENS) | faults
    reasons = {
        node: reason
        for node, names in touched.items()
        if (reason := next((faults[name] for name in names if name in faults), None))
    }
    seen = {name for peaks, _ in runs for name, peak in peaks.items() if peak.any()}
    # Such as an expert that was given no token, or a layer whose example is all zeros.
    idle = {node for node, (*given, _) in touched.items() if given and seen.isdisjoint(given)}
    return reasons, reached - idle


def _tables_at_their_largest(graph: ir.Graph) -> Iterator[tuple[str, torch.Tensor]]:
    """Each embedding with its largest row in every place, which no sample may have looked up."""
    for name, table in graph.initializers.items():
        readers = (x for x in table.consumers() if x.op_type == "Gather")
        axes = {
            x.attributes.get_int("axis", 0) for x in readers if stored_source(x.inputs[1]) is None
        }
        if len(axes) == 1 and table.dtype == ir.DataType.FLOAT and is_matrix(table):
            rows = contents(table).movedim(axis := axes.pop(), 0)
            if rows.numel():
                largest = rows[rows.flatten(1).norm(dim=1).argmax()]
                yield name, largest.expand_as(rows).movedim(0, axis).contiguous()


def _bulk(sample: Sample) -> tuple[bool, int]:
    """A key that orders samples by size. An empty input cannot be lengthened, so it comes last."""
    sizes = [x.numel() for x in sample.inputs]
    return 0 in sizes, sum(sizes)


def _lengthened(graph: ir.Graph, inputs: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The inputs repeated along each dynamic axis in turn. Sums then grow, and means do not."""
    if any(node.domain for node in graph.all_nodes()):  # its kernels may take a length on trust
        return
    shapes = [list(x.shape or ()) for x in graph.inputs]
    for axis in dict.fromkeys(n for shape in shapes for n in shape if not isinstance(n, int)):
        yield [
            x.repeat([GROWTH if n == axis else 1 for n in shape]) if shape else x
            for x, shape in zip(inputs, shapes)
        ]


def _drifting(before: Peaks, after: Peaks) -> Iterator[str]:
    """The values that have grown or shrunk nearly in proportion to a length or an age."""
    for name in before.keys() & after.keys():
        low, high = sorted((before[name].item(), after[name].item()))
        if low and high > _DRIFT * low:
            yield name


def _faults(peaks: Peaks, room: float) -> Iterator[tuple[str, str]]:
    for name, peak in peaks.items():
        if peak.item() * room > _HALF.max:
            yield name, "its values would overflow, or come too near to it"
        elif 0 < peak.item() < _HALF.smallest_normal * room:
            yield name, "its values would underflow, or come too near to it"
