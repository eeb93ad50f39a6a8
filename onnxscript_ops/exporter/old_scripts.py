"""Scripts that were written for the TorchScript exporter, with `dynamo=False`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.onnx import TrainingMode


def with_old_defaults(export: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `export`, reading the arguments as the TorchScript exporter does."""
    args = arguments["args"]
    changed = {
        "dynamo": True,
        "args": (args,) if isinstance(args, list) else args,
        "external_data": False,  # one file, unless the weights do not fit
        "training": TrainingMode.PRESERVE,
    }
    with _in_mode(arguments["model"], arguments["training"]):
        return export(**{**arguments, **changed})


@contextlib.contextmanager
def _in_mode(model: Any, mode: TrainingMode) -> Iterator[None]:
    if not isinstance(model, torch.nn.Module) or mode == TrainingMode.PRESERVE:
        yield
        return
    before = {module: getattr(module, "training", False) for module in model.modules()}
    wanted = mode == TrainingMode.TRAINING
    if set(before.values()) == {wanted}:
        yield
        return
    model.train(wanted)
    try:
        yield
    finally:
        model.train(before[model])  # a module may do more than set the flag
        for module, was_training in before.items():
            module.training = was_training
