"""PyTorch's mutable tensors, on top of ONNX's immutable values.

A Slot is one tensor of the program. Writing to a view rebuilds its base, and other views of that
base are derived again when they are next read.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from onnxscript_ops.registry.calls import map_leaves

_serial = itertools.count()
#: What each slot held before the subgraph that is being translated.
_journal: contextvars.ContextVar[dict[Slot, tuple[Any, int, Any]] | None] = contextvars.ContextVar(
    "journal", default=None
)


class View(NamedTuple):
    base: Slot
    #: The view's value, from the base as it is now.
    derive: Callable[[], Any]
    #: The base's value, after the given value is written to the view.
    absorb: Callable[[Any], Any]
    #: Whether two of the view's elements may share memory.
    overlaps: bool = False


class Slot:
    """A graph value, beside the fake tensor or symbol by which PyTorch knows it."""

    __slots__ = ("_value", "call", "fake", "root", "serial", "token", "version", "view")

    def __init__(self, value: Any, fake: Any, view: View | None = None) -> None:
        self._value, self.fake, self.view = value, fake, view
        self.root: Slot = self if view is None else view.base.root
        #: On a root, the number of writes. On a view, that number when its value was derived.
        self.version: int = 0 if view is None else self.root.version
        self.serial = next(_serial)
        #: The slot's name, or the operator and the arguments that gave it.
        self.call: Any = None
        #: The token of the last check that the value is computed after.
        self.token: Any = None

    def read(self) -> Any:
        stale, slot = [], self
        while slot.view is not None and slot.version != slot.root.version:
            stale.append(slot)
            slot = slot.view.base
        for slot in reversed(stale):
            slot.hold(slot.view.derive(), slot.root.version)  # type: ignore[union-attr]
        return self._value

    def write(self, value: Any) -> None:
        self.read()
        slot, written = self, []
        while (view := slot.view) is not None:
            # A write changes other elements of a view that overlaps itself, and of its views.
            written.append((slot, value))
            if view.overlaps:
                written.clear()
            slot, value = view.base, view.absorb(value)
        slot.hold(value, slot.version + 1)
        for alias, value in written:
            alias.hold(value, slot.version)

    def hold(self, value: Any, version: int, token: Any = None) -> None:
        if (journal := _journal.get()) is not None:
            journal.setdefault(self, (self._value, self.version, self.token))
        self._value, self.version, self.token = value, version, token


@contextlib.contextmanager
def subgraph_scope() -> Iterator[Callable[[], list[Slot]]]:
    """Restore the slots on leaving.

    Yields a function that lists the earlier roots that were written.
    """
    journal: dict[Slot, tuple[Any, int, Any]] = {}
    first, entered = next(_serial), _journal.set(journal)

    def written() -> list[Slot]:
        earlier = (slot for slot in journal if slot.view is None and slot.serial < first)
        return [slot for slot in earlier if slot.version != journal[slot][1]]

    try:
        yield written
    finally:
        _journal.reset(entered)
        for slot, held in journal.items():
            if slot.serial < first:
                slot._value, slot.version, slot.token = held


def paired(value: Any, fake: Any) -> Any:
    """Slots for new values, nested as their fakes are."""
    return list(map(paired, value, fake)) if isinstance(fake, list | tuple) else Slot(value, fake)


def values(tree: Any) -> Any:
    return map_leaves(lambda x: x.read() if isinstance(x, Slot) else x, tree)


def fakes(tree: Any) -> Any:
    return map_leaves(lambda x: x.fake if isinstance(x, Slot) else x, tree)
