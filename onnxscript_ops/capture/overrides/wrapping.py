"""Wraps the model's `forward` in a context of ours."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


def forward_inside(
    model: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> contextlib.AbstractContextManager[Any]:
    """Run `forward` inside a context, which is thus entered after the tracer's own."""
    forward = model.forward

    @functools.wraps(forward)
    def inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return forward(*args, **kwargs)

    return mock.patch.object(model, "forward", inside)
