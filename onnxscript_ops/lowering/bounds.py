"""Checks the indices of gathers and scatters, for the providers whose kernels cannot raise.

Translations count on a kernel to stop at a bad index. A GPU's clamps it, or skips it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops.graph import (
    Dim,
    Numeric,
    Tensor,
    assumes_finite,
    checks,
    concat,
    constant,
    flatten,
    is_static,
    op,
    reduce_min,
    size_min,
)
from onnxscript_ops.graph.schemas import Request
from onnxscript_ops.graph.size import at_most, is_from_data
from onnxscript_ops.lowering.dead_code import is_check
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering
from onnxscript_ops.numerics.facts import span
from onnxscript_ops.numerics.indices import provided
from onnxscript_ops.numerics.scattering import scatter_slices

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_BY_COORDINATES = ("GatherND", "ScatterND")
#: Whether to check an index into a tensor, along axes of those sizes.
_Choice: TypeAlias = Callable[[Tensor, Tensor, Sequence[Dim]], bool]


def check_indices(lowering: Lowering) -> None:
    """Check every index. For one that is data, the host must wait for the device."""
    _check(lowering, lambda x, index, sizes: not _is_inside(index, sizes))


def check_indices_from_sizes(lowering: Lowering) -> None:
    """Check the indices that sizes decide, such as positions in a table: a few scalar nodes each.

    The ends of an axis, and masks, are left out: nearly every model would get a check for them.
    """

    def is_wanted(x: Tensor, index: Tensor, sizes: Sequence[Dim]) -> bool:
        ends = _span_from_sizes(index, sizes)
        if ends is None or not x.is_float or _is_inside(index, sizes):
            return False
        return not set(ends) <= {0, -1, sizes[0] - 1} or index.numel != 1

    if not assumes_finite():  # an assume_finite graph is for tools that match patterns
        _check(lowering, is_wanted)


def _check(lowering: Lowering, is_wanted: _Choice) -> None:
    if checks.are_on():
        _check_operands(lowering, is_wanted)
        _check_written_rows(lowering, is_wanted)


def _check_operands(lowering: Lowering, is_wanted: _Choice) -> None:
    builder = lowering.builder
    checked: dict[tuple[ir.Graph | None, ir.Value, tuple[Dim, ...]], Tensor] = {}
    for node in list(lowering.graph.all_nodes()):
        if node.op_type not in (*_ALONG_AN_AXIS, *_BY_COORDINATES) or is_check(node):
            continue
        request = builder.request_of(node)
        x, index = request.inputs[:2] if request else (None, None)
        sizes = _indexed_sizes(request) if request else ()
        if x is None or index is None or not sizes or not is_wanted(x, index, sizes):
            continue
        if (key := (node.graph, index.ir, sizes)) not in checked:
            with builder.at(node):
                checked[key] = _checked(index, sizes)
        node.replace_input_with(1, checked[key].ir)


def _check_written_rows(lowering: Lowering, is_wanted: _Choice) -> None:
    """A Write holds its row as an attribute, and would become a scatter only after this pass."""

    def rule(node: ir.Node, request: Request) -> Numeric | None:
        if node.op_type != "Write" or not (window := request.attributes["window"]).is_row:
            return None
        x, new, *_ = lowering.builder.operands(node)
        row, sizes = constant([window.start]), (x.shape[window.axis],)
        if not is_wanted(x, row, sizes):
            return None
        return scatter_slices(x, _checked(row, sizes), new, window.axis)

    if any(node.op_type == "Write" for node in lowering.graph.all_nodes()):
        rewrite(lowering.graph, lowering.builder, rule)


def _indexed_sizes(request: Request) -> tuple[Dim, ...]:
    x, index = request.inputs[:2]
    if x is None or index is None or not (x.has_shape and index.has_shape):
        return ()
    if request.op_type in _ALONG_AN_AXIS:
        return (x.shape[request.attributes.get("axis", 0)],)
    first, depth = request.attributes.get("batch_dims", 0), index.shape[-1]
    return x.shape[first : first + depth] if isinstance(depth, int) else ()


def _is_inside(index: Tensor, sizes: Sequence[Dim]) -> bool:
    if 0 in index.shape:
        return True
    if index.value is not None and is_static(*sizes):
        limits = torch.tensor(sizes)
        return bool(((-limits <= index.value) & (index.value < limits)).all())
    ends = span(index)
    spans = [ends] if ends else index.entries and [(number, number) for number in index.entries]
    if not spans or len(sizes) > 1:
        return False
    return all(at_most(-sizes[0], low) and at_most(high + 1, sizes[0]) for low, high in spans)


def _span_from_sizes(index: Tensor, sizes: Sequence[Dim]) -> tuple[Dim, Dim] | None:
    ends = span(index) if len(sizes) == 1 else None
    return None if ends is None or any(map(is_from_data, ends)) else ends


def _checked(index: Tensor, sizes: Sequence[Dim]) -> Tensor:
    if ends := _span_from_sizes(index, sizes):
        margin = size_min(ends[0] + sizes[0], sizes[0] - 1 - ends[1])
        least = constant(margin * size_min(index.numel, 1), torch.int64)
    else:
        numbers, limits = index.to(torch.int64), constant(list(sizes), torch.int64)
        margins = flatten(op.Min(numbers + limits, limits - 1 - numbers))
        # The 0 spares the kernel an empty tensor.
        least = reduce_min(concat([margins, constant([0])], 0), keepdim=True)
    text = f"each index is within {', '.join(map(checks.formula, sizes))}"
    return provided(~(least < 0), index, text)
