"""Each place where PyTorch turns a symbolic size into a Python value, and so assumes something.

The tracer records an operator before its kernel runs, and our translations hold at every size. So
what a kernel assumes shapes only PyTorch's idea of the result, which we do not rely on. What Python
assumes between the operators shapes the graph: that is a guard, and is recorded in it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer import sizes
from onnxscript_ops.torch_compat import SYMBOLS, symbols
from onnxscript_ops.torch_compat.fakes import pytree
from onnxscript_ops.torch_compat.frames import deciding_line, is_asked_by_model, is_in_assert
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import Min, Mod, PythonMod, SymNodeVariable
from onnxscript_ops.torch_compat.releases import in_dynamo

#: The C++ files whose guards are about strides, or spare an operator that would change nothing.
_SHORTCUTS_IN_CPP = ("Contiguity", "SymInt", "SymbolicShapeMeta", "TensorImpl", "TensorIndexing")
#: Tries beyond one for each axis. A kernel that makes new symbols each time could be retried for
#: ever.
_SPARE_TRIES = 8
_defer = ShapeEnv.guard_or_defer_runtime_assert


class SizeRead(Exception):
    """Raised in a kernel that reads a dynamic size as a plain integer, which would fix its axis."""


class Kind(enum.StrEnum):
    """Why a condition is in the graph. It is the message of the assertion node."""

    #: If the condition fails, PyTorch gives a result by a path that is not in the graph.
    ASSUMED = "assumed by the capture"
    #: If the condition fails, the model raises.
    ASSERTED = "asserted by the model"
    #: The condition follows from the bounds of a Dim.
    DECLARED = "implied by the bounds of a size"
    #: If the condition fails, no tensor of the graph's type can hold the value: an integer has
    #: outgrown 64 bits, or the sum over an empty input is Python's 0.
    REPRESENTABLE = "needed for a value to fit its tensor"


@dataclasses.dataclass
class Guard:
    """Python wants the value of a SymBool, SymInt or SymFloat."""

    number: Any
    #: The number's value at the sizes that are being traced, or None if it depends on data.
    value: Any
    #: Whether other sizes or data could give another value.
    is_open: bool
    #: Whether the guard comes from `torch._check`.
    is_required: bool = False

    @property
    def is_literal(self) -> bool:
        """Whether PyTorch takes the number for a constant.

        It may do so only because it has equated two sizes that can differ.
        """
        return not self.number.node.expr.free_symbols

    @property
    def is_declared(self) -> bool:
        """Whether the number involves an axis for which the user has given bounds."""
        env = self.number.node.shape_env
        axes = symbols.underlying(env, self.number.node.expr)
        return any(
            env.var_to_sources.get(axis) and env.var_to_range[axis] != symbols.SIZE_RANGE
            for axis in axes
        )


class Ledger:
    """Answers PyTorch's questions about sizes during one trace."""

    def __init__(self, decide: Callable[[Guard], Any], *, learns: bool = True) -> None:
        self._decide, self.learns, self.learns_equalities = decide, learns, True
        #: The sizes being traced: the example's or, in an arm that the example does not take, sizes
        #: that reach that arm.
        self.sizes: symbols.Assignment | None = None
        #: The example's values of symbols that depend on data, as far as they are known.
        self.data: dict[sympy.Symbol, Any] = {}
        #: Fills `data`.
        self.run_example: Callable[[], None] = lambda: None
        #: Whether the model would catch what is raised now.
        self.is_in_try: Callable[[], bool] = lambda: False
        self.on_answer: Callable[[], None] = lambda: None
        #: The file and line that made each symbol a constant.
        self.fixed: dict[sympy.Symbol, tuple[str, int]] = {}
        #: How many answers that hold only at some sizes have been given to kernels.
        self.guesses = 0
        #: The guards in the bodies of `torch.cond` and its kin, each with its file and line.
        self.in_bodies: list[Any] = []
        #: Whether guards in C++ count too. They do in a decomposition, where C++ chooses the
        #: operators.
        self.watches_cpp = False
        #: The facts about sizes that the running kernel's guards were answered with.
        self.told: list[sympy.Basic] = []
        self._general: dict[Any, symbols.Assignment] = {}
        self._kept: frozenset[sympy.Symbol] = frozenset()
        self._doubted: set[sympy.Symbol] = set()
        self._unmet: set[sympy.Symbol] = set()
        self._in_kernel = False
        self._withholds_sizes = False

    @property
    def stance(self) -> Hashable:
        """All that decides how a kernel's questions are answered, beside their formulas."""
        return self.sizes, self.learns, self.learns_equalities, self._kept, self._withholds_sizes

    @contextlib.contextmanager
    def withholding_sizes(self, withholds: bool) -> Iterator[None]:
        """While this is on, a kernel that would fix a size raises SizeRead."""
        outside, self._withholds_sizes = self._withholds_sizes, withholds
        try:
            yield
        finally:
            self._withholds_sizes = outside

    def sizes_in(self, env: ShapeEnv) -> symbols.Assignment:
        if self.sizes is None:
            self.sizes = symbols.Assignment(
                env, lambda symbol: env.backed_var_to_val.get(symbol, self.data.get(symbol))
            )
        return self.sizes

    def value_of(self, number: Any) -> Any:
        """A number's value at the sizes that are being traced, or None if it depends on data."""
        if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            return number
        value = self.sizes_in(number.node.shape_env)(number.node._expr)
        return None if value is None else number.node.pytype(value)

    def example_of(self, number: Any) -> Any:
        """A number's value on the example, running the graph so far if it depends on data."""
        if self.value_of(number) is None:
            self.run_example()
        if (value := self.value_of(number)) is None:  # the example does not reach this code
            value = number.node.pytype(self._general_value(number.node))
        return value

    def general(self, size: int | torch.SymInt) -> int:
        """A size's value at the sizes for which kernels are run."""
        return size if type(size) is int else int(self._general_value(size.node))  # type: ignore[union-attr]

    def _general_value(self, node: Any) -> Any:
        sizes = self.sizes_in(node.shape_env)
        key = sizes, self._kept, len(self.data)
        if key not in self._general:
            self._general[key] = sizes.general(self._kept)
        value = self._general[key](node.expr)
        return sympy.sympify(node.pytype()) if value is None else value

    def guard(self, number: Any, is_required: bool = False) -> Guard:
        env, formula = number.node.shape_env, number.node.expr
        is_open, value = not symbols.is_settled(env, formula), self.value_of(number)
        if not is_open:
            value = number.node.pytype(env.bound_sympy(formula).lower)
        return Guard(number, value, is_open, is_required)

    def decide(self, node: SymNode, is_required: bool = False) -> Any:
        with events.paused():
            answer = self._decide(self.guard(wrap_node(node), is_required))
        self.on_answer()
        return answer

    def check(self, number: Any, value: object, kind: Kind | None) -> None:
        """Take the number to have this value from here on. With a `kind`, the graph asserts it."""
        if not isinstance(number, torch.SymBool):
            condition = number == value
        else:
            condition = number if value else torch.sym_not(number)
        if kind is not None:
            tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            operands = proxy_tensor.get_proxy_slot(condition, tracer).force().node, kind.value
            assertion = torch.ops.aten._assert_scalar.default
            tracer.create_node("call_function", assertion, operands, {}).meta["val"] = None
        if kind not in (Kind.ASSUMED, Kind.REPRESENTABLE) or condition.node.hint is not None:
            self._learn(condition.node.shape_env, condition.node.expr)

    def _learn(self, env: ShapeEnv, fact: Any) -> None:
        """Tell PyTorch a fact if it is an equality, which shortens formulas, or is on data."""
        on_data = not fact.free_symbols <= env.backed_var_to_val.keys()
        is_equality = self.learns_equalities and fact.has(sympy.Eq)
        # What a kernel says of a size that it has just made holds on every path.
        is_new = fact.free_symbols <= set(env.pending_fresh_unbacked_symbols)
        if (self.learns or is_new) and (on_data or is_equality) and fact.free_symbols:
            _defer(env, fact, "")
            for symbol in symbols.required_axes(env).keys() - self.fixed.keys():
                if symbols.is_settled(env, env.replace(symbol)):
                    self.fixed[symbol] = deciding_line()

    def answer_kernel(self, node: Any, default: bool | None) -> Any:
        env, formula = node.shape_env, node.expr
        if not formula.free_symbols:
            return formula
        if self._withholds_sizes and node.pytype is int and node.hint is not None:
            raise SizeRead
        self.guesses += 1
        self._doubted |= formula.free_symbols
        if (example := self.sizes_in(env)(formula)) is None:
            if (known := env._maybe_evaluate_static(formula)) is not None:
                return known
            if default is not None and not self._kept:
                return default
        if node.pytype is not bool:
            value = sympy.sympify(self.example_of(wrap_node(node)))
            self.told.append(sympy.Eq(formula, value))
            if example is not None:
                self._learn(env, sympy.Eq(formula, value))
            if (
                node.expr.free_symbols
                and self._in_kernel
                and not symbols.underlying(env, formula) <= self._kept
            ):
                self._unmet |= formula.free_symbols
                raise ValueError("the kernel goes on as if it could infer that value")
            return value
        value = self._general_value(node)
        if not self._kept and _asks_for_one(formula):  # a derived size, too, is 1 only by chance
            value = sympy.sympify(not formula.is_Equality)
        self.told.append(fact := formula if value else ~formula)
        if value == example and not self._kept and fact.is_Equality:
            self._learn(env, fact)
        return value

    def grant_kernel(self, node: Any) -> bool:
        """Answer a kernel that requires a condition of its arguments, and raises if it is false."""
        env, formula = node.shape_env, node.expr
        if not formula.free_symbols:
            return bool(formula)
        example = self.sizes_in(env)(formula)
        self.told.append(~formula if example is sympy.false and self.learns else formula)
        if example is sympy.false and self.learns:
            self._unmet |= formula.free_symbols
            return False
        if example is None or self._kept or self._general_value(node):
            self._learn(env, formula)
        return True

    def run_kernel(self, kernel: Callable[[], Any], operands: Any) -> Any:
        """Run a kernel for general sizes.

        If it fails, retry with the example's, such as a 1 that broadcasts.
        """
        outside, self._in_kernel = (self._kept, self._in_kernel), True
        try:
            for tries in itertools.count(1):
                self._doubted, self._unmet, self.told = set(), set(), []
                try:
                    with _oblivious(not self._kept):
                        return kernel()
                except Exception:
                    if not self._doubted:
                        self._doubt_sizes_of(operands)
                    if self.sizes is None or tries == _SPARE_TRIES + len(_axes_of(operands)):
                        raise
                    asked = sympy.Tuple(*(self._unmet or self._doubted))
                    involved = symbols.underlying(self.sizes.env, asked)
                    if involved <= self._kept:
                        raise
                    if self.sizes(asked) is None:
                        self.run_example()
                    self._kept |= involved
        finally:
            self._kept, self._in_kernel = outside

    def _doubt_sizes_of(self, operands: Any) -> None:
        """Suspect all the operands' sizes.

        A kernel can fail without a guard, since sympy takes it that no input is empty.
        """
        for size in _axes_of(operands):
            self.sizes_in(size.node.shape_env)
            self._doubted |= size.node.expr.free_symbols


