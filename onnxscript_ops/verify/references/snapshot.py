"""All that a model may write to while it runs, saved so that it can be put back."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

_CONTAINERS = (dict, list, set, collections.deque)


class Snapshot:
    """A copy of the model would not do: it shares closures and globals, and may not be possible."""

    def __init__(self, model: Any) -> None:
        self._undo: list[Callable[[], None]] = []
        self._storages: set[int] = set()
        seen, pending = {}, [model]
        while pending:
            if id(item := pending.pop()) not in seen:
                seen[id(item)] = item
                pending += self._save(item)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, item: Any) -> Iterator[Any]:
        """Yields what the item holds."""
        if isinstance(item, torch.Tensor):
            self._save_tensor(item)
        elif isinstance(item, _CONTAINERS):
            held = list(item.items() if isinstance(item, dict) else item)
            self._undo.append(functools.partial(_refill, item, held))
            yield from item.values() if isinstance(item, dict) else held
        elif isinstance(item, tuple):
            yield from item
        elif isinstance(item, types.MethodType):
            yield from (item.__self__, item.__func__)
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, types.FunctionType):
            yield from self._save_variables(item)
        elif _is_instance(item):
            yield vars(item)
            if isinstance(item, torch.nn.Module):
                yield getattr(type(item), "forward", None)

    def _save_variables(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # it is not empty
                value = cell.cell_contents
                self._undo.append(functools.partial(setattr, cell, "cell_contents", value))
                yield value
        names = function.__globals__
        for name in names.keys() & function.__code__.co_names:
            if isinstance(names[name], (torch.Tensor, torch.nn.Module, int, float, *_CONTAINERS)):
                self._undo.append(functools.partial(names.__setitem__, name, names[name]))
                yield names[name]
        yield function.__defaults__

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
        if not is_plain or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            return
        self._undo.append(functools.partial(_point_back, tensor, tensor.detach()))
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages.add(storage.data_ptr())
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._undo.append(functools.partial(_copy_back, memory, memory.clone()))


def _is_instance(item: Any) -> bool:
    """Of a class that a model may keep state in, as opposed to loggers, locks and the like."""
    if isinstance(item, type | types.ModuleType) or not hasattr(item, "__dict__"):
        return False
    package = type(item).__module__.partition(".")[0]
    return isinstance(item, types.SimpleNamespace) or package not in sys.stdlib_module_names


def _refill(container: Any, held: list[Any]) -> None:
    if isinstance(container, dict):
        now, before = [x for pair in container.items() for x in pair], [x for p in held for x in p]
    else:
        now, before = list(container), held
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        container.clear()
        if isinstance(container, dict):
            container.update(dict(held))
        else:
            (container.update if isinstance(container, set) else container.extend)(held)


def _point_back(tensor: torch.Tensor, original: torch.Tensor) -> None:
    if not tensor.is_set_to(original) and (tensor.numel() or original.numel()):
        tensor.data = original


def _copy_back(memory: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(memory, saved):
        memory.copy_(saved)
