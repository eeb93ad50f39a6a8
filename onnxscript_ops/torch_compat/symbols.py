"""PyTorch's symbolic sizes: new symbols, and the values of formulas at one choice of sizes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.sym_node import _NO_HINT, SymNode
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    SLoc,
    ValueRangesSLoc,
    uninteresting_files,
)
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.symbol import SymT, make_symbol
from torch.utils._sympy.value_ranges import ValueRanges

from onnxscript_ops.torch_compat import frames

SIZE_RANGE = ValueRanges(0, int_oo)
#: The value that kernels are given for a size that depends on data. It is large, and has many
#: divisors.
_TYPICAL_SIZE = 840
_MOST_TRIALS = 600


def active_env() -> ShapeEnv:
    return torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr, return-value]


def definitions(env: ShapeEnv) -> dict[sympy.Symbol, sympy.Expr]:
    """The symbols that we have made as other names for formulas, oldest first."""
    return vars(env).setdefault("onnxscript_ops_definitions", {})


def new_symbol(env: ShapeEnv, example: Any, bounds: ValueRanges | None = None) -> sympy.Symbol:
    """An integer symbol. Without an example it is one that depends on data."""
    bounds = bounds or ValueRanges.unknown_int()
    if example is None:
        with env.ignore_fresh_unbacked_symbols():
            symbol = env.create_unbacked_symint().node.expr
    else:
        number = 1000 + len(env.var_to_range)  # above those of the inputs
        symbol = make_symbol(SymT.SIZE, number, integer=True, nonnegative=bounds.lower >= 0 or None)
        env.backed_var_to_val[symbol] = sympy.Integer(example)
        env.var_to_sources[symbol] = []
    env.var_to_range[symbol] = bounds
    env.var_to_range_sloc[symbol] = ValueRangesSLoc(*[SLoc(None, None)] * 2)
    return symbol


def alias_of(env: ShapeEnv, formula: sympy.Expr, example: Any) -> sympy.Symbol:
    """A symbol that equals the formula, and of which sympy knows only the bounds."""
    aliases = vars(env).setdefault("onnxscript_ops_aliases", {})
    if formula not in aliases:
        aliases[formula] = new_symbol(env, example, env.bound_sympy(formula))
        definitions(env)[aliases[formula]] = formula
    return aliases[formula]


def with_formula(node: SymNode, formula: Any = None) -> SymNode:
    """A copy of a node, with this formula if one is given, that a tracer tells apart from it."""
    formula = node._expr if formula is None else formula
    hint = _NO_HINT if node.hint is None else node.hint
    return SymNode(formula, node.shape_env, node.pytype, hint)


def size_of(env: ShapeEnv, symbol: sympy.Symbol) -> torch.SymInt:
    return torch.SymInt(SymNode(symbol, env, int, int(env.backed_var_to_val[symbol])))


def new_number(env: ShapeEnv, kind: type, example: Any, bounds: ValueRanges | None = None) -> Any:
    """A SymInt, SymBool or SymFloat that nothing is known about but its bounds."""
    if kind is float:
        with env.ignore_fresh_unbacked_symbols():
            number = env.create_unbacked_symfloat()
        if bounds is not None:
            env.var_to_range[number.node.expr] = ValueRanges(float(bounds.lower), sympy.oo)
        return number
    hint = _NO_HINT if example is None else kind(example)
    example = None if example is None else int(example)
    if kind is bool:
        formula = sympy.Eq(new_symbol(env, example, ValueRanges(0, 1)), 1)
        return torch.SymBool(SymNode(formula, env, bool, hint))
    return torch.SymInt(SymNode(new_symbol(env, example, bounds), env, int, hint))


def bound(number: torch.SymInt, largest: int) -> None:
    """Tell PyTorch that a new symbol lies between 0 and `largest`."""
    env, symbol = number.node.shape_env, number.node.expr
    env.var_to_range[symbol] = ValueRanges(0, largest)
    vars(env).setdefault("onnxscript_ops_bounds", {})[symbol] = largest


def bound_below(number: torch.SymInt, least: int) -> None:
    """Tell PyTorch that a new symbol is no less than this."""
    number.node.shape_env.var_to_range[number.node.expr] &= ValueRanges(least, SIZE_RANGE.upper)


def bound_of(number: torch.SymInt) -> int | None:
    """The bound that was given to `bound`. PyTorch's own ranges may rest on a kernel's guess."""
    return vars(number.node.shape_env).get("onnxscript_ops_bounds", {}).get(number.node.expr)


def expanded(env: ShapeEnv, formula: sympy.Basic) -> sympy.Basic:
    """The formula with each alias replaced by its definition."""
    named = definitions(env)
    while formula.free_symbols & named.keys():
        formula = formula.xreplace(named)
    return formula


def underlying(env: ShapeEnv, formula: Any) -> set[sympy.Symbol]:
    """The symbols that a formula depends on, with aliases replaced by their definitions."""
    named, seen, pending = definitions(env), set(), list(formula.free_symbols)
    while pending:
        if (symbol := pending.pop()) not in seen:
            seen.add(symbol)
            pending += named[symbol].free_symbols if symbol in named else ()
    return seen - named.keys()


def required_axes(env: ShapeEnv) -> dict[sympy.Symbol, tuple[str, int]]:
    """The input and the axis of each symbol that the user has asked to be dynamic."""
    return vars(env).setdefault("onnxscript_ops_axes", {})


def is_non_negative(size: torch.SymInt) -> bool:
    """Whether `size >= 0` follows from its formula alone, without the checks on data."""
    env, formula = size.node.shape_env, size.node._expr
    is_on_sizes = underlying(env, formula) <= env.backed_var_to_val.keys()
    return is_on_sizes and bool(env.bound_sympy(formula).lower >= 0)


def example(size: Any) -> int | None:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def typical(size: Any) -> int:
    """The example's size. Each number that depends on data is taken for a prime of its own."""
    if (known := example(size)) is not None:
        return known
    env = size.node.shape_env
    unknown = [symbol for symbol in env.var_to_range if symbol not in env.backed_var_to_val]
    primes = {symbol: sympy.prime(100 + index) for index, symbol in enumerate(unknown)}
    return int(expanded(env, size.node.expr).subs({**primes, **env.backed_var_to_val}))


