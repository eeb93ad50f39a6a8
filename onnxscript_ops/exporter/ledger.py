"""The assumptions that a finished graph checks: their list, their names and the warning."""

from __future__ import annotations

import dataclasses
import json
import re
import warnings

import onnx_ir as ir
from torch.export import ExportedProgram

from onnxscript_ops.capture.tracing import REASONS
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.naming import Names
from onnxscript_ops.graph import checks
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.origin import UNKNOWN_SOURCE
from onnxscript_ops.torch_adapter.decisions import Kind

POLICIES = ("check", "refuse", "ignore")
METADATA_KEY = "assumptions"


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
    """Where our name for each dynamic size comes from, before the user's takes its place."""
    sizes = ((size, (x, axis)) for x in graph.inputs for axis, size in enumerate(x.shape or ()))
    return {str(size): place for size, place in reversed(list(sizes)) if not isinstance(size, int)}


def settle(
    model: ir.Model, axes: dict[str, tuple[ir.Value, int]], captured: ExportedProgram, policy: str
) -> list[Assumption]:
    """Name the checks, list them in the metadata, and warn or refuse as the policy says."""

    def users_name(match: re.Match[str]) -> str:
        if match[0] not in axes:
            return match[0]
        value, axis = axes[match[0]]
        label = str(value.shape[axis])  # type: ignore[index]
        return f"{value.name}.shape[{axis}]" if label == match[0] else label

    causes: dict[Assumption, str] = {}
    names = Names()
    for node in filter(is_check, model.graph.all_nodes()):
        facts = node.metadata_props
        condition = re.sub(r"\bd\d+\b", users_name, facts.pop(checks.CONDITION))
        cause, source = facts.pop(checks.CAUSE), facts.get("source") or UNKNOWN_SOURCE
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
        warnings.warn(
            f"The graph stops, where PyTorch gives a result, unless these hold:{''.join(lines)}",
            stacklevel=3,
        )
    return list(causes)
