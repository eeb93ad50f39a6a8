"""Adapters that must be on from the start of `forward`, and that most models do without."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast
from unittest import mock

import torch

F = TypeVar("F", bound=Callable[..., Any])
_needed: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("needed", default=())


class Recapture(BaseException):
    """Ends a capture. It is no Exception, so that the model's own handlers let it pass."""


def need(adapter: Any) -> None:
    """Start the capture again, with this adapter, unless it is on."""
    if adapter not in _needed.get():
        raise Recapture(adapter)


def needed() -> tuple[Any, ...]:
    return _needed.get()


def recapturing(capture: F) -> F:
    @functools.wraps(capture)
    def repeated(*args: Any, **kwargs: Any) -> Any:
        adapters: tuple[Any, ...] = ()
        while True:
            token = _needed.set(adapters)
            try:
                return capture(*args, **kwargs)
            except Recapture as again:
                adapters += again.args
            finally:
                _needed.reset(token)

    return cast(F, repeated)


def forward_inside(
    model: torch.nn.Module, context: Callable[[], Any]
) -> contextlib.AbstractContextManager[Any]:
    """For a context that must be entered after the tracer's own."""
    forward = model.forward

    @functools.wraps(forward)
    def inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return forward(*args, **kwargs)

    return mock.patch.object(model, "forward", inside)
