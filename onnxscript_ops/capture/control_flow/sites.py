"""What a rewritten function calls, at each place where it may decide."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import branches, choices, functions, lists, loops, sources
from onnxscript_ops.capture.control_flow.branches import Block
from onnxscript_ops.capture.control_flow.conversion import Conversion, current, is_converting
from onnxscript_ops.capture.control_flow.merging import Exit
from onnxscript_ops.capture.control_flow.rewriting import Function, Rewriter, span
from onnxscript_ops.torch_adapter import SYMBOLS

_EXITS = {"Continue": (True, False, False), "Break": (True, True, False), "Return": (True,) * 3}


@dataclasses.dataclass(frozen=True)
class Site:
    file: str
    line: int
    #: What tells it from the others on its line.
    key: Any = None
    #: The variables that only this function sees, and those that may be read afterwards.
    private: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    live: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    #: The variables whose list may be exchanged for a DynamicList.
    lists: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    #: The answer after which a branch does nothing but raise.
    raising: bool | None = dataclasses.field(default=None, compare=False)
    #: Whether it is a call of `torch.cond`, whose author wants an If.
    is_explicit: bool = False
    is_fork: bool = False

    @property
    def statement(self) -> dis.Positions | None:
        """Where it is, if the rest of the function may be moved into its sides."""
        is_branch = isinstance(self.key, tuple) and self.key[1] in ("If", "IfExp")
        return dis.Positions(*self.key[0]) if is_branch and not self.is_fork else None

    @property
    def is_loop(self) -> bool:
        return isinstance(self.key, tuple) and self.key[1] in ("For", "While")

    def give_up(self, reason: str) -> None:
        current().reasons[self.file, self.line] = reason

    def truth(self, value: Any) -> Any:
        return branches.truth(value)

    def negation(self, value: Any) -> Any:
        return torch.sym_not(branches.truth(value))

    def branch(self, test: Any, then: Block, otherwise: Block) -> Any:
        return branches.branch(self, test, then, otherwise)

    def both(self, first: Any, second: Block) -> Any:
        falsy = False if isinstance(first, torch.SymBool) else first
        return self.branch(first, second, lambda: falsy)

    def either(self, first: Any, second: Block) -> Any:
        truthy = True if isinstance(first, torch.SymBool) else first
        return self.branch(first, lambda: truthy, second)

    def forked(self, expression: Block) -> Any:
        return branches.forked(self, expression) if is_converting() else expression()

    def for_loop(self, sequence: Any, body: Callable[[Any], Any], after: Any = None) -> Any:
        return loops.for_loop(self, sequence, body, after)

    def while_loop(self, test: Block, body: Block, after: Any = None) -> Any:
        return loops.while_loop(self, test, body, after)

    def listed(self, sequence: Any, items_for: Callable[[Any], Iterable[Any]]) -> Any:
        if not lists.is_dynamic(sequence) or self in current().abandoned:
            return [x for item in sequence for x in items_for(item)]
        made = lists.DynamicList(self)
        self.for_loop(sequence, lambda item: made.extend(items_for(item)))
        return made

    def generated(self, sequence: Any, items_for: Callable[[Any], Iterable[Any]]) -> Any:
        if lists.is_dynamic(sequence) and self not in current().abandoned:
            return self.listed(sequence, items_for)
        return (x for item in sequence for x in items_for(item))

    def membership(self, x: Any, items: Any) -> Any:
        if isinstance(x, SYMBOLS) and all(isinstance(item, lists.NUMBERS) for item in items):
            return self.symbolic(any)(x == item for item in items)
        return self.forked(lambda: x in items)

    def subscripted(self, x: Any) -> Any:
        is_kept = choices.is_sequence(x) and is_converting() and self not in current().abandoned
        return choices.Choices(self, x) if is_kept else x

    def index(self, item: Any) -> Any:
        """A list or a range in a subscript."""
        positions = lists.as_tensor(item)
        return item if positions is None else positions.flatten()

    def repeated(self, items: list[Any], count: Any) -> Any:
        is_data = isinstance(items[0], (torch.Tensor, *lists.NUMBERS))
        if not (is_data and isinstance(count, torch.SymInt)) or self in current().abandoned:
            return items * count
        current().used.append(self)
        return lists.repeated(self, items[0], count)

    def exit(self, kind: str, value: Any) -> Exit:
        return Exit(*_EXITS[kind], value) if kind == "Return" else Exit(*_EXITS[kind])

    def unless_exited(self, first: Block, rest: Block) -> Exit | None:
        outcome = first() or Exit()
        return self.branch(outcome.skips, lambda: outcome._replace(skips=True), rest)

    def result(self, outcome: Exit) -> Any:
        return outcome.value

    def deciding(self, function: Any) -> Any:
        """For a function that takes no SymBool."""

        def decided(x: Any) -> Any:
            return bool(x) if isinstance(x, torch.SymBool) else x

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*map(decided, args), **{k: decided(x) for k, x in kwargs.items()})

        return call

    def symbolic(self, function: Any) -> Any:
        """The function itself or, say for `len`, one that keeps a symbolic value so."""
        if not is_converting() or self in current().abandoned:
            return function
        return functions.symbolic_form(self, function)


@contextlib.contextmanager
def converted(conversion: Conversion) -> Iterator[None]:
    """The functions that the conversion wants are rewritten."""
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
