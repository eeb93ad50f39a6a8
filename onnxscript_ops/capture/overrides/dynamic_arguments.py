"""Forms of functions whose argument is a constant in ATen, for when it depends on sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.capture.overrides.dynamic_windows import (
    adaptive_average_pool1d,
    adaptive_max_pool,
    average_pool,
    grouped_convolution,
    grouped_transposed_convolution,
    max_pool,
    unfolded,
)
from onnxscript_ops.torch_compat import SYMBOLS, Args, Keywords, pytree, symbols
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import rerouted

#: For each function, its form and the arguments that call for it.
_FORMS: dict[Any, tuple[Callable[..., Any], list[str]]] = {}


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with constant_arguments(_form_for), chunks_of_one_size():
        yield


def _form_for(function: Callable[..., Any], args: Args, kwargs: Keywords) -> Any:
    if function not in _FORMS:
        return function
    form, names = _FORMS[function]
    if "output_size" not in names and not _is_symbolic([*args, *kwargs.values()]):
        return function
    with contextlib.suppress(TypeError):  # an argument that the form lacks
        given = inspect.signature(form).bind(*args, **kwargs).arguments
        # None keeps the input's size.
        if isinstance(sizes := given.get("output_size"), list | tuple):
            own = given["input"].shape[-len(sizes) :] if any(n is None for n in sizes) else sizes
            given["output_size"] = [m if n is None else n for n, m in zip(sizes, own)]
        return form if _is_symbolic([given.get(name) for name in names]) else function
    return function


def _is_symbolic(x: object) -> bool:
    return any(map(_is_symbolic, x)) if isinstance(x, list | tuple) else isinstance(x, SYMBOLS)


def _form_of(function: Callable[..., Any], names: str) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        _FORMS[function] = form, names.split()
        return form

    return register


@_form_of(torch.linspace, "start end steps")
def _linspace(
    start: Any,
    end: Any,
    steps: Any,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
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
    start: Any,
    end: Any,
    steps: Any,
    base: float = 10.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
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
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    index = torch.arange(window_length, dtype=dtype or torch.get_default_dtype(), device=device)
    angles = index * (2 * math.pi / torch.sym_max(window_length - (not periodic), 1))
    return torch.where(index.new_full((), window_length) == 1, 1, alpha - beta * angles.cos())


_form_of(torch.hann_window, "window_length")(functools.partial(_cosine_window, alpha=0.5, beta=0.5))


@_form_of(torch.fft.fftfreq, "n d")
def _frequencies(
    n: Any,
    d: Any = 1.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    cycles = (torch.arange(n, device=device) + n // 2) % n - n // 2
    return cycles.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


@_form_of(torch.fft.rfftfreq, "n d")
def _real_frequencies(
    n: Any,
    d: Any = 1.0,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    cycles = torch.arange(n // 2 + 1, device=device)
    return cycles.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


def _drawn(
    fill: Any, *size: Any, generator: Any, dtype: Any = None, device: Any = None, layout: Any = None
) -> Tensor:
    """With a generator these need plain sizes, and one from data cannot be measured either."""
    return fill(torch.empty(*size, dtype=dtype, device=device, layout=layout), generator=generator)


_form_of(torch.rand, "size")(functools.partial(_drawn, Tensor.uniform_))
_form_of(torch.randn, "size")(functools.partial(_drawn, Tensor.normal_))


@_form_of(F.one_hot, "num_classes")
def _one_hot(input: Tensor, num_classes: Any) -> Tensor:
    classes = torch.arange(num_classes, device=input.device)
    # Raises for a class out of range.
    found = classes.index_select(0, input.flatten()).reshape(input.shape)
    return (found[..., None] == classes).long()


def _triangle(
    part: Any,
    row: Any,
    col: Any,
    offset: Any = 0,
    *,
    dtype: torch.dtype = torch.long,
    device: torch.device | str | None = None,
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


def _maxima_and_places(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = True
) -> Any:
    return adaptive_max_pool(rank, input, output_size, True)


@_form_of(Tensor.diagonal, "offset")
@_form_of(torch.diagonal, "offset")
def _diagonal(input: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows = torch.ops.aten.slice(input, dim1, torch.sym_max(-offset, 0))
    return torch.ops.aten.slice(rows, dim2, torch.sym_max(offset, 0)).diagonal(0, dim1, dim2)


@_form_of(Tensor.diag_embed, "offset")
@_form_of(torch.diag_embed, "offset")
def _diag_embed(input: Tensor, offset: Any = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    above, below = torch.sym_max(offset, 0), torch.sym_max(-offset, 0)
    return F.pad(input.diag_embed(), (above, below, below, above)).movedim((-2, -1), (dim1, dim2))


@_form_of(Tensor.diag, "diagonal")
@_form_of(torch.diag, "diagonal")
def _diag(input: Tensor, diagonal: Any = 0) -> Tensor:
    return _diag_embed(input, diagonal) if input.ndim == 1 else _diagonal(input, diagonal).clone()


@_form_of(Tensor.diagflat, "offset")
@_form_of(torch.diagflat, "offset")
def _diagflat(input: Tensor, offset: Any = 0) -> Tensor:
    return _diag_embed(input.flatten(), offset)


_form_of(Tensor.unfold, "size step")(unfolded)
for _rank in (1, 2, 3):
    _form_of(getattr(F, f"conv{_rank}d"), "groups")(grouped_convolution)
    _form_of(getattr(F, f"conv_transpose{_rank}d"), "groups")(grouped_transposed_convolution)
    for _name, _form in (("max", max_pool), ("avg", average_pool)):
        _register = _form_of(getattr(F, f"{_name}_pool{_rank}d"), "kernel_size stride padding")
        _register(functools.partial(_form, _rank))
    for _name, _pool in (("", adaptive_max_pool), ("_with_indices", _maxima_and_places)):
        _register = _form_of(getattr(F, f"adaptive_max_pool{_rank}d{_name}"), "output_size")
        _register(functools.partial(_pool, _rank))
_form_of(F.adaptive_avg_pool1d, "output_size")(adaptive_average_pool1d)


@patch("ATen takes a constant for the steps of `linspace`, the window of a pooling, and the like")
def constant_arguments(form_for: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    with rerouted(lambda *call: (form_for(*call), *call[1:])):
        yield


@patch("`linear_cross_entropy` needs plain sizes to choose its chunks, which only save memory")
def chunks_of_one_size() -> Iterator[None]:
    options = torch.nn.LinearCrossEntropyOptions
    adjust = options._adjust

    def adjusted(self: Any, *args: Any, **kwargs: Any) -> Any:
        def plain(size: torch.SymInt) -> int:
            return symbols.example(size) or self.batch_chunk_size or 1

        args, kwargs = pytree.tree_map_only(torch.SymInt, plain, (args, kwargs))
        return adjust(self, *args, **kwargs)

    with mock.patch.object(options, "_adjust", adjusted):
        yield
