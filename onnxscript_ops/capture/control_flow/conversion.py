"""The plan of a capture, and what becomes of each guard under it.

A model is first traced as it is. A function with a guard on a size or on data is then rewritten,
and the model is traced again. What is not understood even then takes the one exit, `assume`: the
example's path, under a check.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import contextvars
import copy
import dis
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import bytecode, handlers, sources
from onnxscript_ops.capture.control_flow.identity import Aliases
from onnxscript_ops.capture.effects.snapshot import Place, Snapshot, is_generated
from onnxscript_ops.capture.tracer.guards import Guard, Kind
from onnxscript_ops.capture.tracer.recording import Recording, Restart, Unconvertible
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import SYMBOLS, frames, symbols
from onnxscript_ops.torch_compat.private import proxy_tensor

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.items import Layout
    from onnxscript_ops.capture.control_flow.sites import Site

#: An override that must be on from the start of `forward`, and that most models do without.
Override = Callable[[torch.nn.Module], contextlib.AbstractContextManager[Any]]
#: After a guard, the trace goes on in search of more guards for this many operators, or for as many
#: as came before it.
_FEW_CALLS = 40
#: The most tail duplications in one function. Each doubles the cost of the code after it.
_MOST_TAILS = 3
CAUGHT = "the model catches what is raised otherwise"
_current: contextvars.ContextVar[Conversion] = contextvars.ContextVar("conversion")


class Undecided(BaseException):
    """Asks the enclosing fork to trace its expression once for each outcome of a condition."""

    def __init__(self, condition: torch.SymBool) -> None:
        self.condition = condition


class Unspelled(BaseException):
    """Raised when text that is being formatted needs the value of a symbol."""


class TracingFault(BaseException):
    """Carries an error past the model's handlers, since a real call would not have raised it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def current() -> Conversion:
    return _current.get()


def is_converting() -> bool:
    """Whether a capture is running.

    A rewritten closure may outlive it, and then runs as plain Python.
    """
    return _current.get(None) is not None


def need(override: Override) -> None:
    """Trace again with this override, unless it is on."""
    if override not in current().overrides:
        current().overrides.append(override)
        raise Restart


