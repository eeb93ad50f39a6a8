"""What torch.export cannot capture as it is, put in terms that it can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from onnxscript_ops.capture.adapters import (
    arrays,
    conditionals,
    derivatives,
    dynamic_arguments,
    flex,
    indexing,
    interpolation,
    objects,
    packed,
    recapture,
    sparse,
    symbolic,
    torchscript,
)
from onnxscript_ops.torch_adapter import interception
from onnxscript_ops.torch_adapter.jagged import jagged_tensors

_WAITING = (
    arrays,
    conditionals,
    derivatives,
    dynamic_arguments,
    flex,
    indexing,
    interpolation,
    packed,
    sparse,
    symbolic,
)


@contextlib.contextmanager
def adapted(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Each adapter waits at the calls that it serves, and costs other models nothing."""
    with contextlib.ExitStack() as stack:
        for adapter in _WAITING:
            stack.enter_context(adapter.adapting())
        stack.enter_context(interception.data_attribute())
        stack.enter_context(jagged_tensors(lambda: recapture.need(derivatives.whole_forward)))
        stack.enter_context(interception.shapes_as_tensors())
        stack.enter_context(torchscript.adapting(model))
        stack.enter_context(objects.opening_outputs(model))
        for needed in recapture.needed():
            stack.enter_context(needed(model))
        yield model
