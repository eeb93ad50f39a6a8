"""What becomes of each decision, and which functions the next capture is to rewrite.

A model is first captured as it is. A function that decides on a size or on data is then rewritten,
and the model is captured again. Where that does not help, the decision is checked in the graph.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, sources
from onnxscript_ops.capture.heap import is_generated
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_adapter import SYMBOLS, frames, symbols
from onnxscript_ops.torch_adapter.decisions import Decision, Kind
from onnxscript_ops.torch_adapter.recording import Recording, Unconvertible

#: After a decision, so many operators are run in search of more, or as many as came before it.
_FEW_CALLS = 40
#: Each doubles the cost of the rest of its function.
_MOST_TAILS = 3
_current: contextvars.ContextVar[Conversion] = contextvars.ContextVar("conversion")


class Restart(BaseException):
    """The capture is to begin again, with one more function rewritten."""


class Undecided(BaseException):
    """An expression is to be traced for both answers to a condition."""

    def __init__(self, condition: torch.SymBool) -> None:
        self.condition = condition


def current() -> Conversion:
    return _current.get()


def is_converting() -> bool:
    """A rewritten closure may outlive its capture, and is then plain Python again."""
    return _current.get(None) is not None


class Conversion:
    def __init__(self, *, rewrites: bool = True) -> None:
        self.rewrites = rewrites
        #: The functions to rewrite, each with the spans of the expressions that decide in it.
        self.wanted: dict[sources.Definition, set[Any]] = {}
        #: Why a branch or a loop is not to be kept, by its site.
        self.abandoned: dict[Any, str] = {}
        #: The loops whose first pass is traced in line, as for `if t == 0: h = x`.
        self.peeled: set[Any] = set()
        #: Why the decisions on a line were left to a check, by file and line.
        self.reasons: dict[tuple[str, int], str] = {}
        self._tails: dict[Any, set[Any]] = collections.defaultdict(set)

    @contextlib.contextmanager
    def attempt(self, *, learns: bool = True) -> Iterator[Recording]:
        self.recording = Recording(self._decide, learns=learns)
        self.recording.on_call, self._last_call = self._restart_if_due, math.inf
        self.wants_more = False
        #: The sites that have given the model something symbolic, in order.
        self.used: list[Any] = []
        #: The sites of the loops that are being traced, each with the symbols from before it.
        self.loops: list[tuple[Any, set[Any]]] = []
        self.forks, self.fixes_a_size = 0, False
        self._installed = {definition: set(spans) for definition, spans in self.wanted.items()}
        self._facts: dict[Any, bool] = {}
        self._guesses: collections.Counter[Any] = collections.Counter()
        token = _current.set(self)
        try:
            yield self.recording
        finally:
            _current.reset(token)

    def want(self, file: str, position: Any, decides: bool = False) -> bool:
        """Have the function at a position rewritten. False if that would change nothing."""
        if not self.rewrites or (definition := sources.definition_at(file, position)) is None:
            return False
        spans = {tuple(position)} if decides and sources.can_fork(file, position) else set()
        self.wanted[definition] = self.wanted.get(definition, set()) | spans
        is_new = definition not in self._installed or not spans <= self._installed[definition]
        self.wants_more |= is_new
        return is_new

    def want_frames_of(self, error: Exception) -> bool:
        """A function may fail because a symbolic size is no `int`, which rewriting it mends."""
        stack = bytecode.tracebacks(error)
        stack = [x for x in stack if frames.is_model_code(x.tb_frame.f_code.co_filename)]
        is_new = False
        for step in stack:
            code, is_last = step.tb_frame.f_code, step is stack[-1]
            is_suspect = is_last or "isinstance" in code.co_names
            if (is_last and "Sym" in str(error)) or (is_suspect and _has_symbols(step.tb_frame)):
                position = bytecode.position(code, step.tb_lasti)
                is_new |= self.want(code.co_filename, position, is_last and "SymBool" in str(error))
        return is_new

    def want_tail(self, file: str, position: Any) -> bool:
        """Have the rest of a function moved into a statement. False if that is not to be tried."""
        statements = [x for x in sources.path_to(file, position) if isinstance(x, ast.stmt)]
        if (definition := sources.definition_at(file, position)) is None:
            return False
        tails, statement = self._tails[definition], sources.span(statements[-1])
        if statement in tails or len(tails) == _MOST_TAILS or statement == definition.span:
            return False
        tails.add(statement)
        self.wanted.setdefault(definition, set()).add(("tail", *statement))
        return True

    def want_callers_tail(self) -> bool:
        """For a function whose results cannot be merged, as when it gives a mask or None."""
        # A rewritten function is several frames: those of its blocks, and then its own.
        for inner, outer in itertools.pairwise(frames.model_frames()):
            if not is_generated(inner.f_code):
                code = outer.f_code
                return self.want_tail(code.co_filename, bytecode.position(code, outer.f_lasti))
        return False

    def abandon(self, site: Any, reason: str) -> None:
        """Without a site, it is all that were used."""
        if site is not None and site.is_loop and site not in self.peeled:
            return self.peeled.add(site)
        sites = [site] if site is not None and site not in self.abandoned else self.used
        if all(each in self.abandoned for each in sites):
            raise ExportError(f"A branch or a loop cannot be captured: {reason}.")
        for each in sites:
            self.abandoned[each] = self.reasons[each.file, each.line] = reason

    def known(self, condition: torch.SymBool) -> bool | None:
        """Its value, if a check or an enclosing branch has settled it."""
        scopes = (self._facts, *(region.facts for region in self.recording.open))
        return next((x[condition.node.expr] for x in scopes if condition.node.expr in x), None)

    def _note(self, number: Any, value: Any) -> None:
        if isinstance(number, torch.SymBool) and number.node.expr.free_symbols:
            facts = self.recording.open[-1].facts if self.recording.open else self._facts
            facts.update({number.node.expr: value, ~number.node.expr: not value})

    def _decide(self, decision: Decision) -> Any:
        number, value, ledger = decision.number, decision.value, self.recording.ledger
        frame = frames.deciding_frame()
        is_bool = isinstance(number, torch.SymBool)
        raising = False if decision.is_required else None
        if is_bool and raising is None and self.rewrites:
            raising = bytecode.answer_that_raises(frame)
        if raising is not None and value == raising and not decision.is_open:
            return value
        position = bytecode.position(frame.f_code, frame.f_lasti)
        is_checked = decision.is_open or decision.is_literal or decision.is_declared
        if is_checked and is_bool and raising is None and self.rewrites:
            if (answer := _answer_without_effect(frame, position)) is not None:
                return answer
        if not decision.is_open:
            if decision.is_literal and raising is not None:
                self.require(number, value, frame.f_code.co_filename)
            elif (decision.is_literal and self.rewrites) or decision.is_declared:
                ledger.check(number, value, Kind.ASSUMED if decision.is_literal else Kind.DECLARED)
            return value
        if is_bool and (known := self.known(number)) is not None:
            ledger.check(number, known, Kind.ASSUMED if self.rewrites else None)
            return known
        if raising is not None and (value != raising or not self.recording.follows_example):
            self.require(number, not raising, frame.f_code.co_filename)
            return not raising
        if decision.is_required:
            return False
        if self.want(frame.f_code.co_filename, position, is_bool):
            return self._provisional(decision, (frame.f_code, position))
        if is_bool and self.forks:
            raise Undecided(number)
        return self.assume(number)

    def _provisional(self, decision: Decision, place: Any) -> Any:
        """This capture will not be used, but it may go on to find more functions to rewrite."""
        self._guesses[place] += decision.value is None
        is_guess = decision.value is None
        if self._guesses[place] > 1 or (
            is_guess and not isinstance(decision.number, torch.SymBool)
        ):
            raise Restart
        self._last_call = self.recording.calls + max(self.recording.calls, _FEW_CALLS)
        return decision.value or decision.number.node.pytype()

    def _restart_if_due(self) -> None:
        if self.recording.calls > self._last_call:
            raise Restart

    def require(self, condition: Any, value: bool, file: str) -> None:
        """Or the code raises. PyTorch's own demands on sizes go unchecked, as a kernel's do."""
        ledger = self.recording.ledger
        is_pytorchs = file.startswith(frames.TORCH_FOLDER) or not self.rewrites
        is_needless = is_pytorchs and condition.node.hint is not None
        if not is_needless:
            self._note(condition, value)
        ledger.check(condition, value, None if is_needless else Kind.ASSERTED)

    def assume(self, number: Any, value: Any = None) -> Any:
        """Follow the example, and have the graph check that its inputs do."""
        for site, earlier in reversed(self.loops):
            if not symbols.underlying(number.node.shape_env, number.node.expr) <= earlier:
                raise Unconvertible(site, "its body needs a Python value that changes in each pass")
        env = number.node.shape_env
        is_on_axes = symbols.underlying(env, number.node.expr) & symbols.required_axes(env).keys()
        self.fixes_a_size |= bool(is_on_axes) and not isinstance(number, torch.SymBool)
        value = self.recording.ledger.example_of(number) if value is None else value
        if value != value:
            raise ExportError("Python needs a float of the graph, which is NaN in the example.")
        self._note(number, value)
        self.recording.ledger.check(number, value, Kind.ASSUMED)
        return value


def _has_symbols(frame: FrameType) -> bool:
    values = frame.f_locals.values()
    held = (x for v in values for x in (v if type(v) in (list, tuple, torch.Size) else [v]))
    return any(isinstance(x, SYMBOLS) for x in held)


def _answer_without_effect(frame: FrameType, position: Any) -> bool | None:
    """In `n > 1 and mask is None`, with a mask, Python may as well go on to the second operand."""
    for node in reversed(sources.path_to(frame.f_code.co_filename, position)):
        if isinstance(node, ast.If | ast.IfExp) and position.lineno <= node.test.end_lineno:  # type: ignore[operator]
            node = node.test
        if isinstance(node, ast.BoolOp):
            going_on = isinstance(node.op, ast.And)
            values = [_plain_value(operand, frame) for operand in node.values]
            for operand, value in zip(node.values, values):
                if value is (not going_on):
                    return going_on
                if value is None and not _is_comparison_of_sizes(operand):
                    return None
            return None
        if isinstance(node, ast.stmt):
            return None
    return None


def _is_comparison_of_sizes(node: ast.expr) -> bool:
    """It gives one bool, and has no effect."""
    if not isinstance(node, ast.Compare) or len(node.ops) > 1:
        return False
    is_order = isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq | ast.NotEq)
    is_scalar = any(isinstance(side, ast.Constant) for side in (node.left, *node.comparators))
    return is_order and is_scalar and not any(isinstance(x, ast.Call) for x in ast.walk(node))


def _plain_value(node: ast.expr, frame: FrameType) -> bool | None:
    """The value of `flag`, `not self.flag` or `mask is None`."""
    harmless = ast.Name | ast.Attribute | ast.Constant | ast.Compare | ast.UnaryOp | ast.Load
    if all(isinstance(x, harmless | ast.Is | ast.IsNot | ast.Not) for x in ast.walk(node)):
        with contextlib.suppress(NameError, AttributeError):
            operand = node.operand if isinstance(node, ast.UnaryOp) else node
            code = compile(ast.Expression(operand), "<operand>", "eval")
            if type(value := eval(code, frame.f_globals, frame.f_locals)) is bool:
                return value if operand is node else not value
    return None
