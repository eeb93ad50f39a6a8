"""Python's and PyTorch's functions of sequences, in forms that keep a length dynamic."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import sympy
import torch

from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.branches import truth
from onnxscript_ops.capture.control_flow.choices import SEQUENCES, Choices
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.forms import form_of, number
from onnxscript_ops.capture.control_flow.lists import DynamicList, DynamicRange, Indexed
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.capture.tracer.recording import MAYBE_A_NUMBER
from onnxscript_ops.torch_compat import SYMBOLS, pytree, symbols

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


@form_of(len)
def _length(site: Site, x: object) -> Any:
    if isinstance(x, DynamicList):
        return x.length
    return lists.indexed(x).length if lists.is_dynamic(x) else NotImplemented  # type: ignore[union-attr]


@form_of(range)
def _range(site: Site, *limits: Any) -> Any:
    limits = tuple(map(number, limits))
    if not any(isinstance(limit, torch.SymInt) for limit in limits):
        return NotImplemented
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    length = torch.sym_max((distance + stride - 1) // stride, 0)
    return DynamicRange(site, Indexed.fixed(length, lambda index: start + index * step), range)


@form_of(enumerate)
def _enumerated(site: Site, sequence: Any, start: Any = 0) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    length_at, item = lists.indexed(sequence)  # type: ignore[misc]
    pairs = Indexed(length_at, lambda index: (index + start, item(index)))
    return DynamicRange(site, pairs, enumerate, getattr(sequence, "beside", None))


@form_of(reversed)
def _reversed(site: Site, sequence: Any) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    return DynamicRange(site, lists.backwards(lists.indexed(sequence)), reversed)  # type: ignore[arg-type]


@form_of(zip)
def _zipped(site: Site, *sequences: Any, strict: bool = False) -> Any:
    plain = [x for x in sequences if type(x) in SEQUENCES]
    can_be_indexed = (
        type(x) in SEQUENCES or lists.is_dynamic(x) or lists.indexed(x) for x in sequences
    )
    if not any(map(lists.is_dynamic, sequences)) or not all(can_be_indexed):
        return NotImplemented
    parts = [lists.indexed(x) or _by_plain_position(x) for x in sequences]
    for part in parts[1:] if strict else ():
        torch._check(part.length == parts[0].length, lambda: "zip() has arguments of other lengths")

    def shortest(index: Any) -> Any:
        return functools.reduce(torch.sym_min, (part.length_at(index) for part in parts))

    tuples = Indexed(shortest, lambda index: tuple(part.item(index) for part in parts))
    plain += (x.beside for x in sequences if isinstance(x, DynamicRange) and x.beside is not None)
    return DynamicRange(site, tuples, zip, next(iter(plain), None))


def _by_plain_position(sequence: Any) -> Indexed:
    return Indexed(lambda index: len(sequence), lambda index: sequence[int(index)])


@form_of(itertools.product)
def _product(site: Site, *sequences: Any, repeat: int = 1) -> Any:
    if not any(map(lists.is_dynamic, sequences)):
        return NotImplemented
    copies = (x.twin() if isinstance(x, DynamicList) else x for x in sequences)  # it reads ahead
    parts = [lists.indexed(x) or _indexed(site, list(x)) for x in copies] * repeat
    lengths = [part.length for part in parts]

    def item(index: Any) -> tuple[Any, ...]:
        steps = (math.prod(lengths[axis + 1 :]) for axis in range(len(parts)))
        return tuple(part.item(index // step % part.length) for part, step in zip(parts, steps))

    return DynamicRange(site, Indexed.fixed(math.prod(lengths), item), itertools.product)


def _indexed(site: Site, items: list[Any]) -> Indexed:
    return Indexed.fixed(len(items), Choices(site, items).__getitem__)


@form_of(sum)
def _total(site: Site, items: Any, start: Any = 0) -> Any:
    if not isinstance(items, DynamicList):
        return NotImplemented
    if not items.has_items:
        return start
    if items.has_numbers:
        return start + items.stacked().sum().item()
    rows = start + items.stacked()[:0] if isinstance(start, int) else items.stacked()
    total = start + items.stacked().sum(0, dtype=rows.dtype)
    if total.ndim and getattr(start, "ndim", 0) < total.ndim:
        if site in current().peeled and _is_empty_only_with_an_input(items.length):
            current().recording.ledger.check(items.length > 0, True, Kind.REPRESENTABLE)
        elif site in current().peeled:
            current().check(items.length > 0, "the sum of nothing is a number")
        elif truth(items.length > 0) is not True:
            regions.node_of(total).meta[MAYBE_A_NUMBER] = site
    return total


def _is_empty_only_with_an_input(length: torch.SymInt) -> bool:
    env = length.node.shape_env
    smallest = symbols.Assignment(env, lambda x: sympy.S.One if env.var_to_sources.get(x) else None)
    return bool(smallest(length.node.expr))


@form_of(torch.unbind)
def unbound(site: Site, x: torch.Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(x.shape[dim], torch.SymInt)
    return (
        lists.rows_of(site, x.movedim(dim, 0)).standing_for(tuple) if is_dynamic else NotImplemented
    )


def listed(site: Site, x: torch.Tensor) -> Any:
    is_dynamic = x.ndim == 1 and lists.is_dynamic(x)
    return lists.rows_of(site, x, as_numbers=True) if is_dynamic else NotImplemented


@form_of(torch.split)
def split(site: Site, x: torch.Tensor, sizes: Any = None, dim: int = 0, **named: object) -> Any:
    if not isinstance(sizes, DynamicList):
        return NotImplemented
    ends = sizes.stacked().cumsum(0)
    starts = ends - sizes.stacked()

    def piece(index: Any) -> torch.Tensor:
        return torch.ops.aten.slice(x, dim, starts[index].item(), ends[index].item())

    return DynamicRange(site, Indexed.fixed(sizes.length, piece), tuple)


@form_of(torch.tensor, torch.as_tensor)
def _tensor(
    site: Site,
    items: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **others: object,
) -> Any:
    if (x := lists.as_tensor(items)) is None:
        items = list(items) if isinstance(items, torch.Size) else items
        is_symbolic = any(isinstance(item, SYMBOLS) for item in pytree.tree_leaves(items))
        return torch.tensor(items, dtype=dtype, device=device) if is_symbolic else NotImplemented
    is_python_float = getattr(items, "has_numbers", False) and x.is_floating_point()
    dtype = dtype or (torch.get_default_dtype() if is_python_float else x.dtype)
    return x.reshape(x.shape[0]).to(device, dtype, copy=True)


def new_tensor(site: Site, x: torch.Tensor, items: Any, **options: Any) -> Any:
    return _tensor(site, items, **{"dtype": x.dtype, "device": x.device, **options})


def _legacy_tensor(dtype: torch.dtype | None, site: Site, *args: Any) -> Any:
    """`torch.FloatTensor(data)` and its kin. They read integers and a torch.Size as a shape."""
    is_data = len(args) == 1 and not isinstance(args[0], torch.Size | torch.SymInt)
    return _tensor(site, args[0], dtype or torch.get_default_dtype()) if is_data else NotImplemented


for _kind in (torch.FloatTensor, torch.DoubleTensor, torch.IntTensor, torch.LongTensor):
    form_of(_kind)(functools.partial(_legacy_tensor, _kind.dtype))


form_of(torch.Tensor)(functools.partial(_legacy_tensor, None))


def _copied(kind: type, site: Site, items: Any) -> Any:
    if isinstance(items, torch.Tensor) and items.ndim:
        copy = unbound(site, items)
    elif isinstance(items, DynamicRange) and items.kind is range:
        copy = lists.rows_of(site, lists.as_tensor(items), as_numbers=True)  # type: ignore[arg-type]
    elif isinstance(items, DynamicList):
        copy = items.twin()
    else:
        return NotImplemented
    return copy if copy is NotImplemented else copy.standing_for(kind)


for _class in (list, tuple):
    form_of(_class)(functools.partial(_copied, _class))