def axes_that_make_contiguous(x: torch.Tensor) -> list[tuple[int, ...]]:
    """The smallest sets of dynamic axes such that a fake tensor is contiguous if they are all 1."""
    sizes, strides = ([sympy.sympify(n) for n in numbers] for numbers in (x.shape, x.stride()))
    dynamic = [axis for axis, size in enumerate(sizes) if size.free_symbols]
    found: list[tuple[int, ...]] = []
    for count in range(1, len(dynamic) + 1):
        for axes in itertools.combinations(dynamic, count):
            ones = {sizes[axis]: sympy.Integer(1) for axis in axes}
            kept = [axis for axis in range(x.ndim) if axis not in axes and sizes[axis] != 1]
            wanted = {axis: sympy.Mul(*(sizes[a] for a in kept if a > axis)) for axis in kept}
            fits = all(
                (strides[a] - step).xreplace(ones).expand() == 0 for a, step in wanted.items()
            )
            if fits and not any(set(smaller) <= set(axes) for smaller in found):
                found.append(axes)
    return found


def axis_names(env: ShapeEnv) -> dict[sympy.Symbol, str]:
    return vars(env).setdefault("onnxscript_ops_axis_names", {})


def axis_label(size: torch.SymInt) -> str | None:
    """The name that the user gave an input's axis, or that of its Dim."""
    env, symbol = size.node.shape_env, size.node._expr
    source = getattr((env.var_to_sources.get(symbol) or [None])[0], "name", None)
    return axis_names(env).get(symbol) or env.source_name_to_debug_name.get(source)


def guards(env: ShapeEnv, *, of_kernels: bool) -> Iterator[tuple[Any, str, int]]:
    """The guards of a capture that we did not watch, each with its file and line."""
    records: list[Any] = [(x.expr, x.sloc.framework_loc, x.sloc) for x in env.guards]
    for deferred in env.deferred_runtime_asserts.get(None, ()):
        outside = (
            x for x in reversed(deferred.stack.summary()) if x.filename not in uninteresting_files()
        )
        records.append((deferred.expr, next(outside, None), None))
    for formula, frame, place in records:
        if hasattr(frame, "filename") and frames.is_model_code(frame.filename):
            yield formula, frame.filename, frame.lineno
        elif of_kernels or "_dynamo" in getattr(frame, "filename", ""):  # it names the model's line
            found = re.search(r"# (\S+):(\d+) in ", getattr(place, "maybe_user_loc", None) or "")
            yield formula, *((found[1], int(found[2])) if found else ("", 0))


