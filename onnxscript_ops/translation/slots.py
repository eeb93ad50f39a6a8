"""PyTorch's mutable tensors, on top of ONNX's immutable values.

A Slot is one tensor of the program. Writing to a view rebuilds its base, and other views of that
base are derived again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from onnxscript_ops.registry.calls import map_leaves


class View(NamedTuple):
    base: Slot
    #: The view's value, from the base as it is now.
    derive: Callable[[], Any]
    #: The base's value, after the given value is written to the view.
    absorb: Callable[[Any], Any]


class Slot:
    """A graph value, beside the fake tensor or symbol by which PyTorch knows it."""

    __slots__ = ("_value", "fake", "root", "version", "view")

    def __init__(self, value: Any, fake: Any, view: View | None = None) -> None:
        self._value, self.fake, self.view = value, fake, view
        self.root: Slot = self if view is None else view.base.root
        #: On a root, the number of writes. On a view, that number when its value was derived.
        self.version: int = 0 if view is None else self.root.version

    def read(self) -> Any:
        if self.view is not None and self.version != self.root.version:
            self._value, self.version = self.view.derive(), self.root.version
        return self._value

    def write(self, value: Any) -> None:
        if self.view is None:
            self.version += 1
        else:
            self.view.base.write(self.view.absorb(value))
        self._value, self.version = value, self.root.version


def paired(value: Any, fake: Any) -> Any:
    """Slots for new values, nested as their fakes are."""
    return list(map(paired, value, fake)) if isinstance(fake, list | tuple) else Slot(value, fake)


def values(tree: Any) -> Any:
    return map_leaves(lambda x: x.read() if isinstance(x, Slot) else x, tree)


def fakes(tree: Any) -> Any:
    return map_leaves(lambda x: x.fake if isinstance(x, Slot) else x, tree)
