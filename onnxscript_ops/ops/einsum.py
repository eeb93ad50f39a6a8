"""Products that are described by which axes they sum over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Numeric, axis_of, checks, is_static, product, unsqueeze
from onnxscript_ops.numerics.contraction import Term, contract, matmul, times
from onnxscript_ops.registry import NATIVE, RESULT, aten, call, implements
from onnxscript_ops.torch_adapter.symbols import example


@implements(aten.einsum.default, compute=RESULT, complex=NATIVE)
def einsum(equation: str, tensors: Sequence[Numeric], path: Sequence[int] | None = None) -> Numeric:
    inputs, arrow, output = "".join(equation.split()).replace("...", ".").partition("->")
    subscripts = inputs.split(",")
    spans = [x.ndim - len(s) + 1 if "." in s else 0 for s, x in zip(subscripts, tensors)]
    if not arrow:
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [Term(x, _labels(s, span)) for x, s, span in zip(tensors, subscripts, spans)]
    kept = _labels(output, max(spans))
    if tensors[0].dtype == torch.int64 != call().fake_arguments["tensors"][0].dtype:
        _require_widening([term.labels for term in terms], [x.shape for x in tensors], kept)
    return contract(terms, kept, path or ())


def _require_widening(labels: Sequence[Any], shapes: Sequence[Any], kept: Sequence[Any]) -> None:
    """PyTorch widens integers to int64 only if it sums over an axis that one operand alone has."""

    def summed_alone(shapes: Sequence[Any]) -> Dim:
        axes = [{a: n for a, n in zip(*each) if n != 1} for each in zip(labels, shapes)]
        owners = Counter(a for each in axes for a in each if a not in kept)
        return product([n for each in axes for a, n in each.items() if owners[a] == 1])

    examples = [[example(n) for n in x.shape] for x in call().fake_arguments["tensors"]]
    count, is_known = summed_alone(shapes), all(None not in shape for shape in examples)
    if not is_static(count) and is_known and summed_alone(examples) == 1:
        reason = "the result's dtype depends on whether a dynamic axis is 1, as in the example"
        raise Refusal("tensors", reason, "cast the operands to int64")
    checks.require_unequal(count, 1)


def _labels(subscript: str, span: int) -> list[Hashable]:
    """The axes of an ellipsis count from the right, so that they line up as in a broadcast."""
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
