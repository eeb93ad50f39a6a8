"""A Python sequence at a position that is known only when the graph runs, as nested branches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onnxscript_ops.capture.control_flow.branches import branch
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.torch_adapter import is_fake

_MOST_ITEMS = 64


class Choices:
    def __init__(self, site: Any, items: Any) -> None:
        self._site, self._items = site, items

    def __getitem__(self, index: Any) -> Any:
        site, count = self._site, len(self._items)
        index = index.item() if isinstance(index, torch.Tensor) and is_fake(index) else index
        if not isinstance(index, torch.SymInt) or not 0 < count <= _MOST_ITEMS:
            return self._items[index]
        current().require((index >= -count) & (index < count), True, site.file)
        current().used.append(site)
        position, items = index % count, list(self._items)

        def among(first: int, last: int, use: Callable[[Any], Any]) -> Any:
            if first == last:
                return use(items[first])
            middle = (first + last) // 2
            sides = (lambda: among(first, middle, use)), (lambda: among(middle + 1, last, use))
            return branch(site, position <= middle, *sides)

        if not all(map(callable, items)):
            return among(0, count - 1, lambda item: item)
        return lambda *args, **kwargs: among(0, count - 1, lambda item: item(*args, **kwargs))


def is_sequence(x: Any) -> bool:
    return type(x) in (list, tuple, nn.ModuleList, nn.ParameterList, nn.Sequential)
