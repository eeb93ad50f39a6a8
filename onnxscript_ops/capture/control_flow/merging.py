"""Pairs the Python values that two paths leave in one place, down to their tensors and numbers."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxscript_ops.capture.control_flow.identity import Flag, is_probe
from onnxscript_ops.capture.control_flow.lists import NUMBERS, DynamicList
from onnxscript_ops.capture.control_flow.text import Text
from onnxscript_ops.capture.effects import contents
from onnxscript_ops.capture.effects.contents import UNDEFINED
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.torch_compat import SYMBOLS, is_traced, trees

_CONSTANTS = (str, bytes, complex, range, slice, enum.Enum, torch.device, frozenset)
_OPAQUE = (torch.Tensor, enum.Enum, types.ModuleType, *SYMBOLS)


class Mismatch(Exception):
    """Two paths leave values that cannot be merged into one tensor or number."""


class Exit(NamedTuple):
    """How a block has ended. Each flag is a bool or a SymBool."""

    #: `skips` is set by `continue`, `break` or `return`; `leaves` by `break` or `return`; and
    #: `returns` by `return` alone.
    skips: Flag = False
    leaves: Flag = False
    returns: Flag = False
    value: Any = UNDEFINED


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if isinstance(value, list | tuple | dict) and type(value) in (list, tuple, dict):
        return f"a {type(value).__name__} of {len(value)}"
    if is_number(value):
        return f"a Python {regions.kind_of(value).__name__}"
    return repr(value) if value is None or isinstance(value, str) else f"a {type(value).__name__}"


@dataclasses.dataclass(eq=False)
class Varying:
    """A tensor or a number that differs between two paths.

    A side that is never read is UNDEFINED.
    """

    first: Any
    second: Any

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.first, torch.Tensor) or isinstance(self.second, torch.Tensor)


class Merger:
    """Merges the values of two paths.

    `is_local` tells whether a value was made on a path, and so must become a result of the branch
    or loop.
    """

    def __init__(
        self, snapshot: Snapshot, is_local: Callable[[Any], bool], *, shares: bool
    ) -> None:
        self.found: list[Varying] = []
        self._snapshot, self._is_local, self._shares = snapshot, is_local, shares
        #: Each merged copy, with the two objects that it stands for.
        self.copies: list[tuple[object, tuple[object, object]]] = []
        self._done: dict[tuple[int, int], tuple[Any, Any, Any]] = {}

    def merge(self, a: object, b: object) -> Any:
        """A value like both, which holds a Varying wherever they differ."""
        if a is b:
            return a
        if not self._shares or (key := (id(a), id(b))) not in self._done:
            self._done[key := (id(a), id(b))] = self._merge(a, b), a, b
        return self._done[key][0]

    def _merge(self, a: object, b: object) -> Any:
        if isinstance(a, Varying):
            a.second = b
            return a
        if is_probe(a) or is_probe(b):
            return a if is_probe(a) else b
        first, last = (a if a is not UNDEFINED else b), (b if b is not UNDEFINED else a)
        if _has_attributes(first) or _has_attributes(last):
            if first is not last or self._is_local(first):
                raise Mismatch("it leaves a tensor that has attributes of its own")
        if isinstance(first, Text) or isinstance(last, Text):
            if isinstance(first, str) and isinstance(last, str):
                return first if isinstance(first, Text) else last
        if isinstance(first, torch.Tensor) or is_number(first):
            if (not self._is_local(first)) if first is last else _are_one_constant(a, b):
                return first
            if not (self._shares and is_number_on_one_path(first, last)):
                check_alike(first, last)
            self.found.append(Varying(a, b))
            return self.found[-1]
        if (
            isinstance(first, (*_CONSTANTS, np.generic))
            and type(first) is type(last)
            and first == last
        ):
            return first
        if sum(isinstance(x, DynamicList) and not x.has_items for x in (first, last)) == 1:
            raise _mismatch(a, b)
        parts: list[Any] = [parts_of(x) for x in (first, last)]
        if not self._shares and first is not last and self._is_picked(last, first):
            raise Mismatch("it picks one of several objects")
        if first is last and (parts[0] is None or id(first) in self._snapshot.seen):
            return first
        kinds = {torch.Size if isinstance(x, _Shape) else type(x) for x in (first, last)}
        factories = {
            x.default_factory for x in (first, last) if isinstance(x, collections.defaultdict)
        }
        if (
            len(kinds) > 1
            or len(factories) > 1
            or None in parts
            or list(parts[0]) != list(parts[1])
        ):
            raise _mismatch(a, b)
        arms: list[Any] = [{} if x is UNDEFINED else own for x, own in zip((a, b), parts)]
        merged = {key: self.merge(*(arm.get(key, UNDEFINED) for arm in arms)) for key in parts[0]}
        twin = rebuilt(first, merged)
        if not isinstance(twin, tuple) and not (
            isinstance(twin, DynamicList) and twin.kind is tuple
        ):
            self.copies.append((twin, (a, b)))
        return twin

    def _is_picked(self, new: object, old: object) -> bool:
        """Whether a loop's merged copy would stand for an object that something else refers to."""
        held = [x for x in (new, old) if not isinstance(x, tuple) and id(x) in self._snapshot.seen]
        return any(x is new or self._snapshot.references[id(x)] > 1 for x in held)

    def twins(self, places: set[Place], is_copy: Callable[[object], bool]) -> list[list[object]]:
        """The groups of objects that are the same object on some path.

        An original that only `places` held is left out.
        """
        groups: dict[int, list[object]] = collections.defaultdict(list)
        for twin, originals in self.copies:
            for x in (x for x in originals if x is not UNDEFINED):
                is_held = id(x) in self._snapshot.seen and not self._snapshot.is_only_in(x, places)
                groups[id(x)] += [twin, x] if is_held or is_copy(x) else [twin]
        return [group for group in groups.values() if len(set(map(id, group))) > 1]


