"""What torch.export cannot capture as it is, put in terms that it can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def adapted(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    yield model