def declare_ours(program: torch.export.ExportedProgram, env: ShapeEnv) -> None:
    """Add our symbols to the program's ranges. A saved program loads only if it has them all."""
    ours = (symbol for symbol, sources in env.var_to_sources.items() if not sources)
    program.range_constraints.update({symbol: env.var_to_range[symbol] for symbol in ours})


def outside_dynamo(env: ShapeEnv, formula: Any) -> Any:
    """A formula in Dynamo's symbols for a body, rewritten in the symbols of the body's caller."""
    values = InstructionTranslator.current_tx().output.resolve_source_value

    def outer(symbol: sympy.Symbol) -> Any:
        sources = env.var_to_sources.get(symbol)
        if not sources or not isinstance(size := values(sources[0]), torch.SymInt):
            return symbol
        return expanded(size.node.shape_env, size.node._expr)

    return formula.xreplace({symbol: outer(symbol) for symbol in formula.free_symbols})


def is_settled(env: ShapeEnv, formula: Any) -> bool:
    """Whether the bounds of its symbols leave a formula one value."""
    return not formula.free_symbols or env.bound_sympy(formula).is_singleton()


class Assignment:
    """A value for each symbol, or None where it is not known."""

    def __init__(self, env: ShapeEnv, choose: Callable[[sympy.Symbol], Any]) -> None:
        self.env, self._choose = env, choose
        self._values: dict[Any, Any] = {}

    def __call__(self, formula: Any) -> Any:
        """The formula's value, as a sympy number or truth value."""
        if formula not in self._values:
            if (value := self._evaluate(formula)) is None:
                return None
            self._values[formula] = value
        return self._values[formula]

    def _evaluate(self, formula: Any) -> Any:
        if formula.is_Symbol:
            definition = definitions(self.env).get(formula)
            return self._choose(formula) if definition is None else self(definition)
        values = {symbol: self(symbol) for symbol in formula.free_symbols}
        if any(value is None for value in values.values()):
            return None
        try:
            return formula.xreplace(values)
        except ZeroDivisionError:
            return None

    def changed(self, values: dict[sympy.Symbol, Any]) -> Assignment:
        return Assignment(self.env, lambda symbol: values.get(symbol, self._choose(symbol)))

    def general(self, kept: frozenset[sympy.Symbol] = frozenset()) -> Assignment:
        """This assignment, completed, and without the sizes 0 and 1 that kernels treat apart."""

        def choose(symbol: sympy.Symbol) -> Any:
            value = self._choose(symbol)
            if value is not None and (symbol in kept or not symbol.is_integer or value > 1):
                return value
            if not symbol.is_integer:
                return sympy.Float(1.0)
            bounds = self.env.var_to_range.get(symbol, SIZE_RANGE)
            wanted = sympy.Integer(_TYPICAL_SIZE) if value is None else value + 2
            return wanted if wanted in bounds else bounds.upper if value is None else value

        return Assignment(self.env, choose)

    def satisfying(self, condition: Any) -> Assignment:
        """A nearby assignment at which the condition holds, or else this one."""
        if self(condition) is sympy.true:
            return self
        symbols = sorted(underlying(self.env, condition), key=str)
        if self(condition) is None and len(symbols) > 1:
            return self
        for values in itertools.islice(self._nearby(condition, symbols), _MOST_TRIALS):
            if (trial := self.changed(values))(condition) is sympy.true:
                return trial
        return self

    def _nearby(self, condition: Any, symbols: list[sympy.Symbol]) -> Iterator[dict[Any, Any]]:
        symbols = [symbol for symbol in symbols if symbol.is_integer]
        known = [int(value) for symbol in symbols if (value := self(symbol)) is not None]
        marks = [abs(int(number)) for number in condition.atoms(sympy.Rational, sympy.Float)]
        sizes = [n * factor for n in known for factor in (2, 3, 8, 64)] + [n // 2 for n in known]
        sizes += [n + step for step in (0, 1, -1, 2, 3, 5) for n in (*known, *sorted(marks))]
        sizes += [*(n + step for n in known for step in range(-8, 33)), 3, 2, 1, 0]
        for group in (*([symbol] for symbol in symbols), symbols):
            for size in dict.fromkeys(sizes):
                if all(size in self.env.var_to_range.get(symbol, SIZE_RANGE) for symbol in group):
                    yield dict.fromkeys(group, sympy.Integer(size))
