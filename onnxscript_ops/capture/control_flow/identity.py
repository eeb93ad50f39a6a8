"""Tracks the identity of objects through branches and loops.

A branch's result stands for a different object in each arm. So `is` depends on the path, and a
write to the merged copy would miss the original.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from onnxscript_ops.capture.effects import contents
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS
from onnxscript_ops.torch_compat.redirection import replaced

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

Flag = bool | torch.SymBool


class _Merged(NamedTuple):
    serial: int
    result: object
    site: Site
    #: The branch's condition, or None for the result of a loop.
    condition: torch.SymBool | None
    sources: tuple[object, object]


class Aliases:
    def __init__(self) -> None:
        self._merged: dict[int, _Merged] = {}
        self._copies: dict[int, tuple[object, Site, list[object]]] = {}
        #: Whether any branch or loop has produced a merged value.
        self.exist = False
        #: By id: what was put in a dynamic list, and the copies that were read from one.
        self._put: dict[int, object] = {}
        self._taken: dict[int, tuple[object, Site]] = {}
        #: By id, each copy that `contiguous` has made, with its source and the layout asked for.
        self.made_contiguous: dict[int, tuple[torch.Tensor, torch.Tensor, torch.memory_format]] = {}
        #: They last until the end of the trace.
        self.patches = contextlib.ExitStack()

    def merged(
        self, result: object, site: Site, condition: torch.SymBool | None, *sources: object
    ) -> None:
        first, second = sources
        self._merged[id(result)] = _Merged(
            len(self._merged), result, site, condition, (first, second)
        )
        self.exist = True
        self._answer_for_class_of(result)

    def put_in_a_list(self, objects: Iterable[object]) -> None:
        self._put |= {id(x): x for x in objects}

    def taken_from_a_list(self, site: Site, objects: Iterable[object]) -> None:
        for x in objects:
            self._taken[id(x)] = x, site
            self.exist |= bool(self._put)
            self._answer_for_class_of(x)

    def _answer_for_class_of(self, x: object) -> None:
        """A class without `__eq__` compares and hashes by identity, which a copy does not share."""

        def equal(a: object, b: object) -> Any:
            return NotImplemented if (flag := self.identical(a, b)) is False else flag

        def hashed(a: object) -> int:
            self.refuse_id(a)
            return object.__hash__(a)

        for name, method in (("__eq__", equal), ("__hash__", hashed)):
            if getattr(type(x), name) is getattr(object, name):
                self.patches.enter_context(replaced(type(x), name, method))

    def list_behind(self, a: object, b: object) -> Site | None:
        """The site of a dynamic list whose item one of the two is, if that may be the other."""
        for x, other in ((a, b), (b, a)):
            if id(x) in self._taken and (id(other) in self._put or id(other) in self._taken):
                return self._taken[id(x)][1]
        return None

    def copy_among(self, a: object, b: object) -> tuple[torch.Tensor, torch.memory_format] | None:
        """If one is `contiguous()` of the other, that source and the layout."""
        for x, other in ((a, b), (b, a)):
            if (made := self.made_contiguous.get(id(x))) and made[1] is other:
                return made[1:]
        return None

    def was_made_contiguous(self, x: object) -> bool:
        """Whether `x` is such a copy, or the source of one."""
        return any(x is copy or x is source for copy, source, _ in self.made_contiguous.values())

    def is_merged(self, x: object) -> bool:
        return id(x) in self._merged

    def may_have_a_stand_in(self, x: object) -> bool:
        """Whether another object of the trace may be `x` in a real call."""
        if type(x) in (bool, int, *SYMBOLS) or is_probe(x):
            return True
        is_source = any(x is y for merged in self._merged.values() for y in merged.sources)
        return is_source or any(id(x) in ids for ids in (self._merged, self._put, self._taken))

    def refuse_id(self, x: object) -> None:
        if merged := self._merged.get(id(x)):
            raise Unconvertible(merged.site, "Python takes the id of its result")
        if taken := self._taken.get(id(x)):
            raise Unconvertible(taken[1], "Python takes the id of an item of its list")

    def identical(self, a: object, b: object, known: dict[object, Flag] | None = None) -> Flag:
        """`a is b`, as it would be in a real call."""
        if a is b:
            return True
        if type(a) in SYMBOLS or type(b) in SYMBOLS:
            return _are_one_number(*((a, b) if type(a) in SYMBOLS else (b, a)))
        if probes := [x for x in (a, b) if is_probe(x)]:
            return bool(probes[0])
        if site := self.list_behind(a, b):
            raise Unconvertible(site, "Python asks which object an item of its list is")
        if copied := self.copy_among(a, b):
            return copied[0].is_contiguous(memory_format=copied[1])
        candidates = [self._merged[id(x)] for x in (a, b) if id(x) in self._merged]
        if not candidates:
            return False
        known = {} if known is None else known
        if (key := (id(a), id(b))) not in known:
            latest = max(candidates, key=lambda merged: merged.serial)
            other = b if latest.result is a else a
            flags = [self.identical(source, other, known) for source in latest.sources]
            if latest.condition is not None:
                known[key] = choice(latest.condition, *flags)
            elif all(flag is False for flag in flags):
                known[key] = False
            else:
                raise Unconvertible(latest.site, "Python asks whether it has replaced an object")
        return known[key]

    def keep_unchanged(self, site: Site, objects: Iterable[object]) -> None:
        """Record that these objects are copies of one another, and must not be written to."""
        self._copies |= {id(x): (x, site, _held_by(x)) for x in objects}

    def is_copy(self, x: object) -> bool:
        return id(x) in self._copies

    def check_copies(self) -> None:
        for x, site, before in self._copies.values():
            if list(map(id, _held_by(x))) != list(map(id, before)):
                raise Unconvertible(site, "it picks an object that is then written to")

    def accept_copies(self) -> None:
        """Take the copies' present contents as their baseline, after an arm's writes are undone."""
        self._copies = {key: (x, site, _held_by(x)) for key, (x, site, _) in self._copies.items()}


def is_probe(x: object) -> bool:
    """Whether `x` is a probe for a value left by an earlier call: see `state/probes.py`."""
    return "is_probe" in vars(type(x))


def _are_one_number(symbol: Any, other: Any) -> Flag:
    """`symbol is other`. Python has one object for each truth value, and for each small integer."""
    if type(other) not in (type(symbol), symbol.node.pytype) or type(symbol) is torch.SymFloat:
        return False
    if type(symbol) is torch.SymBool:
        return choice(symbol, other, torch.sym_not(other))
    return symbol == other


def _held_by(x: object) -> list[object]:
    tables = contents.read(x) or {}, contents.attributes_of(x) or {}
    return [part for table in tables for part in table.values()]


def choice(condition: torch.SymBool, a: Flag, b: Flag) -> Flag:
    """`a if condition else b`, as a formula that PyTorch can reason about."""
    a = True if _formula(a) == condition.node.expr else a
    b = False if _formula(b) == condition.node.expr else b
    if a is b:
        return a
    if a is True or b is False:
        other = b if a is True else a
        if isinstance(other, bool):
            return condition
        return condition | other if a is True else condition & other
    if isinstance(a, bool) or isinstance(b, bool):
        return choice(torch.sym_not(condition), b, a)
    return (condition & a) | (torch.sym_not(condition) & b)


def _formula(flag: Flag) -> object:
    return flag.node.expr if isinstance(flag, torch.SymBool) else None
