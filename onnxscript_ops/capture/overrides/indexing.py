"""Subscripts with a symbolic integer or a mask of bytes, which the tracer would fix or refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from onnxscript_ops.torch_compat import Args, Keywords, is_fake
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import rerouted

_ALL = slice(None)


def adapting() -> contextlib.AbstractContextManager[None]:
    return subscripts(_with_plain_subscript)


def _with_plain_subscript(x: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """A view, and a subscript with no symbols in it, that select the same elements."""
    is_tuple = type(subscript) is list and any(isinstance(item, slice) for item in subscript)
    items = subscript if is_tuple or isinstance(subscript, tuple) else (subscript,)
    if any(map(_is_byte_mask, items)):
        items = subscript = tuple(item.bool() if _is_byte_mask(item) else item for item in items)
    if not any(map(_is_symbolic, items)):
        return x, subscript
    axis = 0
    rest: list[Any] = []
    for item in items:
        if _is_position(item):
            x = x.select(axis, _number(item))
        elif isinstance(item, slice):
            if not item.start is item.stop is item.step is None:
                start, stop, step = map(_number, (item.start, item.stop, item.step))
                x = torch.ops.aten.slice(x, axis, start, stop, 1 if step is None else step)
            axis, rest = axis + 1, [*rest, _ALL]
        elif item is Ellipsis:
            later = items[next(i for i, other in enumerate(items) if other is item) + 1 :]
            axis, rest = x.ndim - sum(map(_axes_taken, later)), [*rest, item]
        else:
            axis, rest = axis + _axes_taken(item), [*rest, _as_tensor(item)]
    return x, ... if all(item is _ALL or item is ... for item in rest) else tuple(rest)


def _is_symbolic(item: object) -> bool:
    if isinstance(item, slice):
        return any(map(_is_symbolic, (item.start, item.stop, item.step)))
    if isinstance(item, list | tuple):
        return any(map(_is_symbolic, item))
    return isinstance(item, torch.SymInt) or (torch.is_tensor(item) and _is_traced_position(item))


def _is_traced_position(x: torch.Tensor) -> bool:
    return is_fake(x) and _is_position(x)


def _is_position(item: object) -> bool:
    if isinstance(item, torch.Tensor):
        return item.ndim == 0 and not _is_mask(item) and not item.is_floating_point()
    return isinstance(item, int | np.integer | torch.SymInt) and not isinstance(item, bool)


def _is_mask(item: object) -> bool:
    return getattr(item, "dtype", None) in (torch.bool, torch.uint8, np.dtype(bool))


def _is_byte_mask(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype == torch.uint8


def _axes_taken(item: Any) -> int:
    if item is None or isinstance(item, bool):
        return 0
    return item.ndim if _is_mask(item) else 1


def _number(item: object) -> Any:
    return item.item() if isinstance(item, torch.Tensor | np.integer) else item


def _as_tensor(item: object) -> Any:
    if isinstance(item, list | tuple) and _is_symbolic(item):
        parts = (
            x if isinstance(x, torch.Tensor | list | tuple) else torch.full((), x) for x in item
        )
        return torch.stack([torch.as_tensor(_as_tensor(part)) for part in parts])
    return item


@patch("A symbolic integer is no index in an assignment, nor beside a tensor")
def subscripts(simplify: Callable[[torch.Tensor, Any], tuple[torch.Tensor, Any]]) -> Iterator[None]:
    def reroute(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = *simplify(*args[:2]), *args[2:]
        return function, args, kwargs

    with rerouted(reroute):
        yield
