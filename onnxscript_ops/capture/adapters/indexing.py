"""Subscripts that hold a symbolic integer, which PyTorch's own indexing would fix or refuse."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from onnxscript_ops.torch_adapter import interception, is_fake

_ALL = slice(None)


def adapting() -> contextlib.AbstractContextManager[None]:
    return interception.subscripts(_with_plain_subscript)


def _with_plain_subscript(x: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """A view, and a subscript with no symbols in it, that select the same elements."""
    is_tuple = type(subscript) is list and any(isinstance(item, slice) for item in subscript)
    items = subscript if is_tuple or isinstance(subscript, tuple) else (subscript,)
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


def _is_symbolic(item: Any) -> bool:
    if isinstance(item, slice):
        return any(map(_is_symbolic, (item.start, item.stop, item.step)))
    if isinstance(item, list | tuple):
        return any(map(_is_symbolic, item))
    return isinstance(item, torch.SymInt) or (torch.is_tensor(item) and _is_traced_position(item))


def _is_traced_position(x: torch.Tensor) -> bool:
    return is_fake(x) and _is_position(x)


def _is_position(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.ndim == 0 and not _is_mask(item) and not item.is_floating_point()
    return isinstance(item, int | np.integer | torch.SymInt) and not isinstance(item, bool)


def _is_mask(item: Any) -> bool:
    return getattr(item, "dtype", None) in (torch.bool, torch.uint8, np.dtype(bool))


def _axes_taken(item: Any) -> int:
    if item is None or isinstance(item, bool):
        return 0
    return item.ndim if _is_mask(item) else 1


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor | np.integer) else item


def _as_tensor(item: Any) -> Any:
    if isinstance(item, list | tuple) and _is_symbolic(item):
        parts = (
            x if isinstance(x, torch.Tensor | list | tuple) else torch.full((), x) for x in item
        )
        return torch.stack([torch.as_tensor(_as_tensor(part)) for part in parts])
    return item
