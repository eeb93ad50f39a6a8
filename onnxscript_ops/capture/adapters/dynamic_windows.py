"""Pooling and convolution whose windows or groups are computed from sizes."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.torch_adapter import SYMBOLS


def grouped_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    """A group for each item of a batch gives each its own filters."""
    sizes, settings = weight.shape[2:], (_each(x, 2) for x in (stride, padding, dilation))
    x = input if input.ndim == 4 else input[None]
    for axis, (size, step, margin, gap) in enumerate(zip(sizes, *settings), 2):
        places = _windows(x.shape[axis], size, step, margin, gap, False, x.device) + margin
        x = F.pad(x.movedim(axis, -1), (margin, margin))[..., places].movedim(-2, axis)
    batch, _, height, width = x.shape[:4]
    patches = x.permute(0, 1, 4, 5, 2, 3).reshape(batch, groups, -1, height * width)
    y = weight.reshape(groups, -1, math.prod(weight.shape[1:])) @ patches
    y = y.reshape(*input.shape[:-3], weight.shape[0], height, width)
    return y if bias is None else y + bias[:, None, None]


def _each(setting: Any, count: int) -> list[Any]:
    items = list(setting) if isinstance(setting, list | tuple) else [setting]
    return items * (count // len(items))


def _windows(
    n: Any, size: Any, step: Any, margin: Any, gap: Any, ceil: bool, device: Any
) -> Tensor:
    """The positions that each window covers along an axis. Some may lie outside it."""
    count = (n + 2 * margin - gap * (size - 1) - 1 + (step - 1) * ceil) // step + 1
    count = torch.sym_min(count, (n + margin + step - 1) // step) if ceil else count
    starts = torch.arange(count, device=device) * step - margin
    return starts[:, None] + torch.arange(size, device=device) * gap


def _pooled(
    x: Tensor, rank: int, pool: Any, ceil: bool, size: Any, step: Any, *rest: Any
) -> Tensor:
    """One axis at a time. `pool` reduces the last axis, given the positions and the length."""
    step = size if step is None or (isinstance(step, list | tuple) and not step) else step
    for axis, settings in enumerate(zip(*(_each(s, rank) for s in (size, step, *rest))), -rank):
        x, n = x.movedim(axis, -1), x.shape[axis]
        if _is_whole_axis(n, settings[0], *settings[2:]):
            x = pool(x[..., None, :], None, n, 0)
        else:
            places = _windows(n, *settings, ceil, x.device)  # type: ignore[call-arg]
            x = pool(x[..., places.clamp(0, n - 1)], places, n, settings[2])
        x = x.movedim(-1, axis)
    return x


def _is_whole_axis(n: Any, size: Any, margin: Any, gap: Any) -> bool:
    """The comparison of the sizes leaves a check, unless the two are one."""
    if [isinstance(x, SYMBOLS) for x in (n, size, margin, gap)] != [True, True, False, False]:
        return False
    return n.node.expr == size.node.expr and (margin, gap) == (0, 1) and bool(n == size)


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    def largest(x: Tensor, places: Any, n: Any, margin: Any) -> Tensor:
        lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        return (x if places is None else x.masked_fill((places < 0) | (places >= n), lowest)).amax(
            -1
        )

    return _pooled(input, rank, largest, ceil_mode, kernel_size, stride, padding, dilation)


def average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    def average(x: Tensor, places: Any, n: Any, margin: Any) -> Tensor:
        if places is None:
            return x.sum(-1) if divisor_override else x.mean(-1)
        is_inside = (places >= 0) & (places < n)
        counted = places < n + margin if count_include_pad else is_inside
        return x.masked_fill(~is_inside, 0).sum(-1) / (1 if divisor_override else counted.sum(-1))

    x = input.to(torch.promote_types(input.dtype, torch.float32))
    y = _pooled(x, rank, average, ceil_mode, kernel_size, stride, padding, 1)
    return (y / divisor_override if divisor_override else y).to(input.dtype)
