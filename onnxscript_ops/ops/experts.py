"""Products in which each run of rows has a matrix of its own, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Tensor,
    concat,
    constant,
    full,
    item,
    loop,
    op,
    pad,
    reshape,
    sliced,
    take,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.facts import before_transposing
from onnxscript_ops.registry import RESULT, Index, aten, implements, when_defined

_MOST_UNROLLED = 128


@implements(aten._grouped_mm.default, compute=RESULT)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Index | None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`offs` holds where each group ends. What lies beyond the last is zero."""
    if offs is None:
        return matmul(a, b)
    starts = pad(offs, {0: (1, 0)})[:-1]
    starts.refine(offs.shape)
    if a.ndim == 3:
        return _by_rows(b.mT, a.mT, starts, offs).mT
    if b.ndim == 2:
        return _by_terms(a, b, starts, offs)
    return (_by_rows_unrolled if _is_worth_unrolling(b) else _by_rows)(a, b, starts, offs)


def _is_worth_unrolling(weights: Tensor) -> bool:
    """Whether each expert gets its own MatMul.

    Not in float16, where a runtime without the kernel would cast idle experts in every run.
    """
    stored = before_transposing(weights)[0].weight
    return (
        stored is not None and stored.dtype != torch.float16 and 0 < len(stored) <= _MOST_UNROLLED
    )


def _by_rows_unrolled(x: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """A MatMul for each expert, whose weight a runtime can pack once: twice as fast as a Loop."""
    experts, (count, depth), width = int(weights.shape[0]), x.shape, weights.shape[-1]
    unused = count - ends[-1:]
    *groups, _ = op.Split(x, concat([ends - starts, unused], 0), axis=0, outputs=experts + 1)
    for rows in groups:
        rows.shape = [None, depth]
    done = concat([rows @ take(weights, expert, 0) for expert, rows in enumerate(groups)], 0)
    return op.Pad(done, concat([constant([0, 0]), unused, constant([0])], 0), shape=[count, width])


def _by_rows(x: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """A Loop over the experts that were given a row, so that only those are read."""
    busy = op.NonZero(ends > starts, shape=[1, None])[0]
    count, width = x.shape[0], weights.shape[-1]

    def step(turn: Tensor, done: Tensor) -> Sequence[Tensor]:
        expert = busy[turn]
        rows = sliced(x, 0, item(starts[expert]), item(ends[expert]))
        return [concat([done, matmul(rows, _matrix_of(weights, expert))], 0)]

    (done,) = loop(busy.shape[0], step, [full([0, width], 0, x.dtype)], resizes=True)
    return reshape(pad(done, {0: (0, count - done.shape[0])}), [count, width])


def _matrix_of(weights: Tensor, expert: Tensor) -> Tensor:
    """One expert's matrix, picked before any Transpose, which the MatMul then absorbs."""
    if before_transposing(weights)[1] == [0, 2, 1]:
        return take(weights.mT, expert, 0).mT
    return take(weights, expert, 0)


def _by_terms(a: Tensor, b: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """One product for each group of the axis that is summed."""

    def step(group: Tensor) -> Sequence[Tensor]:
        start, end = item(starts[group]), item(ends[group])
        return [matmul(sliced(a, 1, start, end), sliced(b, 0, start, end))]

    return reshape(loop(ends.shape[0], step, [])[0], [ends.shape[0], a.shape[0], b.shape[1]])


@when_defined("transformers::grouped_mm_fallback")
def _serve_transformers(operator: Any) -> None:
    implements(operator, compute=RESULT)(grouped_mm)