def is_number(x: object) -> bool:
    """Whether `x` is a plain or symbolic number. NumPy's numbers and IntEnum members are not."""
    return type(x) in NUMBERS


def _has_attributes(x: object) -> bool:
    return is_traced(x) and bool(contents.read(x))


def parts_of(x: Any) -> dict[Any, Any] | None:
    if isinstance(x, tuple):
        return dict(enumerate(x))
    if isinstance(x, DynamicList):
        return x.parts()
    if type(x) is list or isinstance(x, dict):
        return trees.children(x)
    is_record = contents.kind_of(x) is contents.Kind.OBJECT and hasattr(x, "__dict__")
    is_record &= not isinstance(x, BaseException) and not contents.slots_of(x.__class__)
    is_record = is_record and not isinstance(x, (list, *_OPAQUE)) and not callable(x)
    return dict(vars(x)) if is_record and x is not UNDEFINED else None


def filled(value: object, values: dict[Varying, Any], done: dict[int, Any]) -> Any:
    """A merged value, with each Varying in it replaced by its tensor or number."""
    if isinstance(value, Varying):
        return values[value]
    if id(value) not in done:
        done[id(value)] = value
        parts = parts_of(value) or {}
        new = {key: filled(part, values, done) for key, part in parts.items()}
        if any(new[key] is not part for key, part in parts.items()):
            done[id(value)] = rebuilt(value, new)
    return done[id(value)]


def _are_one_constant(a: object, b: object) -> bool:
    return not isinstance(a, (torch.Tensor, *SYMBOLS)) and type(a) is type(b) and repr(a) == repr(b)


def is_number_on_one_path(a: object, b: object) -> bool:
    """Whether one is an int or a bool, and the other a tensor of rank 0 and of that type."""
    number, x = (b, a) if isinstance(a, torch.Tensor) else (a, b)
    if not isinstance(x, torch.Tensor) or x.ndim:
        return False
    return x.dtype == {int: torch.int64, bool: torch.bool}.get(regions.kind_of(number))


def check_alike(a: object, b: object) -> None:
    if is_number(a) and is_number(b):
        if (regions.kind_of(a) is bool) != (regions.kind_of(b) is bool):
            raise _mismatch(a, b)
    elif describe(a) != describe(b) or is_number(a) != is_number(b):
        raise _mismatch(a, b)


def _mismatch(a: object, b: object) -> Mismatch:
    first, second = describe(a), describe(b)
    return Mismatch(
        f"one path leaves {first}, and the other {second if second != first else 'another'}"
    )


class _Shape(tuple[Any, ...]):
    """Stands for a torch.Size while one of its entries is a Varying."""


def rebuilt(like: object, parts: dict[Any, Any]) -> Any:
    if isinstance(like, torch.Size) and any(isinstance(x, Varying) for x in parts.values()):
        return _Shape(parts.values())
    if isinstance(like, _Shape):
        is_whole = not any(isinstance(x, Varying) for x in parts.values())
        return (torch.Size if is_whole else _Shape)(parts.values())
    if isinstance(like, tuple):
        return getattr(type(like), "_make", type(like))(list(parts.values()))
    if type(like) is list or isinstance(like, dict):
        return trees.with_children(like, list(parts.values()))
    twin = like.twin() if isinstance(like, DynamicList) else copy.copy(like)
    vars(twin).update(parts)
    return twin
