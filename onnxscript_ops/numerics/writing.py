"""A write to a slice or a row. It stays one node, so that lowering can put many together."""

from __future__ import annotations

import dataclasses

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Complex, Dim, Numeric, Tensor, composite, partwise, replaced
from onnxscript_ops.graph.schemas import Kinds
from onnxscript_ops.numerics.facts import last_write
from onnxscript_ops.numerics.gathering import FEW, is_below
from onnxscript_ops.numerics.scattering import scatter_slices


@dataclasses.dataclass(frozen=True)
class Window:
    """`start:stop:step` along an axis, as Python reads it, or else the one row at `start`."""

    axis: int
    start: Dim
    stop: Dim | None = None
    step: Dim = 1
    #: A slice is cut short at the end of the axis. A row that lies outside it stops the run.
    is_row: bool = False

    @classmethod
    def row(cls, axis: int, index: Dim) -> Window:
        return cls(axis, index, is_row=True)

    def shape_in(self, x: Numeric) -> list[Dim]:
        size = x.shape[self.axis]
        length = 1 if self.is_row else g.slice_length(size, self.start, self.stop, self.step)
        return replaced(x.shape, self.axis, length)


@partwise
def read(x: Numeric, window: Window) -> Numeric:
    """The part of `x` in the window. A row comes without its axis."""
    axis, start = window.axis, window.start
    if earlier := last_write(x, window):
        return g.squeeze(earlier[1], axis) if window.is_row else earlier[1]
    if not window.is_row:
        return g.sliced(x, axis, start, window.stop, window.step)
    size, is_last = x.shape[axis], 0 < axis == x.ndim - 1
    if is_last and g.is_static(size, start) and size != 1:
        if not is_below(g.product(x.shape[:-1]), FEW):
            return _column(x, index=start % size)
    return g.take(x, start, axis)


def written(x: Numeric, new: Numeric, window: Window) -> Numeric:
    """`x` with `new` in the window, to whose shape it broadcasts. A row comes with its axis."""
    if isinstance(x, Complex):
        return Complex(written(x.real, new.real, window), written(x.imag, new.imag, window))
    new = g.expand(new, window.shape_in(x))
    if new.shape == x.shape and not window.is_row:
        return new
    if earlier := last_write(x, window):
        x = earlier[0]
    bounds = (size for size in (window.start, window.stop, window.step) if isinstance(size, g.Size))
    return _write(x, new, *map(g.constant, bounds), window=window)


@composite("Write")
def _write(x: Tensor, new: Tensor, *bounds: Tensor, window: Window) -> Tensor:
    """A write as one node.

    Its dynamic bounds are operands, so that passes see what it depends on.
    """
    axis, size = window.axis, x.shape[window.axis]
    if window.is_row:
        return scatter_slices(x, g.constant([window.start]), new, axis)
    if window.step != 1:
        places = g.sliced(g.arange(size), 0, window.start, window.stop, window.step)
        return scatter_slices(x, places, new, axis)
    head = g.sliced(x, axis, 0, window.start)
    stop = head.shape[axis] + new.shape[axis]
    return g.concat([head, new, g.narrow(x, axis, stop, size - stop)], axis)


def _without_last_axis(x: Tensor, *, index: int) -> Kinds:
    return [(x.dtype, x.shape[:-1])]


@composite("Column", _without_last_axis)
def _column(x: Tensor, *, index: int) -> Tensor:
    """One column of `x`, by a strided Slice, which is several times faster than a Gather."""
    outer = x.shape[:-1]
    return g.reshape(g.narrow(g.flatten(x), 0, index, g.product(outer), x.shape[-1]), outer)