class Conversion:
    def __init__(self, *, rewrites: bool = True) -> None:
        self.rewrites = rewrites
        #: The functions to rewrite, each with the spans of the expressions that have guards in it.
        self.wanted: dict[sources.Definition, set[tuple[Any, ...]]] = {}
        self.overrides: list[Override] = []
        #: Why a branch or a loop is not to be kept, by its site.
        self.abandoned: dict[Site, str] = {}
        #: The loops whose first iteration is traced in line, as for `if t == 0: h = x`.
        self.peeled: set[Site] = set()
        #: The lists that must be PackedLists, by name, each with the layout of its items.
        self.layouts: dict[Hashable, Layout | None] = {}
        #: For each site that makes a dict, the site that writes to it under a dynamic key.
        self.keyed: dict[Site, Site] = {}
        #: For each site that writes to one of the model's own dicts under a dynamic key, the
        #: objects and keys that hold that dict.
        self.kept_dicts: dict[Site, list[tuple[object, Hashable]]] = {}
        #: Why the guards on a line were left to a check, by file and line.
        self.reasons: dict[tuple[str, int], str] = {}
        #: The lines on which the real call has acted outside the graph, if there was such a call.
        self.acting_lines: set[tuple[str, int]] | None = None
        self._tails: dict[sources.Definition, set[Hashable]] = collections.defaultdict(set)

    def __copy__(self) -> Conversion:
        """A copy of the plan, for a trace whose findings must not change the original."""
        twin = Conversion()
        twin.wanted, twin._tails = copy.deepcopy((self.wanted, self._tails))
        twin.overrides, twin.peeled = list(self.overrides), set(self.peeled)
        twin.abandoned, twin.layouts = dict(self.abandoned), dict(self.layouts)
        twin.keyed, twin.kept_dicts = dict(self.keyed), dict(self.kept_dicts)
        return twin

    @contextlib.contextmanager
    def attempt(self, *, learns: bool = True) -> Iterator[Recording]:
        self.recording = Recording(self._decide, learns=learns)
        self.recording.on_call, self._last_call = self._restart_if_due, math.inf
        self.recording.ledger.is_in_try = lambda: self.rewrites and handlers.catches()
        self.wants_more = False
        #: The sites that have given the model something symbolic, in order.
        self.used: list[Site] = []
        #: The sites of the loops that are being traced, each with the symbols from before it.
        self.loops: list[tuple[Site, set[Any]]] = []
        #: The snapshot of the whole call, then one for each arm or loop body that is being traced.
        self.snapshots: list[Snapshot] = []
        #: The innermost branch or loop that has written to each place.
        self.writers: dict[Place, Site] = {}
        self.aliases = Aliases()
        #: Each dict that a rewritten function has made, with the site that made it, by its id.
        self.made_dicts: dict[int, tuple[Site, object]] = {}
        #: The names of the dynamic lists that may hold one tensor twice.
        self.repeating: set[Hashable] = set()
        #: The function that each site is calling.
        self.callees: dict[Site, object] = {}
        #: A signal of ours that is on its way through the model's handlers, which may swallow it.
        self.swallowed: BaseException | None = None
        #: The first call that would have written to a file.
        self.skipped_write: Site | None = None
        self.forks = 0
        self.fixes_a_size = self.is_formatting = self.has_guessed = False
        self._installed = {definition: set(spans) for definition, spans in self.wanted.items()}
        self._facts: dict[Any, bool] = {}
        self._provisional_places: set[Hashable] = set()
        token = _current.set(self)
        try:
            with self.aliases.patches:
                yield self.recording
        finally:
            _current.reset(token)

    def want(self, file: str, position: dis.Positions, decides: bool = False) -> bool:
        """Have the function at a position rewritten. False if that would change nothing."""
        if not self.rewrites or (definition := sources.definition_at(file, position)) is None:
            return False
        spans = {tuple(position)} if decides and sources.can_fork(file, position) else set()
        self.wanted[definition] = self.wanted.get(definition, set()) | spans
        is_new = definition not in self._installed or not spans <= self._installed[definition]
        if is_new and not self.wants_more:
            self.wants_more = True
            self._look_further()
        return is_new

    def want_frame(self, frame: FrameType) -> bool:
        return self.want(frame.f_code.co_filename, bytecode.position(frame.f_code, frame.f_lasti))

    def want_frames_of(self, error: BaseException) -> bool:
        """Have the function that raised rewritten, if it may have failed on a symbolic size."""
        stack = bytecode.tracebacks(error)
        stack = [x for x in stack if frames.is_model_code(x.tb_frame.f_code.co_filename)]
        if not stack or not ("Sym" in str(error) or _has_symbols(stack[-1].tb_frame)):
            return False
        code = stack[-1].tb_frame.f_code
        position = bytecode.position(code, stack[-1].tb_lasti)
        return self.want(code.co_filename, position, "SymBool" in str(error))

    def want_tail(self, file: str, position: dis.Positions) -> bool:
        """Have the rest of a function duplicated into a statement's arms.

        False if that is not to be tried.
        """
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
        """Ask for tail duplication in the caller.

        It helps a function whose results cannot be merged, such as a mask and None.
        """
        # A rewritten function is several frames: those of its blocks, and then its own.
        for inner, outer in itertools.pairwise(frames.model_frames()):
            if not is_generated(inner.f_code):
                code = outer.f_code
                return self.want_tail(code.co_filename, bytecode.position(code, outer.f_lasti))
        return False

    def abandon(self, refusal: Unconvertible) -> None:
        """Leave the refusal's site to a check from now on.

        If it names none, abandon all that were used.
        """
        site = refusal.site
        if site is not None and (site.is_loop or refusal.peels) and site not in self.peeled:
            return self.peeled.add(site)
        sites = [site] if site is not None and site not in self.abandoned else self.used
        if all(each in self.abandoned for each in sites):
            raise ExportError(f"The model cannot be captured: {refusal.reason}.") from refusal
        for each in sites:
            self.abandoned[each] = self.reasons[each.file, each.line] = refusal.reason

    def known(self, condition: torch.SymBool) -> bool | None:
        """The condition's value, if a check or an enclosing branch has settled it."""
        scopes = (self._facts, *(region.facts for region in self.recording.open))
        return next((x[condition.node.expr] for x in scopes if condition.node.expr in x), None)

    def _note(self, number: Any, value: object) -> None:
        if isinstance(number, torch.SymBool) and number.node.expr.free_symbols:
            facts = self.recording.open[-1].facts if self.recording.open else self._facts
            facts.update({number.node.expr: value, ~number.node.expr: not value})

    def _decide(self, guard: Guard) -> Any:
        number, value, ledger = guard.number, guard.value, self.recording.ledger
        if self.is_formatting and guard.is_open:
            raise Unspelled
        frame = frames.deciding_frame()
        is_bool = isinstance(number, torch.SymBool)
        raising = False if guard.is_required else None
        if is_bool and raising is None and self.rewrites:
            raising = bytecode.answer_that_raises(frame, lambda: _is_equality(number))
        if raising is not None and value == raising and not guard.is_open:
            return value
        position = bytecode.position(frame.f_code, frame.f_lasti)
        is_checked = guard.is_open or guard.is_literal or guard.is_declared
        if is_checked and is_bool and raising is None and self.rewrites:
            if (answer := _answer_without_effect(frame, position)) is not None:
                return answer
        if not guard.is_open:
            if guard.is_literal and raising is not None:
                self.require(number, value, frame.f_code.co_filename)
            elif (guard.is_literal and self.rewrites) or guard.is_declared:
                ledger.check(number, value, Kind.ASSUMED if guard.is_literal else Kind.DECLARED)
            return value
        if is_bool and (known := self.known(number)) is not None:
            ledger.check(number, known, Kind.ASSUMED if self.rewrites else None)
            return known
        if raising is not None and self.may_require(number, not raising):
            self.require(number, not raising, frame.f_code.co_filename)
            return not raising
        if guard.is_required:
            return handlers.catches() and self.assume(number, False)
        if self.want(frame.f_code.co_filename, position, is_bool):
            return self._provisional(guard, (frame.f_code, position))
        if is_bool and self.forks:
            raise Undecided(number)
        return self.assume(number)

    def _provisional(self, guard: Guard, place: Hashable) -> Any:
        """An answer for a trace that will be discarded, but goes on to find more guards."""
        recording = self.recording
        if place not in self._provisional_places:
            self._provisional_places.add(place)
            self._look_further()
        if guard.value is None and not recording.open:
            recording.ledger.run_example()
        value = recording.ledger.value_of(guard.number)
        if value is not None and abs(value) < 2**63:  # no operator takes a larger one
            return value
        self.has_guessed = True  # what follows may be code that the example does not reach
        return False if isinstance(guard.number, torch.SymBool) else guard.number.node.pytype(1)

    def _look_further(self) -> None:
        """Let a trace that will not be used run as long again, and no longer."""
        self._last_call = self.recording.calls + max(self.recording.calls, _FEW_CALLS)

    def _restart_if_due(self) -> None:
        self.raise_swallowed()
        if self.recording.calls > self._last_call:
            raise Restart

    def raise_swallowed(self) -> None:
        if self.swallowed is not None:
            raise self.swallowed

    def may_require(self, condition: torch.SymBool, value: bool) -> bool:
        """Whether a check can replace the guard: not if the model catches the example's error."""
        ledger = self.recording.ledger
        if not self.recording.follows_example:
            return True
        is_caught = self.rewrites and handlers.catches()
        return (ledger.example_of if is_caught else ledger.value_of)(condition) != (not value)

    def require(self, condition: Any, value: bool, file: str, error: type | None = None) -> None:
        """Check a condition without which the code raises `error`, or what its line raises."""
        if self.rewrites and handlers.catches(error):
            return self.check(condition if value else torch.sym_not(condition), CAUGHT)
        # PyTorch's own demands on sizes go unchecked, as a kernel's do.
        is_pytorchs = file.startswith(frames.TORCH_FOLDER) or not self.rewrites
        is_needless = is_pytorchs and condition.node.hint is not None
        if not is_needless:
            self._note(condition, value)
        self.recording.ledger.check(condition, value, None if is_needless else Kind.ASSERTED)

    def check(self, condition: torch.SymBool | bool, reason: str) -> None:
        """Have the graph stop where the condition fails, though PyTorch goes on."""
        if isinstance(condition, torch.SymBool) and not self.known(condition):
            self.reasons[frames.deciding_line()] = reason
            self._note(condition, True)
            self.recording.ledger.check(condition, True, Kind.ASSUMED)

    def assume(self, number: Any, value: object = None) -> Any:
        """Follow the example, and have the graph check that its inputs do."""
        env = number.node.shape_env
        involved = symbols.underlying(env, number.node.expr)
        for site, earlier in reversed(self.loops):
            if not involved <= earlier:
                raise Unconvertible(site, "its body needs a Python value that keeps changing")
        is_on_axes = involved & symbols.required_axes(env).keys()
        self.fixes_a_size |= bool(is_on_axes) and not isinstance(number, torch.SymBool)
        value = self.recording.ledger.example_of(number) if value is None else value
        if value != value:
            raise ExportError("Python needs a float of the graph, which is NaN in the example.")
        self._note(number, value)
        self.recording.ledger.check(number, value, Kind.ASSUMED)
        return value


def _is_equality(condition: torch.SymBool) -> bool:
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    return proxy_tensor.get_proxy_slot(condition, tracer).force().node.target is operator.eq


def _has_symbols(frame: FrameType) -> bool:
    values = frame.f_locals.values()
    held = (x for v in values for x in (v if type(v) in (list, tuple, torch.Size) else [v]))
    return any(isinstance(x, SYMBOLS) for x in held)


def _answer_without_effect(frame: FrameType, position: dis.Positions) -> bool | None:
    """An outcome of the guard that cannot change the enclosing `and` or `or`, if there is one.

    In `n > 1 and mask is None`, with a mask given, Python may as well go on to the second operand.
    """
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
    """Whether the node compares with a constant, and so gives one bool and has no effect."""
    if not isinstance(node, ast.Compare) or len(node.ops) > 1:
        return False
    is_order = isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq | ast.NotEq)
    is_scalar = any(isinstance(operand, ast.Constant) for operand in (node.left, *node.comparators))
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
