"""Each place where PyTorch turns a symbolic size into a Python value, and so assumes something.

The tracer records an operator before its kernel runs, and our translations hold at every size. So
what a kernel assumes shapes only PyTorch's idea of the result, which we do not rely on. What Python
assumes between the operators shapes the graph: that is a decision, and is recorded in it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
import torch.fx.experimental._config
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode, wrap_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Min, Mod, PythonMod

from onnxscript_ops.torch_adapter import symbols
from onnxscript_ops.torch_adapter.fakes import pytree
from onnxscript_ops.torch_adapter.frames import deciding_frame, is_in_assert
from onnxscript_ops.torch_adapter.patches import patch

#: The C++ files whose guards are about strides, or spare an operator that would change nothing.
_SHORTCUTS_IN_CPP = ("Contiguity", "SymInt", "SymbolicShapeMeta", "TensorImpl", "TensorIndexing")
#: Tries beyond one for each axis: a kernel that makes new symbols each time could ask for ever.
_SPARE_TRIES = 8
_defer = ShapeEnv.guard_or_defer_runtime_assert


class Kind(enum.StrEnum):
    """Why a condition is in the graph. It is the message of the assertion node."""

    #: Where it fails PyTorch would give a result, by a path that is not in the graph.
    ASSUMED = "assumed by the capture"
    #: Where it fails the model raises.
    ASSERTED = "asserted by the model"
    #: It follows from the bounds of a Dim.
    DECLARED = "implied by the bounds of a size"


@dataclasses.dataclass
class Decision:
    """Python wants the value of a SymBool, SymInt or SymFloat."""

    number: Any
    #: Its value at the sizes that are being traced, unless it depends on data.
    value: Any
    #: Whether it could have another.
    is_open: bool
    #: Whether it comes from `torch._check`.
    is_required: bool = False

    @property
    def is_literal(self) -> bool:
        """PyTorch takes it for a constant, perhaps for two sizes being one that need not be."""
        return not self.number.node.expr.free_symbols

    @property
    def is_declared(self) -> bool:
        """Whether it involves an axis for which the user has given bounds."""
        env = self.number.node.shape_env
        axes = symbols.underlying(env, self.number.node.expr)
        return any(
            env.var_to_sources.get(axis) and env.var_to_range[axis] != symbols.SIZE_RANGE
            for axis in axes
        )


class Ledger:
    """Answers PyTorch's questions about sizes during one trace."""

    def __init__(self, decide: Callable[[Decision], Any], *, learns: bool = True) -> None:
        self._decide, self.learns = decide, learns
        #: The example's sizes or, in the side of a branch that it does not take, others that do.
        self.sizes: symbols.Assignment | None = None
        #: The example's values of symbols that depend on data, as far as they are known.
        self.data: dict[sympy.Symbol, Any] = {}
        #: Fills `data`.
        self.run_example: Callable[[], None] = lambda: None
        #: The file and line that made each symbol a constant.
        self.fixed: dict[sympy.Symbol, tuple[str, int]] = {}
        #: How many answers kernels have had that hold only at some sizes.
        self.guesses = 0
        #: What Python has decided in the bodies of `torch.cond` and its kin, and where.
        self.in_bodies: list[Any] = []
        #: Set for a decomposition, whose C++ chooses the operators as Python does.
        self.watches_cpp = False
        self._general: dict[Any, symbols.Assignment] = {}
        self._kept: frozenset[sympy.Symbol] = frozenset()
        self._doubted: set[sympy.Symbol] = set()
        self._unmet: set[sympy.Symbol] = set()
        self._in_kernel = False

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
        """As `value_of`, but the graph so far is run if need be."""
        if self.value_of(number) is None:
            self.run_example()
        if (value := self.value_of(number)) is None:  # the example does not come this way
            value = number.node.pytype(self._general_value(number.node))
        return value

    def _general_value(self, node: Any) -> Any:
        sizes = self.sizes_in(node.shape_env)
        key = sizes, self._kept, len(self.data)
        if key not in self._general:
            self._general[key] = sizes.general(self._kept)
        value = self._general[key](node.expr)
        return sympy.sympify(node.pytype()) if value is None else value

    def decision(self, number: Any, is_required: bool = False) -> Decision:
        env, formula = number.node.shape_env, number.node.expr
        is_open, value = not symbols.is_settled(env, formula), self.value_of(number)
        if not is_open:
            value = number.node.pytype(env.bound_sympy(formula).lower)
        return Decision(number, value, is_open, is_required)

    def decide(self, node: SymNode, is_required: bool = False) -> Any:
        return self._decide(self.decision(wrap_node(node), is_required))

    def check(self, number: Any, value: Any, kind: Kind | None) -> None:
        """From here on the number has this value. Without a `kind`, nothing is to verify that."""
        if not isinstance(number, torch.SymBool):
            condition = number == value
        else:
            condition = number if value else torch.sym_not(number)
        if kind is not None:
            tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
            operands = proxy_tensor.get_proxy_slot(condition, tracer).force().node, kind.value
            assertion = torch.ops.aten._assert_scalar.default
            tracer.create_node("call_function", assertion, operands, {}).meta["val"] = None
        if kind is not Kind.ASSUMED or condition.node.hint is not None:
            self._learn(condition.node.shape_env, condition.node.expr)

    def _learn(self, env: ShapeEnv, fact: Any) -> None:
        """Equalities make PyTorch's formulas shorter, and it needs the bounds of data."""
        on_data = not fact.free_symbols <= env.backed_var_to_val.keys()
        if self.learns and (on_data or fact.has(sympy.Eq)) and fact.free_symbols:
            _defer(env, fact, "")
            for symbol in symbols.required_axes(env).keys() - self.fixed.keys():
                if symbols.is_settled(env, env.replace(symbol)):
                    frame = deciding_frame(outside_torch=True)
                    self.fixed[symbol] = frame.f_code.co_filename, frame.f_lineno

    def answer_kernel(self, node: Any, default: bool | None) -> Any:
        env, formula = node.shape_env, node.expr
        if not formula.free_symbols:
            return formula
        self.guesses += 1
        self._doubted |= formula.free_symbols
        if (example := self.sizes_in(env)(formula)) is None:
            if (known := env._maybe_evaluate_static(formula)) is not None:
                return known
            if default is not None and not self._kept:
                return default
        if node.pytype is not bool:
            value = sympy.sympify(self.example_of(wrap_node(node)))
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
        fact = formula if value else ~formula
        if value == example and not self._kept and fact.is_Equality:
            self._learn(env, fact)
        return value

    def grant_kernel(self, node: Any) -> bool:
        """A kernel requires something of its arguments, and raises if that is not so."""
        env, formula = node.shape_env, node.expr
        if not formula.free_symbols:
            return bool(formula)
        example = self.sizes_in(env)(formula)
        if example is sympy.false and self.learns:
            self._unmet |= formula.free_symbols
            return False
        if example is None or self._kept or self._general_value(node):
            self._learn(env, formula)
        return True

    def run_kernel(self, kernel: Callable[[], Any], operands: Any) -> Any:
        """If it fails for sizes in general, it is told the example's: say, a 1 that broadcasts."""
        outside, self._in_kernel = (self._kept, self._in_kernel), True
        try:
            for tries in itertools.count(1):
                self._doubted, self._unmet = set(), set()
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
        """A kernel can fail without a question, since sympy knows that no input is empty."""
        for size in _axes_of(operands):
            self.sizes_in(size.node.shape_env)
            self._doubted |= size.node.expr.free_symbols


