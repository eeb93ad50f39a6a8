"""A tensor that is known as pieces of others. It is cut and written to without recording a node."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxscript_ops.graph import Dim, Tensor, ceil_div, replaced
from onnxscript_ops.lowering.inequalities import Order

#: The longest step that is taken apart into phases. With a longer one, a scatter moves fewer
#: elements.
_LONGEST_STEP = 8


class Unproven(Exception):
    """The sizes do not show which pieces a cut or a write meets."""


class Span(NamedTuple):
    start: Dim
    stop: Dim


class Walk(NamedTuple):
    """How far one step along an axis of a patchwork goes, along which axis of a source."""

    axis: int
    step: int


class Layer(NamedTuple):
    """A source, laid over a patchwork. Neighbours that have the same layer are one slice of it."""

    source: ir.Value
    #: The position in the source that lies under the patchwork's first element. It may be outside.
    origin: tuple[Dim, ...]
    #: One walk for each axis of the patchwork. Along an axis that has None, the source repeats.
    walks: tuple[Walk | None, ...]

    def moved(self, axis: int, start: Dim, step: int = 1) -> Layer:
        """This layer, for the patchwork that begins at `start` and takes each `step`-th element."""
        if (walk := self.walks[axis]) is None:
            return self
        origin = replaced(self.origin, walk.axis, self.origin[walk.axis] + start * walk.step)
        walks = replaced(self.walks, axis, Walk(walk.axis, walk.step * step))
        return Layer(self.source, tuple(origin), tuple(walks))


class Piece(NamedTuple):
    layer: Layer
    box: tuple[Span, ...]

    def placed(self, axis: int, span: Span, start: Dim, step: int = 1) -> Piece:
        return Piece(self.layer.moved(axis, start, step), tuple(replaced(self.box, axis, span)))


@dataclasses.dataclass(frozen=True)
class Patchwork:
    """Boxes that cover a shape and do not overlap. At some sizes, some of them are empty."""

    shape: tuple[Dim, ...]
    pieces: list[Piece]
    order: Order

    @classmethod
    def of(cls, x: Tensor, order: Order) -> Patchwork:
        shape = tuple(map(order.simplified, x.shape))
        walks = tuple(None if size == 1 else Walk(axis, 1) for axis, size in enumerate(shape))
        piece = Piece(Layer(x.ir, (0,) * x.ndim, walks), tuple(Span(0, size) for size in shape))
        return cls(shape, [] if 0 in shape else [piece], order)

    def cut(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Patchwork:
        if step != 1:
            if not isinstance(start, int):
                raise Unproven
            return self._phase(axis, start % step, step).cut(axis, start // step, length)
        at_most, stop, pieces = self.order.at_most, start + length, []
        if not (at_most(0, start) and at_most(0, length) and at_most(stop, self.shape[axis])):
            raise Unproven
        for piece in () if at_most(length, 0) else self.pieces:
            low, high = piece.box[axis]
            if at_most(high, start) or at_most(stop, low):
                continue
            if not (at_most(start, high) and at_most(low, stop)):
                raise Unproven
            low, high = self._sorted(low, start)[1], self._sorted(high, stop)[0]
            pieces.append(piece.placed(axis, Span(low - start, high - start), start))
        return self._with(axis, length, pieces)

    def put(self, axis: int, start: Dim, new: Pieced, step: int = 1) -> Pieced:
        if step != 1:
            return self._interleaved(axis, step).put(axis, start, new, step)
        if isinstance(new, Interleaved):
            return self._interleaved(new.axis, len(new.phases)).put(axis, start, new)
        others = zip(replaced(self.shape, axis), replaced(new.shape, axis))
        if not all(itertools.starmap(self.order.equal, others)):
            raise Unproven
        size, stop = self.shape[axis], start + new.shape[axis]
        parts = (
            (0, self.cut(axis, 0, start)),
            (start, new),
            (stop, self.cut(axis, stop, size - stop)),
        )
        pieces = [
            piece.placed(axis, Span(*(end + first for end in piece.box[axis])), -first)
            for first, part in parts
            for piece in part.pieces
        ]
        return self._with(axis, size, pieces)

    def rearranged(self, shape: Sequence[Dim], axes: Sequence[int | None]) -> Patchwork:
        """The patchwork with its axes moved.

        `axes` has the old place of each, or None for a new one. An axis that is left out must be 1
        long.
        """
        pieces = []
        for layer, box in self.pieces:
            dropped = (span for axis, span in enumerate(box) if axis not in axes)
            if not all(self.order.equal(span.stop - span.start, 1) for span in dropped):
                raise Unproven
            walks = tuple(None if axis is None else layer.walks[axis] for axis in axes)
            spans = (Span(0, n) if axis is None else box[axis] for axis, n in zip(axes, shape))
            pieces.append(Piece(layer._replace(walks=walks), tuple(spans)))
        return Patchwork(tuple(shape), [] if 0 in shape else pieces, self.order)

    def _phase(self, axis: int, first: int, step: int) -> Patchwork:
        """Each `step`-th element, from one of the first `step` on."""

        def before(position: Dim) -> Dim:
            return ceil_div(position - first, step)

        spans = ((piece, Span(*map(before, piece.box[axis]))) for piece in self.pieces)
        pieces = [x.placed(axis, span, first, step) for x, span in spans if span.start != span.stop]
        return self._with(axis, before(self.shape[axis]), pieces)

    def _interleaved(self, axis: int, step: int) -> Interleaved:
        if step > _LONGEST_STEP:
            raise Unproven
        phases: list[Pieced] = [self._phase(axis, first, step) for first in range(step)]
        return Interleaved(self.shape, axis, phases)

    def _sorted(self, a: Dim, b: Dim) -> tuple[Dim, Dim]:
        for low, high in ((a, b), (b, a)):
            if self.order.at_most(low, high):
                return low, high
        raise Unproven

    def _with(self, axis: int, size: Dim, pieces: list[Piece]) -> Patchwork:
        return Patchwork(tuple(replaced(self.shape, axis, size)), pieces, self.order)


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """A tensor after strided writes, as k phases. Phase r holds `r::k` along the axis."""

    shape: tuple[Dim, ...]
    axis: int
    phases: list[Pieced]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for phase in self.phases for piece in phase.pieces]

    def cut(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Pieced:
        if axis == self.axis:
            first, phase = self._located(start, step)
            return self.phases[phase].cut(axis, first, length)
        phases = [phase.cut(axis, start, length, step) for phase in self.phases]
        return Interleaved(tuple(replaced(self.shape, axis, length)), self.axis, phases)

    def put(self, axis: int, start: Dim, new: Pieced, step: int = 1) -> Interleaved:
        if axis == self.axis:
            first, phase = self._located(start, step)
            phases = replaced(self.phases, phase, self.phases[phase].put(axis, first, new))
        else:
            count = len(self.phases)
            phases = [
                old.put(axis, start, new.cut(self.axis, first, old.shape[self.axis], count), step)
                for first, old in enumerate(self.phases)
            ]
        return Interleaved(self.shape, self.axis, phases)

    def rearranged(self, shape: Sequence[Dim], axes: Sequence[int | None]) -> Interleaved:
        if self.axis not in axes:
            raise Unproven
        axis = axes.index(self.axis)
        phases = [
            x.rearranged(replaced(shape, axis, x.shape[self.axis]), axes) for x in self.phases
        ]
        return Interleaved(tuple(shape), axis, phases)

    def _located(self, start: Dim, step: int) -> tuple[int, int]:
        """The position within a phase, and that phase."""
        if step != len(self.phases) or not isinstance(start, int):
            raise Unproven
        return divmod(start, step)


Pieced = Patchwork | Interleaved
