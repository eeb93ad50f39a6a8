"""Results whose form is evident from their arguments, with no reasoning about formulas.

A fake kernel puts dozens of questions to sympy, most of them to choose its result's strides, and
for some layouts it still chooses other strides than the real kernel. So the real kernel is asked,
on miniatures of the arguments.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from onnxscript_ops.torch_compat import Args, Keywords, on_real_tensors
from onnxscript_ops.torch_compat.fakes import Int, OpOverload, expression, shares_storage
from onnxscript_ops.torch_compat.private import upsample_compute_output_size

#: A miniature's sizes, from its last axis. A stride's factors then name the axes inside it.
_PRIMES = (2, 3, 5, 7, 11, 13)
#: Gives a size's value at the sizes for which kernels are run.
ValueOf = Callable[[Int], int]


class Form(NamedTuple):
    shape: Sequence[Int]
    strides: Sequence[Int]
    dtype: torch.dtype


def evident_form(
    op: OpOverload, args: Args, kwargs: Keywords, tensors: Sequence[torch.Tensor], value_of: ValueOf
) -> Form | None:
    """None unless the arguments fit at every size, since a kernel would note what they need."""
    x, name = tensors[0], op._schema.name.removeprefix("aten::")
    if any(each.device.type != "cpu" or each.ndim > len(_PRIMES) for each in tensors):
        return None
    has_keywords = any(isinstance(each, torch.Tensor | torch.SymInt) for each in kwargs.values())
    if torch.Tag.pointwise in op.tags and not has_keywords:
        shape = _broadcast([each.shape for each in tensors])
        return _as_in_miniature(shape, functools.partial(op, **kwargs), args, value_of)
    if kwargs or not x.is_floating_point() or any(each.dtype != x.dtype for each in tensors):
        return None
    if name == "batch_norm" and _are(x.shape[1:2], *_shapes(args[1:5])):
        return _as_in_miniature(x.shape, _normalized, [x], value_of)
    if name.startswith("upsample_") and op._overloadname == "vec":
        shape = [*x.shape[:2], *upsample_compute_output_size(x.shape, args[1], args[-1])]
        return _as_in_miniature(
            shape, lambda x: op(x, x.shape[2:], *args[2:-1], None), [x], value_of
        )
    if (shape := _shape_of_contiguous(name, *args)) is None:
        return None
    return Form(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], x.dtype)


def _shape_of_contiguous(name: str, x: torch.Tensor, *args: Any) -> list[Int] | None:
    """For operators whose result is contiguous, however their input is laid out."""
    if name == "layer_norm" and _are(args[0], x.shape[-len(args[0]) :], *_shapes(args[1:3])):
        return [*x.shape]
    if name == "linear" and _are(x.shape[-1:], args[0].shape[1:]):
        is_in_rows = x.ndim < 2 or expression(x.stride(-1)) == 1
        fits = is_in_rows and _are(args[0].shape[:1], *_shapes(args[1:]))
        return [*x.shape[:-1], args[0].shape[0]] if fits else None
    if name == "sum" and args in (([axis],) for axis in range(-x.ndim, x.ndim)):
        return [n for axis, n in enumerate(x.shape) if axis != args[0][0] % x.ndim]
    if name == "max_pool1d" and len(args) < 5 and x.ndim in (2, 3):
        settings: list[Any] = [*args, *[None, [], [0], [1]][len(args) :]]
        (size,), stride, (padding,), (dilation,) = settings
        reach = x.shape[-1] + 2 * padding - dilation * (size - 1) - 1
        return [*x.shape[:-1], reach // (stride or [size])[0] + 1]
    return None


def _normalized(x: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, *x.new_ones(2, x.shape[1]))


def _shapes(weights: Sequence[torch.Tensor | None]) -> list[torch.Size]:
    return [x.shape for x in weights if x is not None]


def _are(*shapes: Sequence[Int]) -> bool:
    """Whether these are one shape, of fixed sizes."""
    is_fixed = all(type(n) is int for shape in shapes for n in shape)
    return is_fixed and len(shapes[0]) > 0 and len(set(map(tuple, shapes))) == 1


def _broadcast(shapes: list[torch.Size]) -> list[Int] | None:
    result: list[Int] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = [n for n in sizes if not _is_one(n)] or [1]
        if len(set(map(expression, others))) > 1:
            return None
        result.insert(0, others[0])
    return result


def _is_one(size: Int) -> bool:
    return type(size) is int and size == 1


def _as_in_miniature(
    shape: Sequence[Int] | None, kernel: Callable[..., Any], args: Args, value_of: ValueOf
) -> Form | None:
    """The form with this shape, and with the dtype and the layout that the real kernel gives."""
    if shape is None:
        return None
    layouts = [_small_layout(x, value_of) if torch.is_tensor(x) else () for x in args]
    if None in layouts:
        return None
    with on_real_tensors():
        try:
            small = [_miniature(x, layout) for x, layout in zip(args, layouts)]
            y = kernel(*small)
        except (RuntimeError, TypeError, ValueError):
            return None
    is_new = torch.is_tensor(y) and not any(shares_storage(x, y) for x in small)
    if not is_new or [n == 1 for n in y.shape] != [*map(_is_one, shape)]:
        return None
    inner = [[n != 1 and stride % n == 0 for n in y.shape] for stride in y.stride()]
    if [math.prod(itertools.compress(y.shape, axes)) for axes in inner] != [*y.stride()]:
        return None
    return Form(shape, [math.prod(itertools.compress(shape, axes)) for axes in inner], y.dtype)


def _small_layout(x: torch.Tensor, value_of: ValueOf) -> tuple[list[int], list[int]] | None:
    """Sizes and strides with the same order, gaps and broadcasts. None if elements may overlap."""
    sizes, strides = ([*map(value_of, each)] for each in (x.shape, x.stride()))
    shape = [1 if _is_one(n) else _PRIMES[x.ndim - 1 - axis] for axis, n in enumerate(x.shape)]
    if sizes.count(1) - shape.count(1) > 1:  # the strides do not tell which of them is inside
        return None
    steps, end, step = [0] * x.ndim, 1, 1
    for stride, size, _, axis in sorted(zip(strides, sizes, shape, range(x.ndim))):
        if size < 1 or 0 < stride < end:
            return None
        if stride:
            steps[axis] = step + (stride > end)
            end, step = stride * size, steps[axis] * shape[axis]
    return shape, steps


def _miniature(x: Any, layout: Any) -> object:
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(*layout, dtype=x.dtype, device="cpu").fill_(1)
    return 1 if isinstance(x, torch.SymInt) else x
