"""The patches that send the tracer's calls and guards to a Recording."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.tracer.guards import guards_recorded
from onnxscript_ops.capture.tracer.pieces import pieces_counted
from onnxscript_ops.capture.tracer.recording import Recording
from onnxscript_ops.capture.tracer.sizes import sizes_read_from_their_tensors
from onnxscript_ops.torch_compat import Keywords, frames
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor, FakeTensorMode

_active: contextvars.ContextVar[Recording | None] = contextvars.ContextVar(
    "recording", default=None
)


def active() -> Recording | None:
    return _active.get()


@patch("A kernel must be run again at the example's sizes, and must not write to a real tensor.")
def calls_watched(this: Recording) -> Iterator[None]:
    proxy_call, from_tensor = proxy_tensor.proxy_call, FakeTensorMode.from_tensor

    def watched(
        mode: proxy_tensor.ProxyTorchDispatchMode,
        op: Any,
        pre_dispatch: bool,
        args: Any,
        kwargs: Keywords,
    ) -> Any:
        def record(op: Any, args: Any, kwargs: Keywords) -> Any:
            return proxy_call(mode, op, pre_dispatch, args, kwargs)

        with events.paused():
            return this.call(record, mode, op, args, kwargs)

    def faked(mode: FakeTensorMode, real: torch.Tensor, **options: Any) -> FakeTensor:
        fake = from_tensor(mode, real, **options)
        this.real[id(fake)] = fake, real
        return fake

    with (
        mock.patch.object(proxy_tensor, "proxy_call", watched),
        mock.patch.object(FakeTensorMode, "from_tensor", faked),
    ):
        yield


@patch("A slice between bounds from data can make symbols that no result holds, which is an error.")
def spare_symbols() -> Iterator[None]:
    bind = proxy_tensor._set_unbacked_bindings

    def bound(*args: Any) -> None:
        with contextlib.suppress(PendingUnbackedSymbolNotFound):
            bind(*args)

    with mock.patch.object(proxy_tensor, "_set_unbacked_bindings", bound):
        yield


@patch("A tracer sees only its own thread, and so misses what another does to its tensors.")
def other_threads_noticed(this: Recording) -> Iterator[None]:
    dispatch, ours = FakeTensorMode.dispatch, threading.get_ident()
    intruders: list[tuple[str, int]] = []

    def noticing(mode: FakeTensorMode, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != ours and any(
            x.fake_mode is mode for x, _ in this.real.values()
        ):
            intruders.append(frames.deciding_line())
        return dispatch(mode, *args, **kwargs)

    try:
        with mock.patch.object(FakeTensorMode, "dispatch", noticing):
            yield
    finally:
        if intruders:
            what, way_out = "another thread computes with its tensors", "do that work in forward"
            raise failures.refusal(intruders[0], what, way_out)


@contextlib.contextmanager
def recording(this: Recording) -> Iterator[Recording]:
    token = _active.set(this)
    try:
        with (
            guards_recorded(this.ledger),
            calls_watched(this),
            sizes_read_from_their_tensors(),
            spare_symbols(),
            pieces_counted(this.ledger),
        ):
            yield this
    finally:
        _active.reset(token)
