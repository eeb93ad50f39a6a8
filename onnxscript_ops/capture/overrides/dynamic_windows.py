"""Pooling and convolution whose windows or groups are computed from sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.capture.control_flow import Site
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.numerics.sliding import per_axis
from onnxscript_ops.torch_compat import SYMBOLS, Int, frames


def grouped_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Int = 1,
) -> Tensor:
    """A convolution with a dynamic number of groups, such as one for each item of a batch."""
    rank, x = weight.ndim - 2, input if input.ndim == weight.ndim else input[None]
    sizes, steps, gaps = weight.shape[2:], per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        totals = [gap * (size - 1) * (padding == "same") for size, gap in zip(sizes, gaps)]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(margin, margin) for margin in per_axis(padding, rank)]
    x = F.pad(x, [n for margin in reversed(margins) for n in margin])
    for axis, (size, step, gap) in enumerate(zip(sizes, steps, gaps), 2):
        places = _windows(x.shape[axis], size, step, 0, gap, False, x.device)
        x = x.movedim(axis, -1)[..., places].movedim(-2, axis)
    lengths, spatial = x.shape[2 : 2 + rank], tuple(range(2, 2 + rank))
    x = x.movedim(spatial, tuple(range(-rank, 0)))
    patches = x.reshape(x.shape[0], groups, -1, math.prod(lengths))
    y = weight.reshape(groups, -1, math.prod(weight.shape[1:])) @ patches
    y = y.reshape(*input.shape[: -rank - 1], weight.shape[0], *lengths)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def grouped_transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Int = 1,
    dilation: Any = 1,
) -> Tensor:
    """A convolution with the mirrored filters, of the input with zeros between its elements."""
    rank, x = weight.ndim - 2, input
    settings = (per_axis(each, rank) for each in (stride, padding, output_padding, dilation))
    for axis, (size, step, margin, extra, gap) in enumerate(
        zip(weight.shape[2:], *settings), -rank
    ):
        spread = F.pad(x.movedim(axis, -1)[..., None], (0, step - 1)).flatten(-2)
        reach = gap * (size - 1) - margin
        x = F.pad(spread, (reach, reach + extra - (step - 1))).movedim(-1, axis)
    filters = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
    return grouped_convolution(x, filters.flip(*range(2, 2 + rank)), bias, 1, 0, dilation, groups)


def unfolded(input: Tensor, dimension: int, size: Any, step: Any) -> Tensor:
    # The model needs a real view.
    if (site := Site.at(frames.deciding_frame())) in current().abandoned:
        return input.unfold(dimension, int(size), int(step))
    axis = dimension % input.ndim
    torch._check(size <= input.shape[axis])
    places = _windows(input.shape[axis], size, step, 0, 1, False, input.device)
    windows = input.movedim(axis, -1)[..., places].movedim(-2, axis)
    current().recording.may_share(site, [input, windows])
    return windows


def _windows(
    n: Any, size: Any, step: Any, margin: Any, gap: Any, ceil: bool, device: torch.device
) -> Tensor:
    """The positions that each window covers along an axis. Some may lie outside it."""
    count = (n + 2 * margin - gap * (size - 1) - 1 + (step - 1) * ceil) // step + 1
    count = torch.sym_min(count, (n + margin + step - 1) // step) if ceil else count
    starts = torch.arange(count, device=device) * step - margin
    return starts[:, None] + torch.arange(size, device=device) * gap


def _pooled(
    x: Tensor, rank: int, pool: Callable[..., Any], ceil: bool, size: Any, step: Any, *rest: Any
) -> Tensor:
    """Pool one axis at a time. `pool` reduces the last axis, given the positions and the length."""
    step = size if step is None or (isinstance(step, list | tuple) and not step) else step
    for axis, settings in enumerate(zip(*(per_axis(s, rank) for s in (size, step, *rest))), -rank):
        x, n = x.movedim(axis, -1), x.shape[axis]
        if _is_whole_axis(n, settings[0], *settings[2:]):
            x = pool(x[..., None, :], None, n, 0)
        else:
            places = _windows(n, *settings, ceil, x.device)  # type: ignore[call-arg]
            x = pool(x[..., places.clamp(0, n - 1)], places, n, settings[2])
        x = x.movedim(-1, axis)
    return x


def _is_whole_axis(n: Any, size: Any, margin: Any, gap: Any) -> bool:
    """Whether one window covers exactly the whole axis. The comparison may leave a check."""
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


def adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Adaptive max pooling, from the last axis to the first, so that ties break as in PyTorch."""
    lengths, x = input.shape[-rank:], input
    places = torch.arange(math.prod(lengths), device=x.device).reshape(lengths).expand(x.shape)
    for axis, count in reversed(list(enumerate(per_axis(output_size, rank), -rank))):
        if count is not None:
            members = _adaptive_windows(x.shape[axis], count, x.device)
            x, places = (y.movedim(axis, -1)[..., members] for y in (x, places))
            largest, which = torch.adaptive_max_pool1d(x.flatten(0, -3), [1])
            places = places.gather(-1, which.reshape(*x.shape[:-1], 1))[..., 0].movedim(-1, axis)
            x = largest.reshape(x.shape[:-1]).movedim(-1, axis)
    return (x.contiguous(), places.contiguous()) if return_indices else x.contiguous()


def _adaptive_windows(n: Any, count: Any, device: torch.device) -> Tensor:
    """The positions in each window. A short one repeats its last."""
    numbers = torch.arange(count, device=device)[:, None]
    first, last = numbers * n // count, ((numbers + 1) * n - 1) // count
    return torch.minimum(first + torch.arange(n // count + 2, device=device), last)


def adaptive_average_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(input[..., None, :], (1, per_axis(output_size, 1)[0]))[..., 0, :]
