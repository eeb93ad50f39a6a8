"""Inputs at other sizes than the traced ones, to catch a size that was baked in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch

from onnxscript_ops.verify.errors import InputError
from onnxscript_ops.verify.references.replay import Replay, map_tensors

T = TypeVar("T")
Sizes = dict[sympy.Symbol, int]
Move = Callable[[int, int], int]  # from a size and its rank among the sizes, to another size

# The program may tie sizes together or need them divisible, so each direction has fallbacks.
_LARGER: list[Move] = [lambda n, rank: n + 1 + 2 * rank, lambda n, _: n + 1, lambda n, _: 2 * n]
_SMALLER: list[Move] = [lambda n, _: n // 2 + 1, lambda n, _: n - 1, lambda n, _: n // 2]


class Resizer:
    def __init__(self, replay: Replay, arguments: Sequence[Any]) -> None:
        self._replay, self._arguments = replay, arguments
        self._traced = [node.meta.get("val") for node in replay.inputs]
        self._sizes: Sizes = {}
        self._axes: dict[sympy.Symbol, str] = {}
        fixed = set()
        for node, traced, value in zip(replay.inputs, self._traced, arguments):
            if isinstance(traced, torch.SymInt):
                fixed |= traced.node.expr.free_symbols
            for axis, size in enumerate(getattr(traced, "shape", ())):
                self._learn(size, value.shape[axis], f"axis {axis} of {node.name}")
        self._free = [symbol for symbol in self._sizes if symbol not in fixed]
        self._varied: set[sympy.Symbol] = set()

    def others(self, run: Callable[[list[Any]], T]) -> Iterator[T]:
        """`run` at larger sizes and at smaller ones. It raises InputError to refuse a size."""
        for moves in (_LARGER, _SMALLER):
            yield from self._first_that_runs(run, self._free, moves)
        for symbol in self._free:
            if symbol not in self._varied and len(self._free) > 1:
                yield from self._first_that_runs(run, [symbol], _LARGER + _SMALLER)

    def unvaried(self) -> list[str]:
        """The dynamic axes for which `others` found no size that PyTorch runs."""
        return [self._axes[symbol] for symbol in self._free if symbol not in self._varied]

    def check_guards(self, arguments: Sequence[Any]) -> None:
        """Raises InputError if the program was not captured for such sizes. Slow."""
        program = self._replay.program
        copies = map_tensors(torch.clone, arguments)
        args, kwargs = program.call_spec.in_spec.unflatten(copies)
        module = program.module()
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.func.functional_call(module, buffers, args, kwargs)
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"The program was not exported for these sizes: {error}.") from error

    def _learn(self, size: int | torch.SymInt, actual: int, where: str) -> None:
        if isinstance(size, int):
            return
        expression = size.node.expr.subs(self._sizes)
        if len(expression.free_symbols) == 1 and expression.is_polynomial():
            (symbol,) = expression.free_symbols
            roots = [actual] if expression == symbol else sympy.solve(expression - actual, symbol)
            if roots:
                self._sizes[symbol], self._axes[symbol] = int(roots[0]), where

    def _first_that_runs(
        self, run: Callable[[list[Any]], T], symbols: list[sympy.Symbol], moves: list[Move]
    ) -> Iterator[T]:
        ranks = sorted({self._sizes[symbol] for symbol in symbols})
        tried = [self._sizes]
        for move in moves:
            sizes = self._sizes | {
                s: self._within_range(s, move(self._sizes[s], ranks.index(self._sizes[s])))
                for s in symbols
            }
            if sizes in tried:
                continue
            tried.append(sizes)
            try:
                result = run([_resize(*pair, sizes) for pair in zip(self._arguments, self._traced)])
            except InputError:
                continue
            self._varied.update(s for s in symbols if sizes[s] != self._sizes[s])
            yield result
            return

    def _within_range(self, symbol: sympy.Symbol, size: int) -> int:
        bounds = self._replay.program.range_constraints.get(symbol)
        return int(min(max(size, bounds.lower, 1), bounds.upper)) if bounds else max(size, 2)


def _resize(value: Any, traced: Any, sizes: Sizes) -> Any:
    """Cut or repeat the user's own data, which keeps token ids and masks meaningful."""
    for axis, size in enumerate(getattr(traced, "shape", ())):
        wanted = sympy.Integer(size) if isinstance(size, int) else size.node.expr.subs(sizes)
        if not wanted.is_Integer or wanted == value.shape[axis]:
            continue
        if wanted < 0 or value.shape[axis] == 0:
            raise InputError("There is no data to repeat.")
        positions = torch.arange(int(wanted), device=value.device) % value.shape[axis]
        value = value.detach().index_select(axis, positions)
    return value
