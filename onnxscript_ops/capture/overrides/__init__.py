"""What torch.export cannot capture as it is, put in terms that it can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from onnxscript_ops.capture.control_flow.conversion import Override, need
from onnxscript_ops.capture.overrides import (
    arrays,
    conditionals,
    derivatives,
    dynamic_arguments,
    flex,
    indexing,
    interpolation,
    layouts,
    numbers,
    objects,
    packed,
    raw_tensors,
    sparse,
    stand_ins,
    symbolic,
    torchscript,
    weights,
)
from onnxscript_ops.capture.overrides.jagged import jagged_tensors

_WAITING = (
    arrays,
    conditionals,
    derivatives,
    dynamic_arguments,
    flex,
    indexing,
    interpolation,
    layouts,
    numbers,
    packed,
    sparse,
    stand_ins,
    symbolic,
)


@contextlib.contextmanager
def adapted(model: torch.nn.Module, overrides: Sequence[Override]) -> Iterator[torch.nn.Module]:
    """Apply the overrides.

    Each intercepts only the calls that it serves, and so costs other models nothing.
    """
    with contextlib.ExitStack() as stack:
        for override in _WAITING:
            stack.enter_context(override.adapting())
        stack.enter_context(raw_tensors.data_attribute())
        stack.enter_context(jagged_tensors(lambda: need(derivatives.whole_forward)))
        stack.enter_context(raw_tensors.shapes_as_tensors())
        stack.enter_context(raw_tensors.addresses())
        stack.enter_context(raw_tensors.copies_of_sizes())
        stack.enter_context(torchscript.adapting(model))
        stack.enter_context(weights.adapting(model))
        stack.enter_context(objects.opening_outputs(model))
        for needed in overrides:
            stack.enter_context(needed(model))
        yield model
