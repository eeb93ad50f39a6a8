"""Padding in every mode. A negative width crops."""

from __future__ import annotations

from onnxscript_ops import graph as g
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Numeric, Scalar, checks, size_max
from onnxscript_ops.numerics.windows import pad_edges
from onnxscript_ops.registry import NATIVE, aten, implements


def _widths(pad: list[Dim], sign: int) -> dict[int, tuple[Dim, Dim]]:
    """By axis, what is added (for a sign of 1) or cut off (for -1) at either end."""
    parts = [size_max(sign * width, 0) for width in pad]
    return {-1 - index: pair for index, pair in enumerate(zip(parts[::2], parts[1::2]))}


def _cropped(x: Numeric, pad: list[Dim]) -> Numeric:
    for axis, (before, after) in _widths(pad, -1).items():
        x = g.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@implements(aten.constant_pad_nd.default, complex=NATIVE)
def constant_pad(x: Numeric, pad: list[Dim], value: Scalar) -> Numeric:
    y = g.pad(_cropped(x, pad), _widths(pad, 1), g.convert(value, x.dtype))
    added = [0] * (x.ndim - len(pad) // 2) + [a + b for a, b in zip(pad[-2::-2], pad[::-2])]
    y.refine([size + more for size, more in zip(x.shape, added)])  # whatever their signs
    return y


@implements(
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.reflection_pad3d.default,
    complex=NATIVE,
)
def reflection_pad(x: Numeric, padding: list[Dim]) -> Numeric:
    return _cropped(pad_edges(x, _widths(padding, 1), "reflect"), padding)


@implements(
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.replication_pad3d.default,
    complex=NATIVE,
)
def replication_pad(x: Numeric, padding: list[Dim]) -> Numeric:
    return _cropped(pad_edges(x, _widths(padding, 1), "replicate"), padding)


@implements(aten._pad_circular.default, complex=NATIVE)
def circular_pad(x: Numeric, pad: list[Dim]) -> Numeric:
    """Circular padding, which unlike the other modes repeats only what cropping has left."""
    left = _cropped(x, pad)
    for axis, ends in enumerate(zip(pad[::2], pad[1::2]), 1):
        if 0 in ends or left.shape[-axis] == x.shape[-axis]:
            continue  # one end must be cropped, and the other added to
        spare = left.shape[-axis] - size_max(*ends)
        if isinstance(spare, int) and spare < 0:
            reason = "it crops what it has to repeat, so that PyTorch's result is undefined"
            raise Refusal("pad", reason, "crop less")
        checks.assert_non_negative(spare)
    return pad_edges(left, _widths(pad, 1), "circular")


@implements(aten.pad.default, complex=NATIVE)
def pad_in_mode(x: Numeric, pad: list[Dim], mode: str, value: Scalar | None) -> Numeric:
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else value)
    modes = {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}
    return modes[mode](x, pad)
