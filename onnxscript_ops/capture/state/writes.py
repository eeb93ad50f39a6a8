"""Which of its attributes a model writes to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.state.attributes import Attribute, attributes
from onnxscript_ops.torch_compat import storage_of, trees

Contents = dict[trees.Path, Any]


def stored_tensors(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, torch.Tensor]]:
    """Each placeholder that stands for one of the model's tensors, with that tensor."""
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders):
        if isinstance(x := stored.get(spec.target or ""), torch.Tensor):
            yield node, x


def written_in_place(program: ExportedProgram) -> set[int]:
    """The storages of the model's tensors that the program writes to."""
    written = torch_compat.written_storages(program.graph_module)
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
    def is_same(a: object, b: object) -> bool:
        return a is b or (type(a) is type(b) and type(a) in (int, float, bool) and a == b)

    return [keys for keys in {**before, **after} if not is_same(before.get(keys), after.get(keys))]
