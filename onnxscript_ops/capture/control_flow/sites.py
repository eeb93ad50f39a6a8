"""What a rewritten function calls, at each place where it may decide."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import (
    branches,
    bytecode,
    choices,
    forms,
    functions,
    lists,
    long_loops,
    loops,
    packing,
    sources,
    tables,
    text,
)
from onnxscript_ops.capture.control_flow.branches import Block
from onnxscript_ops.capture.control_flow.conversion import Conversion, current, is_converting
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.merging import Exit
from onnxscript_ops.capture.control_flow.rewriting import Function, Rewriter, span

Span = tuple[int, int, int, int]
_SEARCHED = (*tables.DICTS, frozenset, list, set, tuple)
_MOST_COMPARED = 32
_EXITS = {"Continue": (True, False, False), "Break": (True, True, False), "Return": (True,) * 3}


@dataclasses.dataclass(frozen=True)
class Site:
    file: str
    line: int
    #: Tells this site from the others on its line.
    key: tuple[Span, str] | int | None = None
    #: The variables that only this function sees, and those that may be read afterwards.
    private: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    live: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    #: The variables whose list may be exchanged for a DynamicList.
    lists: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    #: The variables to whose object nothing else refers.
    unaliased: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    #: Whether a handler in the function may catch the reading of an unset variable.
    catches_unbound: bool = dataclasses.field(default=False, compare=False)
    #: The outcome of the test after which the branch does nothing but raise.
    raising: bool | None = dataclasses.field(default=None, compare=False)
    #: Whether it is a call of `torch.cond`, whose author wants an If.
    is_explicit: bool = False
    is_fork: bool = False

    @classmethod
    def at(cls, frame: FrameType, is_explicit: bool = False) -> Site:
        """The site of a frame's current instruction, for code that the rewriter does not see.

        It is the same whether or not the function is rewritten.
        """
        column = bytecode.position(frame.f_code, frame.f_lasti).end_col_offset
        return cls(frame.f_code.co_filename, frame.f_lineno, column, is_explicit=is_explicit)

    @property
    def statement(self) -> dis.Positions | None:
        """The site's position, if it is a branch whose arms can take the rest of the function."""
        if isinstance(self.key, tuple) and self.key[1] in ("If", "IfExp") and not self.is_fork:
            return dis.Positions(*self.key[0])
        return None

    @property
    def is_if(self) -> bool:
        return isinstance(self.key, tuple) and self.key[1] == "If"

    @property
    def is_loop(self) -> bool:
        return isinstance(self.key, tuple) and self.key[1] in ("For", "While")

    def give_up(self, reason: str) -> None:
        current().reasons[self.file, self.line] = reason

    def truth(self, value: object) -> Flag:
        return branches.truth(value)

    def negation(self, value: object) -> Flag:
        return torch.sym_not(branches.truth(value))

    def branch(self, test: object, then: Block, otherwise: Block) -> Any:
        return branches.branch(self, test, then, otherwise)

    def both(self, first: object, second: Block) -> Any:
        falsy = False if isinstance(first, torch.SymBool) else first
        return self.branch(first, second, lambda: falsy)

    def either(self, first: object, second: Block) -> Any:
        truthy = True if isinstance(first, torch.SymBool) else first
        return self.branch(first, lambda: truthy, second)

    def forked(self, expression: Block) -> Any:
        return branches.forked(self, expression) if is_converting() else expression()

    def for_loop(self, sequence: Any, body: loops.Body, after: Block | None = None) -> Exit | None:
        return loops.for_loop(self, long_loops.kept(self, sequence), body, after)

    def while_loop(self, test: Block, body: Block, after: Block | None = None) -> Exit | None:
        return loops.while_loop(self, test, body, after)

    def listed(
        self, sequence: Any, items_for: Callable[[Any], Iterable[Any]], variable: str = ""
    ) -> Any:
        sequence = long_loops.kept(self, lists.listed(sequence))
        if not lists.is_dynamic(sequence) or self in current().abandoned:
            return self.chained(map(items_for, sequence))
        made = packing.new_list(self, (), variable)
        self.for_loop(sequence, lambda item: made.extend(items_for(item)))
        return made

    def filtered(self, test: object, item: Block) -> Any:
        """One step of a comprehension with a condition: `[item()] if test else []`."""
        if isinstance(test := branches.truth(test), bool) or self in current().abandoned:
            return self.branch(test, lambda: [item()], list)
        made = packing.new_list(self)
        self.branch(test, lambda: made.append(item()), lambda: None)
        return made

    def chained(self, parts: Iterable[Iterable[Any]]) -> Any:
        whole: Any = []
        for part in parts:
            if isinstance(part, lists.DynamicList) and type(whole) is list:
                whole = packing.new_list(self, whole)
            whole.extend(part)
        return whole

    def table(self, entries: dict[Any, Any]) -> object:
        return tables.made(self, entries) if is_converting() else entries

    def generated(self, sequence: Any, items_for: Callable[[Any], Iterable[Any]]) -> Any:
        if lists.is_dynamic(sequence := lists.listed(sequence)) and self not in current().abandoned:
            return lists.DynamicGenerator(self, sequence, items_for)
        return (x for item in sequence for x in items_for(item))

    def membership(self, x: object, items: Any, decides: bool) -> Any:
        if isinstance(items, lists.DynamicList | tables.DynamicDict):
            return items.has(x)  # type: ignore[attr-defined]
        if type(items) in _SEARCHED and tables.holds_symbols(x) and self not in current().abandoned:
            are_few = len(items) <= _MOST_COMPARED and type(items) not in tables.DICTS
            if are_few and all(isinstance(item, lists.NUMBERS) for item in (x, *items)):
                return self.symbolic(any)(x == item for item in items)
            return choices.Lookups(self, items).has(x)
        return self.forked(lambda: x in items) if decides else self.argument(x) in items

    def identical(self, a: object, b: object) -> Flag:
        return current().aliases.identical(a, b) if is_converting() else a is b

    def field(self, value: object, conversion: int, spec: str) -> str:
        return text.spelled(self, text.field, value, conversion, spec)

    def joined(self, *parts: str) -> str:
        return text.joined(self, "", parts)

    def left_of_modulo(self, x: object) -> object:
        return text.Template(self, x) if type(x) is str else x

    def subscripted(self, x: object) -> object:
        is_kept = type(x) in choices.SEQUENCES and self._is_kept
        return choices.Choices(self, x) if is_kept else self.assigned(x)

    def by_name(self, x: Any, before: str, number: object, after: str) -> object:
        """`x[f"{before}{number}{after}"]`"""
        if self._is_kept and (entries := choices.numbered(x, before, after)):
            if choices.is_dynamic_integer(number):
                return choices.Lookups(self, entries)[forms.number(number)]
        return x[self.index(self.joined(before, self.field(number, -1, ""), after))]

    def assigned(self, x: object) -> object:
        """The target of an item assignment. A dict is wrapped, so that it takes dynamic keys."""
        return choices.Lookups(self, x) if type(x) in tables.DICTS and self._is_kept else x

    @property
    def _is_kept(self) -> bool:
        return is_converting() and self not in current().abandoned

    def index(self, item: object) -> object:
        """One item of a subscript, with a dynamic list or range turned into a tensor."""
        if type(item) is text.Text and is_converting():
            item.check_is_passed_on(operator.getitem)
        positions = lists.as_tensor(item)
        return item if positions is None else positions.flatten()

    def exit(self, kind: str, value: object) -> Exit:
        return Exit(*_EXITS[kind], value) if kind == "Return" else Exit(*_EXITS[kind])

    def unless_exited(self, first: Block, rest: Block) -> Exit | None:
        outcome = first() or Exit()
        return self.branch(outcome.skips, lambda: outcome._replace(skips=True), rest)

    def result(self, outcome: Exit) -> object:
        return outcome.value

    def argument(self, x: object, decides: bool = False) -> object:
        """Vet an argument of this site's call. With `decides`, a SymBool becomes a guarded bool."""
        if type(x) is text.Text and is_converting():
            x.check_is_passed_on(current().callees.get(self))
        return bool(x) if decides and type(x) is torch.SymBool else x

    def symbolic(self, function: Callable[..., Any]) -> Any:
        """The function to call: its symbolic form if it has one, as `len` does, or else itself."""
        if not is_converting():
            return function
        current().callees[self] = function
        if self in current().abandoned:
            return function
        return long_loops.keeping(self, function, functions.symbolic_form(self, function))


@contextlib.contextmanager
def converted(conversion: Conversion) -> Iterator[None]:
    """Rewrite the functions that the conversion wants, while the context is open."""
    sites: dict[str, Site] = {}

    def site(file: str, node: Any, **facts: Any) -> str:
        line = (getattr(node, "test", None) or getattr(node, "iter", None) or node).lineno
        name = f"<site {len(sites)}>"
        sites[name] = Site(file, line, (span(node), type(node).__name__), **facts)
        return name

    def rewrite(file: str, function: Function) -> None:
        deciding = conversion.wanted[sources.Definition(file, span(function))]
        Rewriter(function, functools.partial(site, file), deciding).rewrite()

    def with_sites(const: Any) -> Any:
        if isinstance(const, CodeType):
            return sources.with_constants(const, with_sites)
        return sites.get(const, const) if isinstance(const, str) else const

    with sources.rewritten(list(conversion.wanted), rewrite, with_sites):
        yield
