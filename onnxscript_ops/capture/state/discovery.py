"""Finds a model's state in its traces: what it is, and which axes vary."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.state import writes
from onnxscript_ops.capture.state.attributes import (
    MISSING,
    Attribute,
    as_tensor,
    contents,
    layout,
    number_type,
)
from onnxscript_ops.capture.state.carrier import Held, State, Variable
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import storage_of, trees


def has_grown(state: State, program: ExportedProgram) -> bool:
    """Add what a trace shows to the state.

    True if the model must be traced again, with new inputs.
    """
    if state.is_settled:
        return False
    if _add_writes(state, program, state.originals) or _add_axes(state, program):
        return True
    has_dropped, state.is_settled = _drop_unread(state, program), True
    state.tells_first_call = any(held.starts_unset for held in state.held.values())
    return has_dropped or state.tells_first_call


def _add_writes(state: State, program: ExportedProgram, originals: dict[Attribute, Any]) -> bool:
    count, has_new_layout = len(state.variables), False
    written = writes.written_in_place(program)
    _refuse_optimizers(originals, written)

    def add(attribute: Attribute, places: Any) -> None:
        first = originals[attribute]
        held = state.held.setdefault(attribute, Held(first, first))
        for keys, x in contents(held.like).items():
            if keys in places and keys not in held.variables:
                held.variables[keys] = Variable(_example(x), number_type(x) is not None)

    for attribute, (before, after, value) in state.changes.items():
        first = originals.setdefault(attribute, MISSING)
        if layout(before) != layout(after):
            if attribute in state.held and state.held[attribute].starts_unset:
                raise ExportError(
                    f"`{attribute.path}` cannot be state: a later call changes the number, dtype "
                    "or rank of its tensors. Keep one tensor there, and let an axis of it grow."
                )
            state.held[attribute], has_new_layout = Held(first, value), True
            # A plain number is the same after every first call. If it changes later, that shows.
            add(attribute, [k for k, x in after.items() if not isinstance(x, int | float)] or after)
            for keys, variable in state.held[attribute].variables.items():
                variable.dynamic = _dynamic_axes(after[keys])
        else:
            add(attribute, writes.changed(before, after))
    if written:
        owners: dict[int, Any] = {}
        for attribute, value in originals.items():
            for keys, x in contents(value).items():
                if isinstance(x, torch.Tensor) and storage_of(x) in written:
                    owner, path = owners.setdefault(storage_of(x), (value, attribute.path_of(keys)))
                    if owner is not value:
                        raise ExportError(
                            f"`{path}` and `{attribute.path_of(keys)}` cannot be state: they "
                            "share memory. Keep one of them, and take the view in forward."
                        )
                    add(attribute, [keys])
        if written - set(owners):
            raise ExportError(
                "The model writes to a tensor that is none of its attributes, and so cannot be "
                "state. Make it a buffer or an attribute of a module."
            )
    return has_new_layout or len(state.variables) != count


def _refuse_optimizers(originals: dict[Attribute, Any], written: set[int]) -> None:
    for attribute, value in originals.items():
        groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else []
        if any(storage_of(x) in written for group in groups for x in group["params"]):
            raise ExportError(
                f"`{attribute.path}` cannot be state: it is an optimizer, and takes steps. Pass "
                "state=False to export its first step, or write the update with tensor operators."
            )


def _example(x: object) -> torch.Tensor:
    """The value itself, or for one that is being traced, zeros of a size that it may have."""
    if isinstance(x, torch_compat.SYMBOLS):
        return torch.zeros((), dtype=number_type(x))
    if not isinstance(x, torch.Tensor) or not torch_compat.is_fake(x):
        return as_tensor(x).detach()
    hints = (n.node.hint if isinstance(n, torch.SymInt) else n for n in x.shape)
    return torch.zeros([2 if n is None else int(n) for n in hints], dtype=x.dtype, device=x.device)


def _dynamic_axes(x: object) -> set[int]:
    sizes = map(torch_compat.expression, getattr(x, "shape", ()))
    return {axis for axis, size in enumerate(sizes) if not isinstance(size, int)}


def _ends(state: State, program: ExportedProgram) -> dict[str, tuple[Any, Any]]:
    """For each variable, the nodes of its input and of its next value."""
    count = len(state.variables)
    inputs, outputs = (
        program.graph.find_nodes(op="placeholder"),
        program.graph.output_node().args[0],
    )
    pairs = zip(inputs[len(inputs) - count :], outputs[len(outputs) - count :])  # type: ignore[arg-type, index]
    return dict(zip(state.variables, pairs))


def _add_axes(state: State, program: ExportedProgram) -> bool:
    has_added = False
    for name, (_, result) in _ends(state, program).items():
        variable, sizes = state.variables[name], result.meta["val"].shape
        pairs = enumerate(zip(variable.example.shape, map(torch_compat.expression, sizes)))
        if new := {axis for axis, (was, now) in pairs if was != now} - variable.dynamic:
            variable.dynamic |= new
            has_added = True
    return has_added


def _drop_unread(state: State, program: ExportedProgram) -> bool:
    """Drop the variables that each call overwrites before it reads them, such as weight_norm's."""
    ends = _ends(state, program)

    def is_read(path: str) -> bool:
        return any(copy.users for copy in ends[path][0].users)

    for attribute, held in list(state.held.items()):
        kept: dict[trees.Path, Variable] = {
            keys: x for keys, x in held.variables.items() if is_read(attribute.path_of(keys))
        }
        if held.starts_unset and held.variables:
            continue  # the model may ask whether it is set
        held.variables = kept
        if not kept:
            del state.held[attribute]
    return len(state.variables) != len(ends)