def _axes_of(operands: Any) -> list[torch.SymInt]:
    """The dynamic sizes that do not depend on data."""
    tensors = (x for x in pytree.tree_leaves(operands) if isinstance(x, torch.Tensor))
    sizes: list[Any] = [size for x in tensors for size in x.shape]
    return [n for n in sizes if isinstance(n, torch.SymInt) and n.node.hint is not None]


def _asks_for_one(formula: Any) -> bool:
    is_comparison = isinstance(formula, sympy.Eq | sympy.Ne) and 1 in formula.args
    return is_comparison and not formula.has(Min, Mod, PythonMod)


def _oblivious(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    config: Any = torch.fx.experimental._config
    return contextlib.nullcontext() if enabled else config.patch(backed_size_oblivious=False)


def _in_dynamo() -> bool:
    """It traces the bodies of `torch.cond` and its kin, and needs its guards for its cache."""
    return torch._guards.CompileContext.try_get() is not None


@patch("PyTorch does not tell Python's decisions from its kernels', nor record those it can infer.")
def decisions_recorded(ledger: Ledger) -> Iterator[None]:
    evaluate, expect, as_int = ShapeEnv.evaluate_sym_node, SymNode.expect_true, SymNode.maybe_as_int
    guard, infer = SymNode.guard_bool, symbolic_shapes._static_eval_sym_bool
    evaluate_in_body = SymNodeVariable.evaluate_expr
    tracing = proxy_tensor.get_proxy_mode

    def is_traced(node: SymNode) -> bool:
        mode = tracing()
        return mode is not None and node in mode.tracer.symnode_tracker.sym_node_dict

    def evaluated(env: Any, node: Any, size_oblivious: bool = False, fallback_value: Any = None):  # type: ignore[no-untyped-def]
        if _in_dynamo():
            return evaluate(env, node, size_oblivious, fallback_value)
        if fallback_value is None and is_traced(node):
            return ledger.decide(node, is_required=is_in_assert())
        return ledger.answer_kernel(node, fallback_value)

    def guarded(node: SymNode, file: str, line: int) -> bool:
        if file and not ledger.watches_cpp and not _in_dynamo():
            if os.path.basename(file).startswith(_SHORTCUTS_IN_CPP):
                return bool(ledger.answer_kernel(node, None))
        return guard(node, file, line)

    def expected(node: SymNode, file: str, line: int) -> bool:
        if _in_dynamo():
            return expect(node, file, line)
        if is_traced(node) and not file.endswith((".cpp", ".h")):
            return ledger.decide(node, is_required=True)
        return ledger.grant_kernel(node)

    def constant(node: SymNode) -> int | None:
        """C++ takes a number for a size whose formula has become one."""
        if (value := as_int(node)) is not None and is_traced(node) and not ledger.watches_cpp:
            ledger.check(wrap_node(node), value, Kind.ASSUMED)
        return value

    def inferred(condition: torch.SymBool) -> bool | None:
        """What asks this way is right whatever the answer, provided that it is "unknown"."""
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
