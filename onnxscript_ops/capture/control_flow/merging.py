"""Pairs the Python values that two paths leave in one place, down to their tensors and numbers."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from onnxscript_ops.capture.control_flow.lists import NUMBERS, DynamicList
from onnxscript_ops.capture.heap import UNDEFINED, Heap
from onnxscript_ops.torch_adapter import SYMBOLS, regions, trees

_CONSTANTS = (str, bytes, complex, range, slice, enum.Enum, torch.device, frozenset)
_OPAQUE = (torch.Tensor, enum.Enum, types.ModuleType, *SYMBOLS)


class Mismatch(Exception):
    """The paths leave values that no one tensor or number can stand for."""


class Exit(NamedTuple):
    """How a block has ended. Each flag is a bool or a SymBool."""

    #: By `continue`, `break` or `return`; by one of the last two; by the last.
    skips: Any = False
    leaves: Any = False
    returns: Any = False
    value: Any = UNDEFINED


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if type(value) in (list, tuple, dict):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, NUMBERS):
        return f"a Python {regions.kind_of(value).__name__}"
    return repr(value) if value is None or isinstance(value, str) else f"a {type(value).__name__}"


@dataclasses.dataclass(eq=False)
class Varying:
    """In the place of a tensor or a number that differs. One that is never read is UNDEFINED."""

    first: Any
    second: Any

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.first, torch.Tensor) or isinstance(self.second, torch.Tensor)


class Merger:
    """`is_local` tells what was made on a path, and so must be handed out of it."""

    def __init__(self, heap: Heap, is_local: Callable[[Any], bool], *, shares: bool) -> None:
        self.found: list[Varying] = []
        self._heap, self._is_local, self._shares = heap, is_local, shares
        self._done: dict[tuple[int, int], tuple[Any, Any, Any]] = {}

    def merge(self, a: Any, b: Any) -> Any:
        """A value like both, which holds a Varying wherever they differ."""
        if a is b:
            return a
        if not self._shares or (key := (id(a), id(b))) not in self._done:
            self._done[key := (id(a), id(b))] = self._merge(a, b), a, b
        return self._done[key][0]

    def _merge(self, a: Any, b: Any) -> Any:
        if isinstance(a, Varying):
            a.second = b
            return a
        first, last = (a if a is not UNDEFINED else b), (b if b is not UNDEFINED else a)
        if isinstance(first, (torch.Tensor, *NUMBERS)):
            if (not self._is_local(first)) if first is last else _are_one_constant(a, b):
                return first
            if not (self._shares and is_number_on_one_path(first, last)):
                check_alike(first, last)
            self.found.append(Varying(a, b))
            return self.found[-1]
        if isinstance(first, _CONSTANTS) and type(first) is type(last) and first == last:
            return first
        if sum(isinstance(x, DynamicList) and x.tensor is UNDEFINED for x in (first, last)) == 1:
            raise _mismatch(a, b)
        parts = [self._parts(x) for x in (first, last)]
        if first is last and (parts[0] is None or id(first) in self._heap.seen):
            return first
        kinds = {torch.Size if isinstance(x, _Shape) else type(x) for x in (first, last)}
        if len(kinds) > 1 or None in parts or list(parts[0]) != list(parts[1]):
            raise _mismatch(a, b)
        sides: list[Any] = [{} if x is UNDEFINED else own for x, own in zip((a, b), parts)]
        merged = {
            key: self.merge(*(side.get(key, UNDEFINED) for side in sides)) for key in parts[0]
        }
        return _rebuilt(first, merged)

    def _parts(self, x: Any) -> Any:
        """A copy may take the place of an object, unless something else refers to it."""
        is_shared = self._heap.references[id(x)] > 1 and not isinstance(x, tuple)
        return None if is_shared else _parts(x)


def _parts(x: Any) -> dict[Any, Any] | None:
    if isinstance(x, tuple):
        return dict(enumerate(x))
    if isinstance(x, DynamicList):
        return x.parts()
    if type(x) is list or isinstance(x, dict):
        return trees.children(x)
    is_record = hasattr(x, "__dict__") and not isinstance(x, (list, *_OPAQUE)) and not callable(x)
    return dict(vars(x)) if is_record and x is not UNDEFINED else None


def filled(value: Any, values: dict[Varying, Any], done: dict[int, Any]) -> Any:
    """A merged value, with a tensor or a number in the place of each Varying."""
    if isinstance(value, Varying):
        return values[value]
    if id(value) not in done:
        done[id(value)] = value
        parts = _parts(value) or {}
        new = {key: filled(part, values, done) for key, part in parts.items()}
        if any(new[key] is not part for key, part in parts.items()):
            done[id(value)] = _rebuilt(value, new)
    return done[id(value)]


def _are_one_constant(a: Any, b: Any) -> bool:
    return not isinstance(a, (torch.Tensor, *SYMBOLS)) and type(a) is type(b) and repr(a) == repr(b)


def is_number_on_one_path(a: Any, b: Any) -> bool:
    """An int or a bool, beside such a tensor of rank 0. A test cannot tell the two apart."""
    number, x = (b, a) if isinstance(a, torch.Tensor) else (a, b)
    if not isinstance(x, torch.Tensor) or x.ndim:
        return False
    return x.dtype == {int: torch.int64, bool: torch.bool}.get(regions.kind_of(number))


def check_alike(a: Any, b: Any) -> None:
    if isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
        if (regions.kind_of(a) is bool) != (regions.kind_of(b) is bool):
            raise _mismatch(a, b)
    elif describe(a) != describe(b):
        raise _mismatch(a, b)


def _mismatch(a: Any, b: Any) -> Mismatch:
    first, second = describe(a), describe(b)
    return Mismatch(
        f"one path leaves {first}, and the other {second if second != first else 'another'}"
    )


class _Shape(tuple[Any, ...]):
    """A torch.Size while it holds what is no size."""


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, torch.Size) and any(isinstance(x, Varying) for x in parts.values()):
        return _Shape(parts.values())
    if isinstance(like, _Shape):
        is_whole = not any(isinstance(x, Varying) for x in parts.values())
        return (torch.Size if is_whole else _Shape)(parts.values())
    if isinstance(like, tuple):
        return getattr(type(like), "_make", type(like))(list(parts.values()))
    if type(like) is list or isinstance(like, dict):
        return trees.with_children(like, list(parts.values()))
    twin = DynamicList(like.site) if isinstance(like, DynamicList) else copy.copy(like)
    vars(twin).update(parts)
    return twin
