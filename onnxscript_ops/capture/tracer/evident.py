"""Results whose form is evident from their arguments, with no reasoning about formulas.

A kernel puts dozens of questions to sympy, most of them to choose the order of its result's axes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from onnxscript_ops.torch_compat import Args, Keywords, on_real_tensors, pytree
from onnxscript_ops.torch_compat.fakes import Int, OpOverload, expression
from onnxscript_ops.torch_compat.private import upsample_compute_output_size


class Form(NamedTuple):
    shape: Sequence[Int]
    strides: Sequence[Int]
    dtype: torch.dtype


def evident_form(
    op: OpOverload, args: Args, kwargs: Keywords, tensors: Sequence[torch.Tensor]
) -> Form | None:
    """None unless the arguments fit at every size, since a kernel would note what they need."""
    orders = [order for x in tensors if (order := _order(x)) is not None]
    if len(orders) < len(tensors) or any(x.device.type != "cpu" for x in tensors):
        return None
    if torch.Tag.pointwise in op.tags:
        shape = _broadcast([x.shape for x in tensors])
        if shape is None or (y := _in_miniature(op, args, kwargs)) is None or y.ndim != len(shape):
            return None
        return Form(shape, _strides(shape, y.dim_order()), y.dtype)
    x = tensors[0]
    if not x.is_floating_point() or kwargs or any(weight.dtype != x.dtype for weight in tensors):
        return None
    name, in_rows = op._schema.name.removeprefix("aten::"), [*range(x.ndim)]
    is_channels_last = x.ndim in (4, 5) and orders[0] == [0, *in_rows[2:], 1]
    if name.startswith("upsample_") and op._overloadname == "vec":
        shape = [*x.shape[:2], *upsample_compute_output_size(x.shape, args[1], args[-1])]
    elif name == "batch_norm" and _are(x.shape[1:2], *_shapes(args[1:5])):
        shape = [*x.shape]
    elif orders[0] != in_rows:
        return None
    elif name == "layer_norm" and _are(args[1], x.shape[-len(args[1]) :], *_shapes(args[2:4])):
        shape = [*x.shape]
    elif name == "linear" and _are(x.shape[-1:], args[1].shape[1:]):
        if not _are(args[1].shape[:1], *_shapes(args[2:])):
            return None
        shape = [*x.shape[:-1], args[1].shape[0]]
    else:
        return None
    return Form(shape, _strides(shape, orders[0] if is_channels_last else in_rows), x.dtype)


def _shapes(weights: Sequence[torch.Tensor | None]) -> list[torch.Size]:
    return [x.shape for x in weights if x is not None]


def _are(*shapes: Sequence[Int]) -> bool:
    """Whether these are one shape, of fixed sizes."""
    is_fixed = all(type(n) is int for shape in shapes for n in shape)
    return is_fixed and len(shapes[0]) > 0 and len(set(map(tuple, shapes))) == 1


def _broadcast(shapes: list[torch.Size]) -> list[Int] | None:
    result: list[Int] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = [n for n in sizes if type(n) is not int or n != 1] or [1]
        if len(set(map(expression, others))) > 1:
            return None
        result.insert(0, others[0])
    return result


def _order(x: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory, if the tensor has no gaps and no overlaps."""
    sizes, strides = ([*map(expression, each)] for each in (x.shape, x.stride()))
    order, step = list[int](), 1
    while len(order) < x.ndim:
        fitting = [axis for axis in range(x.ndim) if axis not in order and strides[axis] == step]
        if not fitting or 0 in sizes:
            return None
        order.insert(0, max(fitting, key=lambda axis: (sizes[axis] == 1, axis)))
        step *= sizes[order[0]]
    return order


def _strides(shape: Sequence[Int], order: Sequence[int]) -> list[Int]:
    strides: list[Int] = [1] * len(shape)
    for outer, inner in reversed(list(itertools.pairwise(order))):
        strides[outer] = strides[inner] * shape[inner]
    return strides


def _in_miniature(op: OpOverload, args: Args, kwargs: Keywords) -> torch.Tensor | None:
    """The result on real tensors with two elements along each axis, if it is one new tensor."""

    def small(x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return 1 if isinstance(x, torch.SymInt) else x
        shape = [1 if expression(n) == 1 else 2 for n in x.shape]
        return torch.empty_permuted(shape, _order(x) or (), dtype=x.dtype, device="cpu").fill_(1)

    with on_real_tensors():
        try:
            args, kwargs = pytree.tree_map(small, (args, kwargs))
            y = op(*args, **kwargs)
        except (RuntimeError, TypeError):
            return None
    given = [x.data_ptr() for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    return y if torch.is_tensor(y) and y.data_ptr() not in given else None
