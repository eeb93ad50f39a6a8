"""Inputs at other sizes than the given ones, to catch a size or a branch that was baked in."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from onnxscript_ops.verifier.inputs import conditions
from onnxscript_ops.verifier.inputs.conditions import Condition, Sizes
from onnxscript_ops.verifier.references.replay import Replay

Move = Callable[[int, int], int]  # from a size and its rank among the sizes, to another size

# The program may tie sizes together or need them divisible, so each direction has fallbacks.
_LARGER: list[Move] = [lambda n, rank: n + 1 + 2 * rank, lambda n, _: n + 1, lambda n, _: 2 * n]
_SMALLER: list[Move] = [lambda n, _: n // 2 + 1, lambda n, _: n - 1, lambda n, _: n // 2]
# A boundary is tried if all the program's tensors together stay within one of these there.
_AFFORDABLE_BYTES, _AFFORDABLE_GROWTH = 1 << 30, 8
MOST_TRIES = 32  # a cache has a hundred axes, and a large model as many guards


class Resizer:
    """Calls `check` with resized arguments. That returns False if PyTorch has no result for them.

    `labels` are the graph's names for axes, by the position of the argument and the axis.
    """

    def __init__(
        self,
        replay: Replay,
        arguments: Sequence[Any],
        labels: Mapping[tuple[int, int], str],
        check: Callable[[list[Any]], bool],
    ) -> None:
        self._program, self._arguments, self._check = replay.program, arguments, check
        self.given: Sizes = {}
        self.named: dict[str, sympy.Expr] = {}
        self._formulas: dict[tuple[int, int], sympy.Expr] = {}
        self._places: dict[sympy.Symbol, str] = {}
        fixed = set()
        for position, (node, value) in enumerate(zip(replay.inputs, arguments)):
            traced = node.meta.get("val")
            if isinstance(traced, torch.SymInt):
                fixed |= traced.node.expr.free_symbols
            for axis, size in enumerate(getattr(traced, "shape", ())):
                if isinstance(size, torch.SymInt):
                    formula = self._formulas[position, axis] = size.node.expr
                    self._learn(formula, value.shape[axis], f"axis {axis} of {node.name}")
                    if label := labels.get((position, axis)):
                        self.named[label] = formula
        self._free = [symbol for symbol in self.given if symbol not in fixed]
        self._ran: list[Sizes] = [self.given]
        self._refused: list[Sizes] = []
        #: The sizes of the arguments that `check` is being called with.
        self.current = self.given
        #: Boundaries that were left untried, as the tensors would be too large there.
        self.too_large: list[str] = []
        #: Whether there were more sizes to try than MOST_TRIES.
        self.is_cut_short = False

    def try_nearby(self, within_ranges: bool) -> None:
        """Try a larger size and a smaller one."""
        for moves in (_LARGER, _SMALLER):
            self._first_that_runs(self._moved(self._free, moves, within_ranges))

    def try_unvaried(self, within_ranges: bool) -> None:
        """Try alone each axis that would not move together with all the others."""
        for symbol in self._free:
            if not self._has_varied(symbol) and len(self._free) > 1:
                for moved in (self._twins(symbol), [symbol]):
                    if self._first_that_runs(self._moved(moved, _LARGER + _SMALLER, within_ranges)):
                        break

    def try_ones(self) -> None:
        """Try each axis at 1, where broadcasting and `squeeze` act."""
        for symbol in self._free:
            if all(sizes[symbol] != 1 for sizes in self._ran):
                self._first_that_runs(self._with(symbol, [1]))

    def try_both_sides(self, condition: Condition) -> None:
        """Try both sides of a condition's boundary, along the first axis that can cross it."""
        if self.is_cut_short or not set(condition.symbols) <= self.given.keys():
            return  # a condition on other symbols is about the data
        outcome = condition.holds(self.given)

        def is_across(sizes: Sizes) -> bool:
            return condition.holds(sizes) not in (None, outcome)

        for symbol in (symbol for symbol in condition.symbols if symbol in self._free):
            if (boundary := condition.boundary(self.given, symbol)) is None:
                continue
            (near, far), given = boundary, self.given[symbol]
            if not self._is_affordable(self.given | dict.fromkeys(self._twins(symbol), far)):
                self.too_large.append(f"{self._places[symbol]} at {far}")
                continue
            self._first_that_runs(self._with(symbol, [near]))
            # The model may need the axis to be divisible, as the given size is.
            beyond = [far, 2 * far - near, math.ceil(far / max(given, 1)) * given, given // 2]
            if self._first_that_runs(filter(is_across, self._with(symbol, beyond))):
                return

    def unvaried(self) -> list[str]:
        """The dynamic axes for which no other size was found that PyTorch runs."""
        return [self._places[symbol] for symbol in self._free if not self._has_varied(symbol)]

    def _has_varied(self, symbol: sympy.Symbol) -> bool:
        return any(sizes[symbol] != self.given[symbol] for sizes in self._ran)

    def _learn(self, formula: sympy.Expr, actual: int, where: str) -> None:
        expression = formula.subs(self.given)
        if len(expression.free_symbols) == 1 and expression.is_polynomial():
            (symbol,) = expression.free_symbols
            roots = [actual] if expression == symbol else sympy.solve(expression - actual, symbol)
            if roots:
                self.given[symbol], self._places[symbol] = int(roots[0]), where

    def _moved(
        self, symbols: list[sympy.Symbol], moves: list[Move], within_ranges: bool
    ) -> Iterator[Sizes]:
        ranks = sorted({self.given[symbol] for symbol in symbols})
        for move in moves:
            moved = {s: move(self.given[s], ranks.index(self.given[s])) for s in symbols}
            if within_ranges:
                moved = {s: self._within_range(s, n) for s, n in moved.items()}
            if all(n > 0 for n in moved.values()) and self.given | moved != self.given:
                yield self.given | moved

    def _with(self, symbol: sympy.Symbol, values: list[int]) -> Iterator[Sizes]:
        for n in filter(None, values):
            for moved in (self._twins(symbol), [symbol]):
                yield self.given | dict.fromkeys(moved, n)

    def _twins(self, symbol: sympy.Symbol) -> list[sympy.Symbol]:
        """The axes of the same size. Most often they are meant to be equal, as a mask's are."""
        return [other for other in self._free if self.given[other] == self.given[symbol]]

    def _first_that_runs(self, candidates: Iterable[Sizes]) -> bool:
        for sizes in candidates:
            if sizes in self._ran:
                return True
            if len(self._ran) + len(self._refused) > MOST_TRIES:
                self.is_cut_short = True
                break
            if sizes in self._refused or (arguments := self._resized(sizes)) is None:
                continue
            self.current = sizes
            try:
                runs = self._check(arguments)
            finally:
                self.current = self.given
            (self._ran if runs else self._refused).append(sizes)
            if runs:
                return True
        return False

    def _within_range(self, symbol: sympy.Symbol, size: int) -> int:
        bounds = self._program.range_constraints.get(symbol)
        return int(min(max(size, bounds.lower, 1), bounds.upper)) if bounds else max(size, 2)

    def _resized(self, sizes: Sizes) -> list[Any] | None:
        """Cut or repeat the user's own data, which keeps token ids and masks meaningful."""
        arguments = list(self._arguments)
        for (position, axis), formula in self._formulas.items():
            value, wanted = arguments[position], formula.subs(sizes)
            if not wanted.is_Integer or wanted == value.shape[axis]:
                continue
            if wanted < 0 or value.shape[axis] == 0:
                return None
            positions = torch.arange(int(wanted), device=value.device) % value.shape[axis]
            resized = value.detach().index_select(axis, positions)
            arguments[position] = resized.requires_grad_(value.requires_grad)
        return arguments

    def _is_affordable(self, sizes: Sizes) -> bool:
        return self._bytes(sizes) <= max(
            _AFFORDABLE_BYTES, _AFFORDABLE_GROWTH * self._bytes(self.given)
        )

    def _bytes(self, sizes: Sizes) -> int:
        """The bytes of the tensors that grow with the inputs.

        A size that the data decides counts as 1.
        """
        values = {symbol: sympy.Integer(n) for symbol, n in sizes.items()}

        @functools.cache
        def length(formula: sympy.Expr) -> int:
            return int(n) if (n := formula.xreplace(values)).is_Integer else 1

        return sum(n * math.prod(map(length, shape)) for shape, n in self._dynamic_shapes.items())

    @functools.cached_property
    def _dynamic_shapes(self) -> dict[tuple[sympy.Expr, ...], int]:
        """Each dynamic shape, with the bytes that its tensors take for one element of it."""
        shapes: dict[tuple[sympy.Expr, ...], int] = collections.Counter()
        for x in conditions.traced_values(self._program):
            shape: Any = x.shape if isinstance(x, torch.Tensor) else ()
            if dynamic := tuple(n.node.expr for n in shape if isinstance(n, torch.SymInt)):
                shapes[dynamic] += x.element_size() * math.prod(n for n in shape if type(n) is int)
        return shapes
