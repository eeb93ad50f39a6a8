"""Ordinary objects as inputs and outputs: torch.export sees dicts, the model its objects."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.effects.contents import slots_of
from onnxscript_ops.torch_compat import Args, Keywords, pytree, trees

_PLAIN = (torch.Tensor, int, float, str, *torch_compat.SYMBOLS)
#: For each class that we have registered, the integers in it that are inputs too.
_counters: dict[type, set[trees.Path]] = {}


def opened(tree: object) -> Any:
    """Inputs with each object as a dict of its tensors, numbers and strings."""
    return _opened(tree, (), is_output=False)


def opened_outputs(tree: object) -> Any:
    """Outputs with each object as a dict: of all its fields if it has any, or of its tensors."""
    return _opened(tree, (), is_output=True)


def closed(example: Any, tree: Any) -> Any:
    """The inverse of `opened`: copies of the example's objects, which hold the tree's values."""
    if _is_plain(example):
        return tree
    if not _is_listed(example) and (items := trees.children(example)) is not None:
        given = trees.children(tree) or {}
        return trees.with_children(example, list(map(closed, items.values(), given.values())))
    if not tree:
        return example
    parts = parts_of(example)
    new = {key: closed(parts[key], value) for key, value in tree.items()}
    if isinstance(example, Mapping) and not isinstance(example, MutableMapping):
        return type(example)({**parts, **new})  # type: ignore[call-arg]
    twin = copy.copy(example)
    if isinstance(example, MutableMapping):
        for name, held in getattr(twin, "__dict__", {}).items():
            if type(held) is dict:  # so that the copy does not share the example's items
                vars(twin)[name] = dict(held)
        twin.update(new)
    else:
        for name, value in new.items():
            object.__setattr__(twin, name, value)  # a dataclass may be frozen
    return twin


def holds_objects(tree: object) -> bool:
    return not all(map(_is_plain, pytree.tree_leaves(tree, _is_listed)))


@contextlib.contextmanager
def closing_inputs(model: torch.nn.Module, example: object) -> Iterator[set[trees.Path]]:
    """Have the model take opened inputs, and close them like the example `(args, kwargs)`.

    Yields the paths of the counters: integers in the objects that the model changes.
    """
    counters: set[trees.Path] = set()
    before: dict[trees.Path, Any] = {}

    def close(module: torch.nn.Module, args: Args, kwargs: Keywords) -> Any:
        before.update(trees.leaves_by_path((args, kwargs)))
        return closed(example, (args, kwargs))

    def count(module: torch.nn.Module, args: Args, kwargs: Keywords, output: Any) -> None:
        for path, now in trees.leaves_by_path(opened((args, kwargs))).items():
            if type(was := before.get(path)) is int and (type(now) is not int or now != was):
                counters.add(path)

    with contextlib.ExitStack() as stack:
        if holds_objects(example):
            stack.enter_context(
                model.register_forward_pre_hook(close, prepend=True, with_kwargs=True)
            )
            stack.enter_context(model.register_forward_hook(count, with_kwargs=True))
        yield counters


def opening_outputs(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    return model.register_forward_hook(lambda module, args, output: opened_outputs(output))


def leave_registered(tree: object, is_input: Callable[[trees.Path], bool]) -> None:
    """Register the classes of these inputs with pytree, so that they flatten to a graph's inputs.

    `torch.onnx.ONNXProgram` and the tools round it know no other way into an object.
    """
    leaves, structure = pytree.tree_flatten(tree, _is_listed)
    for path, x in zip(trees.paths(structure), leaves):
        if not _is_plain(x) and _has_tensors(parts := opened(x)):
            if not _is_listed(x):
                trees.register(type(x), _flattened, _Remainder.filled)
            numbers = (k for k, v in trees.leaves_by_path(parts).items() if type(v) is int)
            _counters[type(x)] = {keys for keys in numbers if is_input((*path, *keys))}


@dataclasses.dataclass
class _Remainder:
    """An object without its inputs: a TreeSpec's context."""

    emptied: Any = dataclasses.field(compare=False)
    structure: Any
    constants: dict[trees.Path, Any]

    @staticmethod
    def filled(inputs: Iterable[Any], remainder: _Remainder) -> Any:
        given, known = iter(inputs), remainder.constants
        leaves = [known[p] if p in known else next(given) for p in trees.paths(remainder.structure)]
        return closed(remainder.emptied, remainder.structure.unflatten(leaves))


def _flattened(x: object) -> tuple[list[Any], _Remainder]:
    leaves, structure = pytree.tree_flatten(opened(x))
    held = dict(zip(trees.paths(structure), leaves))
    constants = {
        path: leaf
        for path, leaf in held.items()
        if not isinstance(leaf, torch.Tensor) and path not in _counters[type(x)]
    }
    emptied = closed(x, structure.unflatten(map(constants.get, held)))
    inputs = [leaf for path, leaf in held.items() if path not in constants]
    return inputs, _Remainder(emptied, structure, constants)


def _is_listed(x: object) -> bool:
    """Whether we registered the object's class with pytree.

    Our own exports still open it as an object.
    """
    return type(x) in _counters and trees.flattener(type(x)) is _flattened


def _is_plain(x: object) -> bool:
    return x is None or isinstance(x, _PLAIN)


def _is_record(x: object) -> bool:
    return isinstance(x, Mapping) or (dataclasses.is_dataclass(x) and not isinstance(x, type))


def parts_of(x: Any) -> dict[Any, Any]:
    if isinstance(x, Mapping):
        return dict(x)
    if _is_record(x):
        fields = (field.name for field in dataclasses.fields(x))
        return {name: getattr(x, name) for name in fields if hasattr(x, name)}
    is_code = inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)
    if is_code or isinstance(x, torch.nn.Module | enum.Enum):
        return {}
    names = [*getattr(x, "__dict__", ()), *slots_of(x.__class__)]
    return {name: getattr(x, name) for name in names if hasattr(x, name)}


def _has_tensors(tree: object) -> bool:
    return any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(tree, _is_listed))


def _opened(tree: object, enclosing: tuple[int, ...], is_output: bool) -> Any:
    def open_one(x: object) -> Any:
        # An array must not become a constant.
        if _is_plain(x) or (isinstance(x, np.ndarray) and not enclosing):
            return x
        if id(x) in enclosing:  # a reference back to an owner
            return {}
        parts = {k: _opened(v, (*enclosing, id(x)), is_output) for k, v in parts_of(x).items()}
        if is_output and _is_record(x):
            return parts
        if not is_output:
            return {
                key: part for key, part in parts.items() if _is_plain(part) or _has_tensors(part)
            }
        # An output without tensors is for torch.export to take or to refuse.
        return {key: part for key, part in parts.items() if _has_tensors(part)} or x

    return pytree.tree_map(open_one, tree, is_leaf=_is_listed) if holds_objects(tree) else tree
