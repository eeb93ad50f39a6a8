"""Makes a Case of a model and the sizes of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from benchmarks.case import Case, Wrapped
from benchmarks.verdicts import axes_that_vary

IMAGE_SIZES = [(1, 64, 96), (2, 96, 64), (1, 128, 160)]


def images(batch: int, *size: int) -> tuple[torch.Tensor]:
    return (torch.rand(batch, 3, *size),)


def case(
    model: Any,
    feed: Callable[..., tuple[Any, ...]] = images,
    sizes: Sequence[tuple[int, ...]] = IMAGE_SIZES,
    call: Callable[..., Any] = lambda model, *args: model(*args),
) -> Case:
    """It is traced at the first of the sizes. The axes that differ among them are dynamic."""
    called, feeds = Wrapped(model, call), [feed(*size) for size in sizes]
    _enliven(called, feeds[1])
    axes = tuple(map(axes_that_vary, zip(*feeds)))
    return Case(called, feeds[0], feeds[1:], (axes,), rtol=2e-3)


@torch.no_grad()
def _enliven(model: nn.Module, args: Any) -> None:
    """With zero weights, or without batch statistics, a result would hardly depend on the input."""
    for weight in model.parameters():
        if not weight.any():
            weight.normal_(0, 0.05)
    norms = [x for x in model.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(*args)
    for norm in norms:
        norm.eval().running_var.add_(0.1 + norm.running_var.mean())
