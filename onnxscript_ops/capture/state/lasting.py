"""Whether what a model leaves written can change the results of a later call."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.control_flow import Conversion, Site
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.tables import DynamicDict
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot
from onnxscript_ops.capture.overrides import draws
from onnxscript_ops.capture.reference import Reference, Written
from onnxscript_ops.capture.state.attributes import LISTED_WEIGHTS
from onnxscript_ops.capture.state.dataflow import INPUTS, Dataflow
from onnxscript_ops.capture.tracer.recording import Recording
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import SYMBOLS, storage_of, written_storages

_MOST_NAMED = 4


@dataclasses.dataclass
class Write:
    """Something that the model leaves changed."""

    path: str
    line: tuple[str, int] | None
    #: Whether the graph reads the earlier value. If not, a later call's Python still may.
    is_read: bool
    #: The branch or loop that makes the write, if the example does not.
    site: Site | None
    #: Whether the written value may differ from call to call.
    varies: bool = True
    #: The object, the key and the value, if the write is an assignment.
    assignment: tuple[object, Any, object] | None = None
    #: Whether the write advances one of Python's or NumPy's random number generators.
    is_a_draw: bool = False


def lasting_writes(
    conversion: Conversion,
    snapshot: Snapshot,
    changes: dict[Place, Any],
    inputs: Snapshot,
    result: object,
    reference: Reference | None,
) -> list[Write]:
    """The writes that a finished trace has left in the model. Writes to its inputs do not count."""
    recording = conversion.recording
    apart = {*inputs.saved, id(torch.default_generator)}
    changes = {
        place: x
        for place, x in changes.items()
        if place.owner not in apart
        and not draws.is_python_generator(snapshot, place)
        and not snapshot.name_of(place).startswith(LISTED_WEIGHTS)
    }
    if not changes and not recording.has_written:
        return []
    flow = _dataflow(recording, inputs)
    read = flow.of(result) | flow.checked
    real = {storage_of(fake): storage_of(x) for fake, x in recording.real.values()}
    writes = []

    def varies(key: Written, sources: int, looks_like_a_cache: bool) -> bool:
        if reference is not None and key in reference.written:
            return bool(sources & INPUTS) or key in reference.drifting
        return bool(sources & INPUTS) or not looks_like_a_cache

    def unseen(key: Written, site: Site | None) -> Site | None:
        return None if reference is None or key in reference.written else site

    for x in [x for x in snapshot.seen.values() if issubclass(type(x), torch.Tensor)]:
        if id(x) in snapshot.holders and flow.is_written(x):
            own, key = flow.roots_of(x), real.get(storage_of(x), storage_of(x))
            is_varying = varies(key, flow.of(x), looks_like_a_cache=not flow.of(x) & own)
            site = unseen(key, recording.writers.get(storage_of(x)))
            path, line = snapshot.described(snapshot.holders[id(x)])
            writes.append(Write(path, line, bool(own & read), site, is_varying))
    # A branch that builds a table anew notes the table's size beside it.
    building = {conversion.writers.get(place) for place, x in changes.items() if _tensors_in(x)}
    in_tables = {
        id(vars(part)): snapshot.holders[key]
        for key, table in snapshot.seen.items()
        if type(table) is DynamicDict
        for part in vars(table).values()
        if isinstance(part, DynamicList)
    }
    for place, value in changes.items():
        before, site = snapshot.before(place), conversion.writers.get(place)
        new, old = flow.of(_parts_of(value)), flow.roots_of(_parts_of(before))
        is_new = not isinstance(before, int | float | list) and not new & old
        is_varying = varies(place, new, is_new or (site is not None and site in building))
        assignment = snapshot.saved[place.owner][0], place.key, value
        path, line = snapshot.described(in_tables.get(place.owner, place))
        is_read = bool(old & read) or place.owner in in_tables  # a dict's entry takes no probe
        writes.append(Write(path, line, is_read, unseen(place, site), is_varying, assignment))
    return writes


def _dataflow(recording: Recording, inputs: Snapshot) -> Dataflow:
    if (tracer := recording.tracer) is None:
        return Dataflow(torch.nn.Module(), torch.fx.Graph(), {})
    given = {storage_of(x) for x in inputs.seen.values() if issubclass(type(x), torch.Tensor)}
    stored = {}
    for node in tracer.graph.nodes:
        if node.op != "call_function" and isinstance(x := node.meta.get("val"), torch.Tensor):
            if node.op == "get_attr":
                stored[node] = [operator.attrgetter(node.target)(tracer.root), x]
            elif storage_of(x) not in given:
                stored[node] = [x]
    return Dataflow(tracer.root, tracer.graph, stored)


def written_state(program: ExportedProgram) -> list[Write]:
    """The tensors that a program which was captured elsewhere reads, and then writes to."""
    signature, graph = program.graph_signature, program.graph
    specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs))
    stored = {
        node: [node.meta["val"]]
        for node, spec in specs.items()
        if spec.kind != InputKind.USER_INPUT and isinstance(node.meta.get("val"), torch.Tensor)
    }
    assigned = {spec.target for spec in signature.output_specs} - {None}
    if not assigned and not written_storages(program.graph_module):
        return []
    flow = Dataflow(program.graph_module, graph, stored)
    pairs = zip(signature.output_specs, graph.output_node().args[0])  # type: ignore[arg-type]
    read = flow.of([x for spec, x in pairs if spec.kind == OutputKind.USER_OUTPUT])
    return [
        Write(str(specs[node].target), None, True, None)
        for node, (x,) in stored.items()
        if flow.roots_of(x) & read and (flow.is_written(x) or specs[node].target in assigned)
    ]


def refusal(writes: list[Write], is_carried: bool) -> ExportError:
    what = _described(writes)
    way_out = (
        "pass state=True to carry it from call to call, or state=False for the first call alone"
    )
    if is_carried:
        what += ", but it is not carried"
        way_out = "keep it as a tensor or a Python number in an attribute of a module"
    return failures.refusal(writes[0].line, what, way_out)


def refusal_of_program(writes: list[Write]) -> ExportError:
    way_out = (
        "export the module with state=True to carry it from call to call, or pass state=False "
        "(--no-state on the command line) for the first call alone"
    )
    return failures.refusal(writes[0].line, _described(writes), way_out)


def _described(writes: list[Write]) -> str:
    paths = ", ".join(dict.fromkeys(f"`{write.path}`" for write in writes[:_MOST_NAMED]))
    return f"it writes to {paths}, and a later call's results depend on that"


def _parts_of(value: object) -> list[object]:
    """The tensors and symbols that can be reached from a value."""
    return [x for x in Snapshot.parts_of(value) if issubclass(type(x), (torch.Tensor, *SYMBOLS))]


def _tensors_in(value: object) -> list[object]:
    return [x for x in _parts_of(value) if issubclass(type(x), torch.Tensor)]
