"""The assumptions that a finished graph checks: their list, their names and the warning."""

from __future__ import annotations

import dataclasses
import json
import re

import onnx_ir as ir
from torch.export import ExportedProgram

from onnxscript_ops import errors
from onnxscript_ops.capture.driver import REASONS
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.naming import Names
from onnxscript_ops.graph import checks
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.numerics.indices import REQUIRED
from onnxscript_ops.origin import UNKNOWN_SOURCE

POLICIES = ("check", "refuse", "ignore")
METADATA_KEY = "assumptions"
_SIZE = re.compile(r"\bd\d+\b")


@dataclasses.dataclass(frozen=True)
class Assumption:
    """A condition under which the graph equals PyTorch. Where it fails, the graph stops."""

    #: A Python expression, in the names of the dynamic axes.
    condition: str
    #: `file:line`.
    source: str
    #: Whether the model itself raises where it fails.
    raises: bool = False


def input_axes(graph: ir.Graph) -> dict[str, tuple[ir.Value, int]]:
    """The input and the axis of each dynamic size, by our name for that size."""
    sizes = ((size, (x, axis)) for x in graph.inputs for axis, size in enumerate(x.shape or ()))
    return {str(size): place for size, place in reversed(list(sizes)) if not isinstance(size, int)}


def _in_users_names(condition: str, axes: dict[str, tuple[ir.Value, int]]) -> str:
    """The condition in the user's names. An axis with no name of its own is `x.shape[i]`."""
    sizes = {size: axes[size] for size in _SIZE.findall(condition) if size in axes}
    labels = {size: str(x.shape[axis]) for size, (x, axis) in sizes.items()}  # type: ignore[index]
    names = {
        size: f"{x.name}.shape[{axis}]"
        if labels[size] == size or list(labels.values()).count(labels[size]) > 1
        else labels[size]
        for size, (x, axis) in sizes.items()
    }
    return _SIZE.sub(lambda match: names.get(match[0], match[0]), condition)


def settle(
    model: ir.Model, axes: dict[str, tuple[ir.Value, int]], captured: ExportedProgram, policy: str
) -> list[Assumption]:
    """Name the checks, list them in the metadata, and warn or refuse as the policy says."""

    causes: dict[Assumption, str] = {}
    names = Names()
    for node in filter(is_check, model.graph.all_nodes()):
        facts = node.metadata_props
        condition = _in_users_names(facts.pop(checks.CONDITION), axes)
        cause, source = facts.pop(checks.CAUSE), facts.get("source") or UNKNOWN_SOURCE
        if cause != REQUIRED:
            causes[Assumption(condition, source, cause == Kind.ASSERTED)] = cause
        node.name = names.claim(f"assumption {condition} at {source}")
    if causes:
        model.metadata_props[METADATA_KEY] = json.dumps(list(map(dataclasses.asdict, causes)))
    reasons = captured.graph_module.meta.get(REASONS, {})
    lines = [
        f"\n  {entry.condition}, at {entry.source}"
        + (f": {reasons[entry.source]}" if entry.source in reasons else "")
        for entry, cause in causes.items()
        if cause == Kind.ASSUMED
    ]
    if lines and policy == "refuse":
        raise ExportError(
            f"The graph would equal PyTorch only where these hold:{''.join(lines)}\n"
            "  What to do: rewrite those lines with tensor operators or torch.cond, or pass "
            "assumptions='check' for a graph that stops at other inputs."
        )
    if lines:
        errors.warn(
            f"The graph stops, where PyTorch gives a result, unless these hold:{''.join(lines)}"
        )
    return list(causes)
