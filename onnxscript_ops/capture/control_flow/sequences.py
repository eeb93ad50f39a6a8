"""Python's and PyTorch's functions of sequences, in forms that keep a length dynamic."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.forms import form_of, number
from onnxscript_ops.capture.control_flow.lists import DynamicList, DynamicRange
from onnxscript_ops.capture.heap import UNDEFINED
from onnxscript_ops.torch_adapter import SYMBOLS, pytree


@form_of(len)
def _length(site: Any, x: Any) -> Any:
    if isinstance(x, DynamicList):
        return x.length
    return lists.indexed(x).length if lists.is_dynamic(x) else NotImplemented  # type: ignore[union-attr]


@form_of(range)
def _range(site: Any, *limits: Any) -> Any:
    limits = tuple(map(number, limits))
    if not any(isinstance(limit, torch.SymInt) for limit in limits):
        return NotImplemented
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    length = torch.sym_max((distance + stride - 1) // stride, 0)
    return DynamicRange(length, lambda index: start + index * step, is_range=True)


@form_of(enumerate)
def _enumerated(site: Any, sequence: Any, start: Any = 0) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    length, item = lists.indexed(sequence)  # type: ignore[misc]
    return DynamicRange(length, lambda index: (index + start, item(index)))


@form_of(reversed)
def _reversed(site: Any, sequence: Any) -> Any:
    if not lists.is_dynamic(sequence):
        return NotImplemented
    length, item = lists.indexed(sequence)  # type: ignore[misc]
    return DynamicRange(length, lambda index: item(length - 1 - index))


@form_of(zip)
def _zipped(site: Any, *sequences: Any, strict: bool = False) -> Any:
    parts: list[Any] = [lists.indexed(sequence) for sequence in sequences]
    if not any(map(lists.is_dynamic, sequences)) or any(part is None for part in parts):
        return NotImplemented
    for part in parts[1:] if strict else ():
        torch._check(part.length == parts[0].length)
    length = functools.reduce(torch.sym_min, (part.length for part in parts))
    return DynamicRange(length, lambda index: tuple(part.item(index) for part in parts))


@form_of(sum)
def _total(site: Any, items: Any, start: Any = 0) -> Any:
    if not isinstance(items, DynamicList):
        return NotImplemented
    if items.tensor is UNDEFINED:
        return start
    if items.has_numbers:
        return start + items.stacked().sum().item()
    rows = start + items.stacked()[:0] if isinstance(start, int) else items.stacked()
    return start + items.stacked().sum(0, dtype=rows.dtype)


@form_of(torch.unbind)
def unbound(site: Any, x: torch.Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(x.shape[dim], torch.SymInt)
    return lists.rows_of(site, x.movedim(dim, 0)) if is_dynamic else NotImplemented


def listed(site: Any, x: torch.Tensor) -> Any:
    is_dynamic = x.ndim == 1 and lists.is_dynamic(x)
    return lists.rows_of(site, x, as_numbers=True) if is_dynamic else NotImplemented


@form_of(torch.split)
def split(site: Any, x: torch.Tensor, sizes: Any = None, dim: int = 0, **named: Any) -> Any:
    if not isinstance(sizes, DynamicList):
        return NotImplemented
    ends = sizes.stacked().cumsum(0)
    starts = ends - sizes.stacked()
    return DynamicRange(
        sizes.length, lambda i: torch.ops.aten.slice(x, dim, starts[i].item(), ends[i].item())
    )


@form_of(torch.tensor, torch.as_tensor)
def _tensor(site: Any, items: Any, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    if (x := lists.as_tensor(items)) is None:
        items = list(items) if isinstance(items, torch.Size) else items
        is_symbolic = any(isinstance(item, SYMBOLS) for item in pytree.tree_leaves(items))
        return torch.tensor(items, dtype=dtype, device=device) if is_symbolic else NotImplemented
    is_python_float = getattr(items, "has_numbers", False) and x.is_floating_point()
    dtype = dtype or (torch.get_default_dtype() if is_python_float else x.dtype)
    return x.reshape(x.shape[0]).to(device, dtype, copy=True)


def new_tensor(site: Any, x: torch.Tensor, items: Any, **options: Any) -> Any:
    return _tensor(site, items, **{"dtype": x.dtype, "device": x.device, **options})


def _legacy_tensor(dtype: Any, site: Any, *args: Any) -> Any:
    """Integers and a torch.Size are a shape to these constructors."""
    is_data = len(args) == 1 and not isinstance(args[0], torch.Size | torch.SymInt)
    return _tensor(site, args[0], dtype or torch.get_default_dtype()) if is_data else NotImplemented


for _kind in (torch.FloatTensor, torch.DoubleTensor, torch.IntTensor, torch.LongTensor):
    form_of(_kind)(functools.partial(_legacy_tensor, _kind.dtype))


form_of(torch.Tensor)(functools.partial(_legacy_tensor, None))


@form_of(list, tuple)
def _copied(site: Any, items: Any) -> Any:
    if isinstance(items, torch.Tensor) and items.ndim:
        return unbound(site, items)
    if isinstance(items, DynamicRange) and items.is_range:
        return lists.rows_of(site, lists.as_tensor(items), as_numbers=True)  # type: ignore[arg-type]
    return items[:] if isinstance(items, DynamicList) and items.axis is None else NotImplemented
