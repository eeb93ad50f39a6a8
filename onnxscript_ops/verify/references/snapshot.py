"""All that a model may write to while it runs, saved so that it can be put back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_ops.capture.heap import Heap


class Snapshot:
    """A copy of the model would not do: it shares closures and globals, and may not be possible."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._undo: list[Callable[[], None]] = []
        self._storages: set[int] = set()
        for item in Heap([model]).seen.values():
            if isinstance(item, torch.Tensor):
                self._save_tensor(item)

    @contextlib.contextmanager
    def restored_after(self) -> Iterator[None]:
        heap = Heap([self._model])  # taken anew, so that only this block's writes are undone
        try:
            yield
        finally:
            heap.undo()
            for undo in self._undo:
                undo()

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


def _point_back(tensor: torch.Tensor, original: torch.Tensor) -> None:
    if not tensor.is_set_to(original) and (tensor.numel() or original.numel()):
        tensor.data = original


def _copy_back(memory: torch.Tensor, saved: torch.Tensor) -> None:
    if not torch.equal(memory, saved):
        memory.copy_(saved)