def _axes_of(operands: Any) -> list[torch.SymInt]:
    """The dynamic sizes that do not depend on data."""
    tensors = (x for x in pytree.tree_leaves(operands) if isinstance(x, torch.Tensor))
    sizes: list[Any] = [size for x in tensors for size in x.shape]
    return [n for n in sizes if isinstance(n, torch.SymInt) and n.node.hint is not None]


def _asks_for_one(formula: sympy.Basic) -> bool:
    is_comparison = isinstance(formula, sympy.Eq | sympy.Ne) and 1 in formula.args
    return is_comparison and not formula.has(Min, Mod, PythonMod)


def _oblivious(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    config: Any = torch.fx.experimental._config
    return contextlib.nullcontext() if enabled else config.patch(backed_size_oblivious=False)


@patch("PyTorch does not tell Python's guards from its kernels', nor record those it can infer.")
def guards_recorded(ledger: Ledger) -> Iterator[None]:
    evaluate, expect, as_int = ShapeEnv.evaluate_sym_node, SymNode.expect_true, SymNode.maybe_as_int
    guard, infer = SymNode.guard_bool, symbolic_shapes._static_eval_sym_bool
    evaluate_in_body = SymNodeVariable.evaluate_expr
    tracing = proxy_tensor.get_proxy_mode

    def is_traced(node: SymNode) -> bool:
        mode = tracing()
        return mode is not None and node in mode.tracer.symnode_tracker.sym_node_dict

    def evaluated(env: ShapeEnv, node: SymNode, *args: Any, **named: Any) -> Any:
        if in_dynamo():  # Dynamo traces loop bodies, and needs its own guards for its cache
            return evaluate(env, node, *args, **named)
        fallback_value = named.get("fallback_value")
        if fallback_value is None and is_traced(node):
            return ledger.decide(node, is_required=is_in_assert())
        if fallback_value is None and tracing() and node.expr.free_symbols and is_asked_by_model():
            if (
                number := sizes.traced(node.expr, [])
            ) is None:  # a stride, for example, has no node
                raise RuntimeError(f"Python needs a number that the graph lacks ({node.expr})")
            return ledger.decide(number.node) if isinstance(number, SYMBOLS) else number
        return ledger.answer_kernel(node, fallback_value)

    def guarded(node: SymNode, file: str, line: int) -> bool:
        if file and not ledger.watches_cpp and not in_dynamo():
            if os.path.basename(file).startswith(_SHORTCUTS_IN_CPP):
                return bool(ledger.answer_kernel(node, None))
        return guard(node, file, line)

    def expected(node: SymNode, file: str, line: int) -> bool:
        if in_dynamo():
            return expect(node, file, line)
        if is_traced(node) and (not file.endswith((".cpp", ".h")) or ledger.is_in_try()):
            return ledger.decide(node, is_required=True)
        return ledger.grant_kernel(node)

    def constant(node: SymNode) -> int | None:
        """Add a check where C++ takes a size for a constant, because its formula has become one."""
        if node.expr.args:  # the commonest case, which `as_int` would walk through
            return None
        if (value := as_int(node)) is not None and is_traced(node) and not ledger.watches_cpp:
            ledger.check(wrap_node(node), value, Kind.ASSUMED)
        return value

    def inferred(condition: torch.SymBool) -> bool | None:
        """Answer "unknown" to `statically_known_true` and its kin, which is right at every size."""
        return None if condition.node.expr.free_symbols and tracing() else infer(condition)

    def evaluated_in_body(variable: Any, *args: Any) -> Any:
        value = evaluate_in_body(variable, *args)
        if (node := getattr(variable.sym_num, "node", None)) is not None:
            formula = node._expr if node.pytype is bool else sympy.Eq(node._expr, value)
            summary = torch._guards.TracingContext.extract_stack()[-1]
            holds = formula if value or node.pytype is not bool else ~formula
            holds = symbols.outside_dynamo(node.shape_env, holds)
            ledger.in_bodies.append((holds, summary.filename, summary.lineno))
        return value

    with (
        mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluated),
        mock.patch.object(SymNode, "guard_bool", guarded),
        mock.patch.object(SymNode, "expect_true", expected),
        mock.patch.object(SymNode, "maybe_as_int", constant),
        mock.patch.object(symbolic_shapes, "_static_eval_sym_bool", inferred),
        mock.patch.object(SymNodeVariable, "evaluate_expr", evaluated_in_body),
    ):
        yield
