"""An item of a list, taken apart into its tensors and numbers, and the form that items share."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import (
    Mismatch,
    describe,
    is_number,
    parts_of,
    rebuilt,
)
from onnxscript_ops.capture.tracer import regions

#: Constants whose instances are equal only if they have one class and `==` says so.
PLAIN = (type(None), str, bytes, enum.Enum, torch.dtype, torch.device)
_DEEPEST = 8


class Column(NamedTuple):
    """The kind and sizes of the tensor or number that every item has at one position."""

    #: A tensor's dtype, or a number's class.
    kind: Any
    #: A tensor's sizes, with None for each that differs between items.
    sizes: tuple[int | None, ...] = ()
    #: Whether some of the floats are ints.
    has_ints: bool = False

    @classmethod
    def of(cls, leaf: object) -> Column:
        if not isinstance(leaf, torch.Tensor):
            return cls(regions.kind_of(leaf))
        return cls(leaf.dtype, tuple(n if isinstance(n, int) else None for n in leaf.shape))

    @property
    def dtype(self) -> torch.dtype:
        return regions.DTYPES.get(self.kind, self.kind)

    def widened(self, other: Column) -> Column:
        if {self.kind, other.kind} == {int, float}:
            return Column(float, has_ints=True)
        if self.kind != other.kind or len(self.sizes) != len(other.sizes):
            raise Mismatch("its items differ in dtype or in rank")
        sizes = tuple(m if m == n else None for m, n in zip(self.sizes, other.sizes))
        return Column(self.kind, sizes, self.has_ints or other.has_ints)


@dataclasses.dataclass(frozen=True, eq=False)
class Shell:
    """A tuple, a list, a dict or a record, with a Shell, a constant or `Column` for each part."""

    like: Any
    parts: dict[Any, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    shell: Any
    columns: tuple[Column, ...]

    def widened(self, other: Layout) -> Layout:
        """A layout that holds the items of both. It is `self` if that already does."""
        if not are_alike(self.shell, other.shell):
            raise Mismatch("its items differ in more than their tensors and numbers")
        columns = tuple(map(Column.widened, self.columns, other.columns))
        return self if columns == self.columns else Layout(self.shell, columns)


class Item(NamedTuple):
    layout: Layout
    leaves: list[Any]
    #: The tuples, lists, dicts and records in the item.
    containers: list[object]


def taken_apart(item: object) -> Item:
    leaves: list[Any] = []
    containers: list[object] = []

    def shell(x: object, depth: int, has_numbers: bool = True) -> Any:
        if isinstance(x, torch.Tensor) or (has_numbers and is_number(x)):
            leaves.append(x)
            return Column
        is_old = id(x) in current().snapshots[0].seen and not isinstance(x, tuple | list | dict)
        if is_old or (parts := parts_of(x)) is None:
            return x
        if depth == _DEEPEST:
            raise Mismatch(f"an item is {describe(item)} that is nested too deeply")
        containers.append(x)
        has_numbers = not isinstance(x, DynamicList)  # a list's own numbers describe its storage
        return Shell(x, {key: shell(part, depth + 1, has_numbers) for key, part in parts.items()})

    return Item(Layout(shell(item, 0), tuple(map(Column.of, leaves))), leaves, containers)


def put_together(layout: Layout, leaves: Iterable[Any]) -> tuple[Any, list[object]]:
    """The item with this layout and these leaves, and the containers in it."""
    containers: list[object] = []

    def filled(shell: Any, given: Iterator[Any]) -> Any:
        if not isinstance(shell, Shell):
            return next(given) if shell is Column else shell
        made = rebuilt(shell.like, {key: filled(x, given) for key, x in shell.parts.items()})
        containers.append(made)
        return made

    return filled(layout.shell, iter(leaves)), containers


def are_alike(a: object, b: object, *, as_keys: bool = False) -> bool:
    """Whether two shells have one structure. With `as_keys`, all kinds of tuple count as one."""
    if not (isinstance(a, Shell) and isinstance(b, Shell)):
        return a is b or (type(a) is type(b) and isinstance(a, (*PLAIN, int)) and a == b)
    are_tuples = as_keys and isinstance(a.like, tuple) and isinstance(b.like, tuple)
    if not (are_tuples or type(a.like) is type(b.like)) or list(a.parts) != list(b.parts):
        return False
    return all(are_alike(a.parts[key], b.parts[key], as_keys=as_keys) for key in a.parts)


def is_key(shell: Any) -> bool:
    """Whether `==` compares such items by their leaves and their plain constants alone."""
    if isinstance(shell, Shell):
        return isinstance(shell.like, tuple) and all(map(is_key, shell.parts.values()))
    equals_its_value = isinstance(shell, enum.Enum) and isinstance(shell, int | float | str)
    return shell is Column or (isinstance(shell, PLAIN) and not equals_its_value)
