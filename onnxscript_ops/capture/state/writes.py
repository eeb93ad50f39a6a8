"""Which of its attributes a model writes to."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops import torch_adapter
from onnxscript_ops.capture.state.attributes import Attribute, attributes, contents
from onnxscript_ops.torch_adapter import storage_of, trees

Contents = dict[trees.Path, Any]


def stored_tensors(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, torch.Tensor]]:
    """Each placeholder that stands for one of the model's tensors, with that tensor."""
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders):
        if isinstance(x := stored.get(spec.target or ""), torch.Tensor):
            yield node, x


def written_in_place(program: ExportedProgram) -> set[int]:
    """The memory of those that it writes to."""
    written = torch_adapter.written_storages(program.graph_module)
    pairs = stored_tensors(program)
    return {storage_of(x) for node, x in pairs if storage_of(node.meta["val"]) in written}


def snapshot(model: torch.nn.Module, read: Callable[[Any], Contents]) -> dict[Attribute, Contents]:
    known: dict[int, Contents] = {}  # every layer may hold the same configuration
    held = dict(attributes(model))
    for value in held.values():
        if id(value) not in known:
            known[id(value)] = read(value)
    return {attribute: known[id(value)] for attribute, value in held.items()}


def changed(before: Contents, after: Contents) -> list[trees.Path]:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and type(a) in (int, float, bool) and a == b)

    return [keys for keys in {**before, **after} if not is_same(before.get(keys), after.get(keys))]


def _tensors(value: Any) -> Contents:
    """Quicker than `contents`, since every export pays for it."""
    if isinstance(value, torch.Tensor):
        return {(): value}
    if not isinstance(value, list | tuple | dict) or not value:
        return {}
    items = value.values() if isinstance(value, dict) else value
    if not any(isinstance(x, torch.Tensor | list | tuple | dict) for x in items):
        return {}
    return {keys: x for keys, x in contents(value).items() if isinstance(x, torch.Tensor)}


@dataclasses.dataclass
class _Notes:
    before: dict[Attribute, Contents] = dataclasses.field(default_factory=dict)
    assigned: dict[Attribute, list[trees.Path]] = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[Callable[[ExportedProgram], list[str]]]:
    """Yields a function that lists the assignments which a later call would have read."""
    originals = snapshot(model, _tensors)
    notes = _Notes()

    def start(module: torch.nn.Module, args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            notes.before = snapshot(model, _tensors)

    def end(module: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            after = snapshot(model, _tensors)
            notes.assigned = {a: changed(notes.before.get(a, {}), after[a]) for a in after}

    def remembered(program: ExportedProgram) -> list[str]:
        read = {storage_of(x) for node, x in stored_tensors(program) if node.users}
        return [
            attribute.path_of(keys)
            for attribute, places in notes.assigned.items()
            for keys in places
            if attribute in originals
            and ((old := originals[attribute].get(keys)) is None or storage_of(old) in read)
        ]

    with model.register_forward_pre_hook(start, prepend=True), model.register_forward_hook(end):
        yield remembered
