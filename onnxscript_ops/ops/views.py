"""Operators that keep every element, and change only the shape or the order of the axes."""

from __future__ import annotations

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric, Tensor, axes_of, axis_of, op, replaced
from onnxscript_ops.registry import NATIVE, PARTWISE, AsIs, aten, call, implements
from onnxscript_ops.torch_compat import expression

prims = torch.ops.prims


@implements(
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    aten._lazy_clone.default,
    prims.clone.default,
    prims.view_of.default,
    complex=NATIVE,
)
def alias(x: Numeric) -> Numeric:
    return x


@implements(prims.copy_strided.default, complex=NATIVE)
def copy_strided(x: Numeric, stride: list[Dim]) -> Numeric:
    return x


@implements(
    aten.view.default,
    aten.view_copy.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten._reshape_copy.default,
    prims.reshape.default,
    complex=NATIVE,
)
def reshape(x: Numeric, sizes: list[Dim]) -> Numeric:
    return g.reshape(x, sizes)


@implements(aten._reshape_alias.default, complex=NATIVE)
def reshape_alias(x: Numeric, size: list[Dim], stride: list[Dim]) -> Numeric:
    return g.reshape(x, size)


@implements(aten.view_as.default, aten.reshape_as.default, complex=NATIVE)
def reshape_as(x: Numeric, other: AsIs) -> Numeric:
    return g.reshape(x, other.shape)


@implements(
    aten.flatten.using_ints,
    aten.ravel.default,
    prims.collapse.default,
    prims.collapse_view.default,
    complex=NATIVE,
)
def flatten(x: Numeric, first: int = 0, last: int = -1) -> Numeric:
    return g.flatten(x, first, last)


@implements(aten.unflatten.int, complex=NATIVE)
def unflatten(x: Numeric, dim: int, sizes: list[Dim]) -> Numeric:
    known = g.product([size for size in sizes if size != -1])
    sizes = [x.shape[dim] // known if size == -1 else size for size in sizes]
    return g.reshape(x, replaced(x.shape, dim, *sizes))


@implements(prims.split_dim.default, complex=NATIVE)
def split_dim(x: Numeric, dim: int, outer_length: Dim) -> Numeric:
    return unflatten(x, dim, [outer_length, -1])


@implements(
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.squeeze_copy.default,
    aten.squeeze_copy.dim,
    aten.squeeze_copy.dims,
    prims.squeeze.default,
    complex=PARTWISE,
)
def squeeze(x: Tensor, axes: int | list[int] | None = None) -> Tensor:
    """A graph's ranks are fixed: a dynamic axis goes only if PyTorch takes it for a constant 1."""
    believed = [expression(size) for size in next(iter(call().fake_arguments.values())).shape]
    chosen = [] if axes == [] else axes_of(axes, x.ndim)
    gone = [axis for axis in chosen if believed[axis] == 1]
    if all(x.shape[axis] == 1 for axis in gone):
        return g.squeeze(x, *gone)
    shape = [size for axis, size in enumerate(x.shape) if axis not in gone]
    return op.Squeeze(x, gone, shape=shape)  # unlike Reshape, it fails on any other size


@implements(aten.unsqueeze.default, complex=NATIVE)
def unsqueeze(x: Numeric, dim: int) -> Numeric:
    return g.unsqueeze(x, dim)


@implements(aten.expand.default, aten.broadcast_to.default, complex=NATIVE)
def expand(x: Numeric, size: list[Dim]) -> Numeric:
    kept = [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))]
    return g.expand(x, kept)


@implements(aten.expand_as.default, complex=NATIVE)
def expand_as(x: Numeric, other: AsIs) -> Numeric:
    return g.expand(x, other.shape)


@implements(aten.broadcast_tensors.default, complex=NATIVE)
def broadcast_tensors(tensors: list[Numeric]) -> list[Numeric]:
    return g.broadcast(*tensors)


@implements(prims.broadcast_in_dim.default, complex=NATIVE)
def broadcast_in_dim(x: Numeric, shape: list[Dim], broadcast_dimensions: list[int]) -> Numeric:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return g.expand(g.unsqueeze(x, *new), shape)


@implements(aten.meshgrid.default, aten.meshgrid.indexing, complex=NATIVE)
def meshgrid(tensors: list[Numeric], indexing: str = "ij") -> list[Numeric]:
    if indexing == "xy" and len(tensors) > 1:
        second, first, *rest = meshgrid([tensors[1], tensors[0], *tensors[2:]])
        return [first, second, *rest]
    shape = [x.numel for x in tensors]
    return [broadcast_in_dim(g.flatten(x), shape, [axis]) for axis, x in enumerate(tensors)]


@implements(aten.permute.default, prims.transpose.default, complex=NATIVE)
def permute(x: Numeric, order: list[int]) -> Numeric:
    return g.permute(x, [axis % x.ndim for axis in order])


@implements(aten.transpose.int, aten.swapaxes.default, aten.swapdims.default, complex=NATIVE)
def transpose(x: Numeric, first: int, second: int) -> Numeric:
    return g.transpose(x, first, second)


@implements(aten.t.default, aten.numpy_T.default, complex=NATIVE)
def reverse_axes(x: Numeric) -> Numeric:
    return g.permute(x, range(x.ndim)[::-1])


@implements(aten.mT.default, complex=NATIVE)
def matrix_transpose(x: Numeric) -> Numeric:
    return g.transpose(x, -1, -2)


@implements(aten.mH.default, aten.matrix_H.default, aten.adjoint.default, complex=NATIVE)
def adjoint(x: Numeric) -> Numeric:
    return g.conj(matrix_transpose(x))


@implements(aten.movedim.int, aten.moveaxis.int, complex=NATIVE)
def move_axis(x: Numeric, source: int, destination: int) -> Numeric:
    return g.move_axis(x, source, destination)


@implements(aten.movedim.intlist, aten.moveaxis.intlist, complex=NATIVE)
def move_axes(x: Numeric, source: list[int], destination: list[int]) -> Numeric:
    placed = {axis_of(to, x.ndim): axis_of(axis, x.ndim) for axis, to in zip(source, destination)}
    others = (axis for axis in range(x.ndim) if axis not in placed.values())
    return g.permute(x, [placed[to] if to in placed else next(others) for to in range(x.ndim)])
