"""Sums of products over labelled axes, as matrix products."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence

import torch

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    broadcast_shape,
    composite,
    expand,
    flatten,
    full,
    narrow,
    op,
    permute,
    product,
    real_part,
    reduce_sum,
    reshape,
    squeeze,
    unsqueeze,
)
from onnxscript_ops.numerics.facts import before_transposing

#: With fewer rows than this in each product of a stack, one transposed copy is the cheaper way.
_FEWEST_ROWS_IN_PLACE = 8


def matmul(a: Numeric, b: Numeric) -> Numeric:
    """`torch.matmul`."""
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if 0 in a.shape or 0 in b.shape:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return full([*batch, *a.shape[-2:-1], b.shape[-1]], 0, a.dtype)
    return a @ b


@composite("Linear", lambda x, weight, bias: [(x.dtype, [*x.shape[:-1], weight.shape[0]])])
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x · weightᵀ + bias, for floats. The weight is a matrix, and nothing is statically empty."""
    if bias is not None and x.ndim == 2:
        return op.Gemm(x, weight, bias, transB=1, shape=[x.shape[0], weight.shape[0]])
    return project(x, weight, bias)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.mT if bias is None else x @ weight.mT + bias


def biased(y: Numeric, bias: Numeric | None) -> Numeric:
    """`y` with a number added to each channel, which is axis 1."""
    return y if bias is None else y + reshape(bias, [*bias.shape] + [1] * (y.ndim - 2))


def times(a: Numeric, b: Numeric) -> Numeric:
    return a & b if a.dtype == torch.bool else a * b


def diagonal(x: Numeric) -> Numeric:
    """The main diagonal of square matrices."""
    n = x.shape[-1]
    return narrow(flatten(x, -2), -1, 0, n, n + 1)


@dataclasses.dataclass(eq=False)
class Term:
    """A tensor with a label for each axis."""

    tensor: Numeric
    labels: list[Hashable]

    def size(self, label: Hashable) -> Dim:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def grouped(self, groups: Sequence[Sequence[Hashable]]) -> Numeric:
        """The tensor with one axis for each group of labels.

        A label that it lacks counts as size 1.
        """
        shape = [product([self.size(label) for label in group]) for group in groups]
        runs = [[self.labels.index(a) for a in group if a in self.labels] for group in groups]
        runs, x = [run for run in runs if run], self.tensor
        adjacent = all(run == list(range(run[0], run[0] + len(run))) for run in runs)
        if adjacent and before_transposing(real_part(x))[1] is None:
            # Merged first, the Transpose comes right before the MatMul, which can absorb it.
            stored = sorted(runs)
            x = reshape(x, [product([x.shape[axis] for axis in run]) for run in stored])
            return reshape(permute(x, [stored.index(run) for run in runs]), shape)
        return reshape(permute(x, [axis for run in runs for axis in run]), shape)


def contract(
    terms: Sequence[Term], output: Sequence[Hashable], path: Sequence[int] = ()
) -> Numeric:
    """Einstein's summation. `path` lists pairs of terms to take; each result joins the end."""
    pending = [_distinct(term) for term in terms]
    pairs = list(zip(path[::2], path[1::2]))
    while len(pending) > 1:
        first, second = sorted(pairs[0]) if pairs else (0, 1)
        b, a = pending.pop(second), pending.pop(first)
        needed = [*output, *(label for term in pending for label in term.labels)]
        pending.insert(len(pending) if pairs else 0, _pair(a, b, needed))
        pairs = pairs[1:]
    return _summed(pending[0], output).grouped([[label] for label in output])


def _distinct(term: Term) -> Term:
    """The term without its axes of size 1, and with the diagonal for a repeated label."""
    kept = [axis for axis, size in enumerate(term.tensor.shape) if size != 1]
    x = reshape(term.tensor, [term.tensor.shape[axis] for axis in kept])
    labels = [term.labels[axis] for axis in kept]
    while repeated := [label for label in labels if labels.count(label) > 1]:
        twins = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.ndim) if axis not in twins]
        x = diagonal(permute(x, others + twins))
        labels = [labels[axis] for axis in others + twins[:1]]
    return Term(x, labels)


def _summed(term: Term, needed: Collection[Hashable]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    return Term(reduce_sum(term.tensor, axes), [a for a in term.labels if a in needed])


def _pair(a: Term, b: Term, needed: list[Hashable]) -> Term:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    inner = [label for label in a.labels if label not in needed]
    if not inner:
        labels = [label for label in dict.fromkeys(needed) if label in a.labels + b.labels]
        axes = [[label] for label in labels]
        return Term(times(a.grouped(axes), b.grouped(axes)), labels)

    own = [label for label in dict.fromkeys(needed) if (label in a.labels) != (label in b.labels)]
    if own and own[-1] in a.labels and own[0] in b.labels:  # spares a Transpose of the result
        a, b = b, a
    a, b = _stretched(a, b, inner), _stretched(b, a, inner)
    stack, rows = _stack_and_rows(a, b, inner)
    columns = [label for label in b.labels if label not in a.labels]
    batch = [[label] for label in stack]
    right = b.grouped([*batch, inner, columns])
    while right.ndim > 2 and right.shape[0] == 1:
        right = squeeze(right, 0)
    result = matmul(a.grouped([*batch, rows, inner]), right)
    shape = [*result.shape[:-2], *map(a.size, rows), *map(b.size, columns)]
    return Term(reshape(result, shape), stack + rows + columns)


def _stretched(term: Term, other: Term, labels: list[Hashable]) -> Term:
    """The term, broadcast along these labels, since MatMul does not broadcast what it sums."""
    shape = [
        broadcast_shape([size], [other.size(label)])[0] if label in labels else size
        for label, size in zip(term.labels, term.tensor.shape)
    ]
    return Term(expand(term.tensor, shape), term.labels)


def _stack_and_rows(
    a: Term, b: Term, inner: list[Hashable]
) -> tuple[list[Hashable], list[Hashable]]:
    """Which labels of `a` index the stack of matrices, and which their rows."""
    outer = [label for label in a.labels if label not in inner]
    shared = [label for label in outer if label in b.labels]
    if a.labels == outer + inner:  # as it lies, with `b` broadcast along the stack
        split = outer.index(shared[-1]) + 1 if shared else max(len(outer) - 1, 0)
        count = product([a.size(label) for label in outer[split:]])
        if not shared or not isinstance(count, int) or count >= _FEWEST_ROWS_IN_PLACE:
            return outer[:split], outer[split:]
    return shared, [label for label in outer if label not in shared]
