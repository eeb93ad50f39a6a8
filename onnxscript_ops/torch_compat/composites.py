"""Composite operators whose C++ takes only plain sizes, written again for dynamic ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from onnxscript_ops.torch_compat.patches import kernels_installed, patch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
aten: Any = torch.ops.aten


def _combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    torch._check(x.ndim == 1 and r >= 0, lambda: "combinations needs a vector, and r of 0 or more")
    if r == 0:
        return x.new_empty(0)
    places = torch.arange(x.shape[0], device=x.device)
    chosen = places[:, None]
    for _ in range(r - 1):
        last = chosen[:, -1:]
        may_follow = places >= last if with_replacement else places > last
        rows, following = may_follow.nonzero().unbind(1)
        chosen = torch.cat([chosen[rows], following[:, None]], 1)
    return x[chosen]


def _gradient(x: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> Any:
    torch._check(edge_order in (1, 2), lambda: "gradient has an edge_order of 1 or 2")
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    is_listed = isinstance(spacing, list | tuple)
    steps: Any = spacing if is_listed else [1 if spacing is None else spacing] * len(axes)
    slopes = []
    for axis, step in zip(axes, steps, strict=True):
        torch._check(x.shape[axis] > edge_order, lambda: "an axis is too short for gradient")
        slope = _uneven_slope if isinstance(step, Tensor) else _even_slope
        slopes.append(torch.cat(slope(x.movedim(axis, -1), step, edge_order), -1).movedim(-1, axis))
    return slopes


def _triples(x: Tensor) -> list[list[Tensor]]:
    """Three neighbours: the first ones, all, and the last ones."""
    parts = (x[..., :3], x, x[..., -3:])
    return [[part[..., :-2], part[..., 1:-1], part[..., 2:]] for part in parts]


def _even_slope(x: Tensor, step: Any, edge_order: int) -> list[Tensor]:
    inner = (x[..., 2:] - x[..., :-2]) / step / 2
    if edge_order == 1:
        return [(x[..., 1:2] - x[..., :1]) / step, inner, (x[..., -1:] - x[..., -2:-1]) / step]
    (a, b, c), _, (p, q, r) = _triples(x)
    return [(-1.5 * a + 2 * b - 0.5 * c) / step, inner, (0.5 * p - 2 * q + 1.5 * r) / step]


def _uneven_slope(x: Tensor, places: Tensor, edge_order: int) -> list[Tensor]:
    """The slope of the parabola through three neighbours."""

    def slope(at: int) -> Tensor:
        (a, b, c), (p, q, r) = _triples(x)[at], _triples(places)[at]
        h, k = q - p, r - q
        left = (-(2 * h + k), -k, k)[at] / (h * (h + k))
        middle = (h + k, k - h, -(h + k))[at] / (h * k)
        right = (-h, h, 2 * k + h)[at] / (k * (h + k))
        return left * a + middle * b + right * c

    if edge_order == 2:
        return [slope(0), slope(1), slope(2)]
    first = (x[..., 1:2] - x[..., :1]) / (places[1:2] - places[:1])
    return [first, slope(1), (x[..., -1:] - x[..., -2:-1]) / (places[-1:] - places[-2:-1])]


def _if_dynamic(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    own = op.py_kernels.get(_COMPOSITE) or functools.partial(op._op_dk, _COMPOSITE)

    def chosen(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (kernel if x._has_symbolic_sizes_strides else own)(x, *args, **kwargs)

    return chosen


_WRITTEN: dict[Any, Callable[..., Any]] = {
    aten.combinations.default: _combinations,
    **{getattr(aten.gradient, name): _gradient for name in aten.gradient.overloads()},
}
_KERNELS = [(op, _COMPOSITE, _if_dynamic(op, kernel)) for op, kernel in _WRITTEN.items()]


@patch("The decompositions of gradient and combinations hold for one size.")
def dynamic_composites() -> Iterator[None]:
    with kernels_installed(_KERNELS):
        yield
