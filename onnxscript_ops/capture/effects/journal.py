"""Runs a model for real, and then undoes what it wrote."""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
import types
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.effects.snapshot import Snapshot
from onnxscript_ops.torch_compat import (
    Args,
    Keywords,
    Operator,
    frames,
    on_real_tensors,
    pytree,
    storage_of,
    written_tensors,
)
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import TorchDispatchMode
from onnxscript_ops.torch_compat.redirection import replaced

_UNINITIALIZED = ("empty", "new_empty")


class TooLong(BaseException):
    """A call has run more operators than it was allowed."""


class UsedUp(BaseException):
    """The model is about to read from a generator that it holds, which cannot be undone."""


class Journal(TorchDispatchMode):
    """Copies a tensor's memory when it is first written to, so that no weight is held twice."""

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        #: Each earlier tensor that was written to, with its memory before the first write, by
        #: storage.
        self.written: dict[int, tuple[torch.Tensor, Any]] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._known = self.operators = 0
        self.limit: int | None = None
        self._add_tensors()

    def _add_tensors(self) -> None:
        new = list(itertools.islice(self.snapshot.seen.values(), self._known, None))
        self._known = len(self.snapshot.seen)
        with on_real_tensors():
            for x in (x for x in new if issubclass(type(x), torch.Tensor)):
                self._tensors[storage_of(x)] = x
                if _is_plain(x):
                    self._views.append((x, x.data))

    def on_call(self, frame: FrameType, event: str, argument: object) -> events.Hook | None:
        if not frames.is_model_code((code := frame.f_code).co_filename, True):
            return None
        if id(code) not in self.snapshot.called and not frames.is_importing(frame):
            self.snapshot.add_call(code, frame.f_globals)
            self._add_tensors()
            if place := self.snapshot.readable_iterator(types.GeneratorType):
                raise UsedUp(*self.snapshot.described(place))
        events.step(frame, None)
        return _rearming

    def __torch_dispatch__(
        self, op: Operator, types: Sequence[type], args: Args = (), kwargs: Keywords | None = None
    ) -> Any:
        self.operators += 1
        if self.limit is not None and self.operators > self.limit:
            raise TooLong
        with events.paused():
            for x in written_tensors(op, args, kwargs or {}):
                self.save(x)
            result = op(*args, **kwargs or {})
        is_garbage = op.__name__.startswith(_UNINITIALIZED) and _is_plain(result)
        return result.zero_() if is_garbage else result  # so that two runs do not differ by chance

    def save(self, x: torch.Tensor) -> None:
        if (key := storage_of(x)) in self._tensors and key not in self.written:
            with on_real_tensors():
                self.written[key] = x, (x.untyped_storage() if _is_plain(x) else x).clone()

    def undo_tensors(self, only: object = None) -> None:
        """Undo the writes to tensors: all, or those in the tree `only`."""
        chosen = [x for x in pytree.tree_leaves(only) if isinstance(x, torch.Tensor)]
        with on_real_tensors(), torch.no_grad():
            for x, data in self._views:
                if (only is None or any(x is y for y in chosen)) and _layout(x) != _layout(data):
                    x.data = data
            keys = self.written.keys() if only is None else set(map(storage_of, chosen))
            for x, saved in [self.written.pop(key) for key in keys & self.written.keys()]:
                if _is_plain(x) and x.untyped_storage().size() != saved.size():
                    x.untyped_storage().resize_(saved.size())
                (x.untyped_storage() if _is_plain(x) else x).copy_(saved)

    def written_tensors(self) -> dict[int, torch.Tensor]:
        """The tensors that were written to, or whose `.data` was set, by storage."""
        moved = {storage_of(old): x for x, old in self._views if _layout(x) != _layout(old)}
        return moved | {key: self._tensors[key] for key in self.written}


@contextlib.contextmanager
def undone(*roots: object) -> Iterator[Journal]:
    """Undo, on leaving, each write to what the roots and the called functions can reach.

    Caches keep what a real call has left in them.
    """
    snapshot = Snapshot(roots)
    journal = Journal(snapshot)
    copy_iterators(snapshot)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            arrays_journaled(journal),
            journal,
            events.tracing(journal.on_call),
        ):
            yield journal
    finally:
        snapshot.undo(keeps_caches=True)
        journal.undo_tensors()


@patch("No operator tells of a write through a tensor's NumPy array.")
def arrays_journaled(journal: Journal) -> Iterator[None]:
    plain = torch.Tensor.numpy

    def numpy(x: torch.Tensor, **options: bool) -> object:
        journal.save(x)
        return plain(x, **options)

    with replaced(torch.Tensor, "numpy", numpy):
        yield


def _rearming(frame: FrameType, event: str, argument: object) -> events.Hook:
    if event == "exception":
        events.rearm()
    return _rearming


def copy_iterators(snapshot: Snapshot) -> None:
    """Replace each iterator that can be copied by a copy, since reading one cannot be undone."""
    for x in (x for x in snapshot.iterators if isinstance(x, Iterator)):
        if (place := snapshot.holders.get(id(x))) and place.owner in snapshot.saved:
            with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
                snapshot.write({place: _copied(x)})


def _copied(x: Iterator[object]) -> Iterator[object]:
    if type(x) is itertools.count:  # Python 3.14 cannot copy it, but its repr has its state
        call: Any = ast.parse(repr(x), mode="eval").body
        with contextlib.suppress(ValueError):
            return itertools.count(*map(ast.literal_eval, call.args))
    return copy.copy(x)


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return is_dense and not (x.is_quantized or x.is_nested or x.is_meta)


def _layout(x: torch.Tensor) -> tuple[object, ...]:
    return storage_of(x), x.dtype, x.shape, x.stride(), x.storage_offset()
