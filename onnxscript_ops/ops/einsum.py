"""Products that are described by which axes they sum over."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Numeric, axis_of, checks, is_static, unsqueeze
from onnxscript_ops.numerics.contraction import Term, contract, matmul, times
from onnxscript_ops.registry import NATIVE, RESULT, aten, call, implements
from onnxscript_ops.torch_compat.symbols import example

_WIDENED_BY_SUMS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32}


@implements(aten.einsum.default, compute=RESULT, complex=NATIVE)
def einsum(equation: str, tensors: Sequence[Numeric], path: Sequence[int] | None = None) -> Numeric:
    inputs, arrow, output = "".join(equation.split()).replace("...", ".").partition("->")
    subscripts = inputs.split(",")
    spans = [x.ndim - len(s) + 1 if "." in s else 0 for s, x in zip(subscripts, tensors)]
    if not arrow:
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [Term(x, _labels(s, span)) for x, s, span in zip(tensors, subscripts, spans)]
    kept = _labels(output, max(spans))
    given = {x.dtype for x in call().fake_arguments["tensors"]}
    if len(terms) > 1 and given <= _WIDENED_BY_SUMS:
        _require_same_dtype(terms, kept)
    return contract(terms, kept, path or ())


def _require_same_dtype(terms: Sequence[Term], kept: Sequence[Hashable]) -> None:
    """Refuse a call that PyTorch widens to int64.

    It does so if it sums over an axis whose size is 1 in every operand but one.
    """
    fakes = call().fake_arguments["tensors"]
    summed: dict[Hashable, list[tuple[Dim, bool]]] = defaultdict(list)
    for term, fake in zip(terms, fakes):
        for label, size in dict(zip(term.labels, fake.shape)).items():
            if label not in kept and term.size(label) != 1:
                summed[label].append((term.size(label), example(size) == 1))
    if is_static(*(size for axes in summed.values() for size, _ in axes)):
        return
    alone = [axes for axes in summed.values() if sum(not is_one for _, is_one in axes) == 1]
    if bool(alone) != (call().fake_result.dtype == torch.int64):
        reason = "the result's dtype depends on whether a dynamic axis is 1, as in the example"
        raise Refusal("tensors", reason, "cast the operands to int64")
    if alone:
        for size, is_one in min(alone, key=lambda axes: sum(not is_static(n) for n, _ in axes)):
            (checks.require_equal if is_one else checks.require_unequal)(size, 1)
        return
    for axes in summed.values():
        for (size, _), (other, _) in itertools.pairwise(axes):
            checks.require_equal(size - other, 0)


def _labels(subscript: str, span: int) -> list[Hashable]:
    """An operand's labels. An ellipsis's axes count from the right, as in a broadcast."""
    before, ellipsis, after = subscript.partition(".")
    return [*before, *(range(-span, 0) if ellipsis else ()), *after]


@implements(aten.tensordot.default, compute=RESULT, complex=NATIVE)
def tensordot(
    a: Numeric, b: Numeric, dims_self: Sequence[int], dims_other: Sequence[int]
) -> Numeric:
    partner = {axis_of(j, b.ndim): axis_of(i, a.ndim) for i, j in zip(dims_self, dims_other)}
    left: list[Hashable] = [*range(a.ndim)]
    right: list[Hashable] = [partner.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    output = [label for label in left + right if label not in partner.values()]
    return contract([Term(a, left), Term(b, right)], output)


@implements(aten.inner.default, compute=RESULT, complex=NATIVE)
def inner(a: Numeric, b: Numeric) -> Numeric:
    return tensordot(a, b, [-1], [-1]) if a.ndim and b.ndim else times(a, b)


@implements(aten.bilinear.default, compute=RESULT, complex=NATIVE)
def bilinear(a: Numeric, b: Numeric, weight: Numeric, bias: Numeric | None) -> Numeric:
    y = matmul(tensordot(a, weight, [-1], [1]), unsqueeze(b, -1))[..., 0]
    return y if bias is None else y + bias


@implements(aten._trilinear.default, compute=RESULT, complex=NATIVE)
def trilinear(
    i1: Numeric,
    i2: Numeric,
    i3: Numeric,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int,
) -> Numeric:
    """`unroll_dim` only orders PyTorch's own loop."""
    rank = i1.ndim + len(expand1)

    def all_but(axes: Sequence[int]) -> list[Hashable]:
        return [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]

    terms = [Term(x, all_but(axes)) for x, axes in ((i1, expand1), (i2, expand2), (i3, expand3))]
    return contract(terms, all_but(sumdim))
