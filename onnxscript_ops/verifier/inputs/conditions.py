"""Conditions on the inputs' sizes at which a program may change its behaviour."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch

Sizes = dict[sympy.Symbol, int]
_FUNCTIONS = {name: value for name, value in vars(math).items() if not name.startswith("_")} | {
    value.__name__: value for value in (abs, float, int, math, max, min, round)
}
_ARITHMETIC = (
    ast.BinOp,
    ast.BoolOp,
    ast.UnaryOp,
    ast.Compare,
    ast.IfExp,
    ast.Call,
    ast.Name,
    ast.Constant,
)
_LARGEST = 1 << 20


@dataclasses.dataclass(frozen=True)
class Condition:
    symbols: tuple[sympy.Symbol, ...]
    constants: frozenset[int]  # likely sizes for the outcome to change at
    evaluate: Callable[[Sizes], Any]

    def holds(self, sizes: Sizes) -> bool | None:
        """The condition's outcome at these sizes, or None where it has no value."""
        try:
            return bool(self.evaluate(sizes))
        except (ArithmeticError, AssertionError, TypeError, ValueError):
            return None

    def boundary(self, sizes: Sizes, symbol: sympy.Symbol) -> tuple[int, int] | None:
        """Neighbouring values of one size: the last with the given outcome, and the next."""
        near, outcome = sizes[symbol], self.holds(sizes)

        def differs(n: int) -> bool:
            return self.holds(sizes | {symbol: n}) not in (None, outcome)

        marks = {near, 1, *self.constants, *(sizes[other] for other in self.symbols)}
        guesses = {n + step for n in marks for step in (-1, 0, 1)} | {2 * near, _LARGEST}
        ordered = sorted((n for n in guesses if 0 < n != near), key=lambda n: (abs(n - near), -n))
        if (far := next(filter(differs, ordered), None)) is None:
            return None
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (near, middle) if differs(middle) else (middle, far)
        return near, far


def of_formula(formula: sympy.Basic) -> Condition:
    symbols = tuple(sorted(formula.free_symbols, key=str))
    return Condition(
        symbols,
        frozenset(abs(int(n)) for n in formula.atoms(sympy.Integer)),
        lambda sizes: formula.xreplace({s: sympy.Integer(sizes[s]) for s in symbols}),
    )


def of_text(text: str, axes: Mapping[str, sympy.Expr]) -> Condition | None:
    """A Python expression in the names of axes. None if it is anything but arithmetic on those."""
    try:
        tree = ast.parse(text, mode="eval")
    except SyntaxError:
        return None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    if not all(map(_is_arithmetic, nodes)) or not names <= {*axes, *_FUNCTIONS}:
        return None
    used, code = {name: axes[name] for name in names & axes.keys()}, compile(tree, "", "eval")
    numbers = (node.value for node in nodes if isinstance(node, ast.Constant))

    def evaluate(sizes: Sizes) -> Any:
        values = {name: int(size.subs(sizes)) for name, size in used.items()}
        return eval(code, {**_FUNCTIONS, **values, "__builtins__": {}})

    return Condition(
        tuple(sorted({s for size in used.values() for s in size.free_symbols}, key=str)),
        frozenset(n for n in numbers if isinstance(n, int)),
        evaluate,
    )


def recorded(program: torch.export.ExportedProgram, assumed_too: bool) -> Iterator[sympy.Basic]:
    """What the program computes to branch on, and then what it assumes: ranges and guards."""
    values = list(traced_values(program))
    yield from (value.node.expr for value in values if isinstance(value, torch.SymBool))
    if not assumed_too:
        return
    for size, bounds in program.range_constraints.items():
        yield from (size <= n for n in [bounds.upper] if n.is_Integer)
        yield from (size >= n for n in [bounds.lower] if n.is_Integer)
    sizes: Any = (n for x in values if isinstance(x, torch.Tensor) for n in x.shape)
    if (size := next((n for n in sizes if isinstance(n, torch.SymInt)), None)) is not None:
        records = size.node.shape_env
        deferred = [each for group in records.deferred_runtime_asserts.values() for each in group]
        yield from (records.replace(each.expr) for each in (*deferred, *records.guards))


def traced_values(program: torch.export.ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node.meta.get("val") for node in module.graph.nodes)


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value) == "math" and not node.attr.startswith("_")
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return isinstance(node, _ARITHMETIC)
