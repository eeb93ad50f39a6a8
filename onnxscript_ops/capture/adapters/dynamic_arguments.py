"""Functions that ATen gives a constant argument, spelled out where that is computed from sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.capture.adapters.dynamic_windows import (
    average_pool,
    grouped_convolution,
    max_pool,
)
from onnxscript_ops.torch_adapter import SYMBOLS, interception

#: For each function, its form and the arguments that call for it.
_FORMS: dict[Any, tuple[Callable[..., Any], list[str]]] = {}


def adapting() -> contextlib.AbstractContextManager[None]:
    return interception.constant_arguments(_form_for)


def _form_for(function: Any, args: Any, kwargs: Any) -> Any:
    if function not in _FORMS or not _is_symbolic([*args, *kwargs.values()]):
        return function
    form, names = _FORMS[function]
    with contextlib.suppress(TypeError):  # an argument that the form lacks
        given = inspect.signature(form).bind(*args, **kwargs).arguments
        return form if _is_symbolic([given.get(name) for name in names]) else function
    return function


def _is_symbolic(x: Any) -> bool:
    return any(map(_is_symbolic, x)) if isinstance(x, list | tuple) else isinstance(x, SYMBOLS)


def _form_of(function: Any, names: str) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        _FORMS[function] = form, names.split()
        return form

    return register


@_form_of(torch.linspace, "start end steps")
def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    kind = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64
    index = torch.arange(steps, device=device)
    start, end = (index.new_zeros((), dtype=kind) + x for x in (start, end))
    step = (end - start) / torch.sym_max(steps - 1, 1)
    # Each half counts from its own end, so that both ends are exact.
    is_early = index < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, start + step * index, end - step * (steps - 1 - index)).to(dtype)


@_form_of(torch.logspace, "start end steps")
def _logspace(
    start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, device: Any = None
) -> Tensor:
    exponents = _linspace(start, end, steps, dtype=torch.float64, device=device)
    return (base**exponents).to(dtype or torch.get_default_dtype())


@_form_of(torch.hamming_window, "window_length")
def _cosine_window(
    window_length: Any,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    index = torch.arange(window_length, dtype=dtype or torch.get_default_dtype(), device=device)
    angles = index * (2 * math.pi / torch.sym_max(window_length - (not periodic), 1))
    return torch.where(index.new_full((), window_length) == 1, 1, alpha - beta * angles.cos())


_form_of(torch.hann_window, "window_length")(functools.partial(_cosine_window, alpha=0.5, beta=0.5))


@_form_of(torch.fft.fftfreq, "n d")
def _frequencies(n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    cycles = (torch.arange(n, device=device) + n // 2) % n - n // 2
    return cycles.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


@_form_of(torch.fft.rfftfreq, "n d")
def _real_frequencies(n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    cycles = torch.arange(n // 2 + 1, device=device)
    return cycles.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


@_form_of(F.one_hot, "num_classes")
def _one_hot(input: Tensor, num_classes: Any) -> Tensor:
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()


def _triangle(
    part: Any, row: Any, col: Any, offset: Any = 0, *, dtype: Any = torch.long, device: Any = None
) -> Tensor:
    return part(torch.ones(row, col, dtype=torch.bool, device=device), offset).nonzero().T.to(dtype)


_form_of(torch.triu_indices, "row col offset")(functools.partial(_triangle, torch.triu))
_form_of(torch.tril_indices, "row col offset")(functools.partial(_triangle, torch.tril))


@_form_of(F.affine_grid, "size")
@_form_of(torch.affine_grid_generator, "size")
def _affine_grid(theta: Tensor, size: Any, align_corners: bool = False) -> Tensor:
    def centres(n: Any) -> Tensor:
        steps = 2 * torch.arange(n, dtype=theta.dtype, device=theta.device) - (n - 1)
        return steps / (torch.sym_max(n - 1, 1) if align_corners else n)

    axes = torch.meshgrid(*map(centres, size[2:]), indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).reshape(theta.shape[0], *size[2:], len(axes))


@_form_of(F.scaled_dot_product_attention, "scale")
def _attention(query: Tensor, *args: Any, scale: Any, **options: Any) -> Tensor:
    options["scale"] = 1.0
    return F.scaled_dot_product_attention(query * scale, *args, **options)


_form_of(F.conv2d, "groups")(grouped_convolution)
for _rank in (1, 2, 3):
    for _name, _form in (("max", max_pool), ("avg", average_pool)):
        _register = _form_of(getattr(F, f"{_name}_pool{_rank}d"), "kernel_size stride padding")
        _register(functools.partial(_form, _rank))
