"""What torch.export cannot capture as it is, put in terms that it can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from onnxscript_ops.capture.adapters import objects


@contextlib.contextmanager
def adapted(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    with objects.opening_outputs(model):
        yield model
