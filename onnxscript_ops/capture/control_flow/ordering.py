"""Python's sorting, by keys that are known only when the graph runs."""

from __future__ import annotations

import contextlib
import functools
import heapq
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import items as item_forms
from onnxscript_ops.capture.control_flow import lists, packing
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.forms import form_of
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.capture.control_flow.merging import Mismatch, is_number
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, is_traced, pytree

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

Key = Callable[[Any], Any] | None


@form_of(sorted)
def in_order(site: Site, items: Any, /, *, key: Key = None, reverse: bool = False) -> Any:
    key = site.symbolic(key) if key else lambda x: x
    if lists.is_dynamic(items):
        items = items if isinstance(items, DynamicList) else site.listed(items, lambda x: [x])
        table = packing.packed(site, site.listed(items, lambda x: [key(x)], "keys"))
        if not item_forms.is_key(table.layout.shell) or any(x.sizes for x in table.layout.columns):
            raise Unconvertible(site, "it sorts by keys that are not numbers")
        return packing.packed(site, items).taken(_order(table.columns, reverse)).standing_for(list)
    keys = list(map(key, items := list(items)))
    columns, are_whole = _columns(keys)
    if len(items) > 1 and any(map(_is_dynamic, pytree.tree_leaves(columns))):
        with contextlib.suppress(Mismatch):
            rows, numbers = packing.packed(site, items), list(map(_stacked, columns))
            order = _order(numbers, reverse)
            if not are_whole:
                ties = (x[order[1:]] == x[order[:-1]] for x in numbers)
                are_apart: Any = (~functools.reduce(operator.and_, ties)).all().item()
                current().check(are_apart, "a tie would be broken by what is not a number")
            current().used.append(site)
            rows = rows.taken(order)
            return [rows[index] for index in range(len(items))]
    return [items[i] for i in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]


def sort(site: Site, items: list[Any], *, key: Key = None, reverse: bool = False) -> None:
    ordered = in_order(site, items, key=key, reverse=reverse)
    items.clear()
    items.extend(ordered)


def extreme(site: Site, is_min: bool, *args: Any, key: Key) -> Any:
    ordered = in_order(site, args[0] if len(args) == 1 else args, key=key, reverse=not is_min)
    if not isinstance(ordered, DynamicList) and not ordered:
        raise ValueError("the sequence is empty")
    return ordered[0]


def _first(reverse: bool, site: Site, n: Any, iterable: Any, key: Key = None) -> Any:
    return in_order(site, iterable, key=key, reverse=reverse)[: max(n, 0)]


form_of(heapq.nsmallest)(functools.partial(_first, False))
form_of(heapq.nlargest)(functools.partial(_first, True))


def _is_dynamic(x: object) -> bool:
    return isinstance(x, SYMBOLS) or is_traced(x)


def _columns(keys: Sequence[Any]) -> tuple[list[Sequence[Any]], bool]:
    """The keys' leading numbers, column by column, and whether the keys hold nothing more."""
    if all(is_number(x) or (is_traced(x) and x.shape in ((), (1,))) for x in keys):
        return [keys], True
    if not any(all(isinstance(x, kind) for x in keys) for kind in (tuple, list)):
        return [], False
    if any(isinstance(x, DynamicList) for x in keys):
        return [], False
    columns: list[Sequence[Any]] = []
    for parts in zip(*keys):
        more, are_whole = _columns(parts)
        columns += more
        if not are_whole:
            return columns, False
    return columns, len(set(map(len, keys))) == 1


def _stacked(numbers: Sequence[Any]) -> torch.Tensor:
    is_narrow = any(is_traced(x) and x.dtype != torch.float64 for x in numbers)
    floats = (x for x in numbers if regions.kind_of(x) is float)
    if is_narrow and any(isinstance(x, SYMBOLS) or (math.isfinite(x) and x % 1) for x in floats):
        raise Mismatch("a tensor is compared with a float in its own precision")
    parts = [
        x.reshape(()) if is_traced(x) else regions.as_tensor(x, regions.kind_of(x)) for x in numbers
    ]
    return torch.stack(parts)


def _order(columns: Sequence[torch.Tensor], reverse: bool) -> torch.Tensor:
    """The permutation that sorts rows by their columns in turn. Equal rows keep their order."""
    order = torch.arange(columns[0].shape[0])
    for column in reversed(columns):
        if column.is_floating_point():  # Python's order for NaN depends on its algorithm
            is_ordered = (~column.isnan()).all().item()
            current().recording.ledger.check(is_ordered, True, Kind.REPRESENTABLE)
        column = column.long() if column.dtype == torch.bool else column
        order = order[column[order].argsort(descending=bool(reverse), stable=True)]
    return order
