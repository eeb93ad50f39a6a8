"""Quantized modules and weights, in a form that torch.export can capture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def capturable(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    yield model
