"""`interpolate` by a factor that is computed from sizes or data, which ATen takes as a constant."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxscript_ops.torch_compat import SYMBOLS
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import redirected

_CUBIC = -0.75


def adapting() -> contextlib.AbstractContextManager[None]:
    return dynamic_scale_factors()


@patch("ATen takes a constant for the factor of `interpolate`")
def dynamic_scale_factors() -> Iterator[None]:
    with redirected(torch.nn.functional.interpolate, _interpolate):
        yield


def _interpolate(
    original: Callable[..., torch.Tensor],
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    is_list = isinstance(scale_factor, list | tuple)
    factors = scale_factor if is_list else [scale_factor] * (input.ndim - 2)
    if size is None and any(isinstance(factor, SYMBOLS) for factor in factors):
        sizes = [torch.sym_int(n * f) for n, f in zip(input.shape[2:], factors, strict=True)]
        is_whole = not any(isinstance(factor, float | torch.SymFloat) for factor in factors)
        if recompute_scale_factor or align_corners or is_whole or mode == "area":
            return original(input, sizes, None, mode, align_corners, None, antialias)
        if not antialias and input.is_floating_point():
            x = input.to(torch.promote_types(input.dtype, torch.float32))
            for axis, (count, factor) in enumerate(zip(sizes, factors), 2):
                x = _resampled(x.movedim(axis, -1), count, factor, mode).movedim(-1, axis)
            return x.to(input.dtype)
    settings = mode, align_corners, recompute_scale_factor, antialias
    return original(input, size, scale_factor, *settings)


def _resampled(x: torch.Tensor, count: Any, factor: Any, mode: str) -> torch.Tensor:
    """Resample the last axis at `count` points that lie `1 / factor` apart."""
    length, numbers = x.shape[-1], torch.arange(count, dtype=x.dtype, device=x.device)
    step = x.new_full((), 1 / factor)

    def at(index: torch.Tensor) -> torch.Tensor:
        return x.index_select(-1, index.long().clamp(0, length - 1))

    if mode.startswith("nearest"):
        return at((numbers + 0.5 * (mode == "nearest-exact")) * step)
    if mode != "bicubic":  # linear modes copy an axis that keeps its length
        step = torch.where(x.new_full((), count) == length, 1, step)
    source = (numbers + 0.5) * step - 0.5
    source = source if mode == "bicubic" else source.clamp(min=0)
    whole = source.floor()
    if mode != "bicubic":
        return torch.lerp(at(whole), at(whole + 1), source - whole)
    taps = [at(whole + tap) * _cubic((source - whole - tap).abs()) for tap in range(-1, 3)]
    return sum(taps[1:], taps[0])


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far)
