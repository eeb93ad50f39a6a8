"""`torch.fft`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    concat,
    conj,
    constant,
    convert,
    narrow,
    op,
    product,
)
from onnxscript_ops.numerics import fourier
from onnxscript_ops.registry import NATIVE, PARTWISE, RESULT, WIDE, AsIs, aten, call, implements

prims: Any = torch.ops.prims

#: How ATen numbers the scalings: the result is divided by the count to half this power.
UNSCALED, BY_ROOT, BY_COUNT = range(3)
_FORWARD = {None: UNSCALED, "backward": UNSCALED, "ortho": BY_ROOT, "forward": BY_COUNT}


def scaled(x: Numeric, count: Dim, scaling: int) -> Numeric:
    if scaling == UNSCALED or count == 1:
        return x
    dtype = x.dtype.to_real()
    if isinstance(count, int):
        factor = constant(count ** (-scaling / 2), dtype)
    else:
        factor = 1 / constant(count, dtype)
        factor = op.Sqrt(factor) if scaling == BY_ROOT else factor
    return x * factor


def as_wide_as_result(x: Numeric) -> Numeric:
    """`x`, real or complex as it was, at the width of the call's result."""
    dtype = call().dtype.to_real()
    return convert(x, dtype.to_complex() if isinstance(x, Complex) else dtype)


def _count(x: Numeric, axes: Sequence[int]) -> Dim:
    return product([x.shape[axis] for axis in axes])


@implements(aten._fft_c2c.default, prims.fft_c2c.default, compute=WIDE, complex=NATIVE)
def complex_to_complex(
    x: AsIs, dim: Sequence[int], *, normalization: int = UNSCALED, forward: bool
) -> Numeric:
    x = as_wide_as_result(x)
    for axis in dim:
        x = fourier.forward(x, axis) if forward else fourier.backward(x, axis)
    return scaled(x, _count(x, dim), normalization)


@implements(aten._fft_r2c.default, prims.fft_r2c.default, compute=WIDE, complex=NATIVE)
def real_to_complex(
    x: AsIs, dim: Sequence[int], *, normalization: int = UNSCALED, onesided: bool
) -> Numeric:
    spectrum = fourier.forward(as_wide_as_result(x), dim[-1], one_sided=onesided)
    return scaled(
        complex_to_complex(spectrum, dim[:-1], forward=True), _count(x, dim), normalization
    )


@implements(aten._fft_c2r.default, prims.fft_c2r.default, compute=WIDE, complex=NATIVE)
def complex_to_real(
    x: AsIs, dim: Sequence[int], *, normalization: int = UNSCALED, last_dim_size: Dim
) -> Tensor:
    half = convert(complex_to_complex(x, dim[:-1], forward=False), call().dtype.to_complex())
    signal = fourier.backward_to_real(half, dim[-1], last_dim_size)
    return scaled(signal, _count(signal, dim), normalization)


# Each of these takes the input, the axes, a length or None for each, and the scaling.
Lengths = Sequence[Dim | None]


def _fitted(x: Numeric, axes: Sequence[int], lengths: Lengths) -> Numeric:
    x = as_wide_as_result(x)
    for axis, length in zip(axes, lengths):
        x = x if length is None else fourier.resized(x, axis, length)
    return x


def _fft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    return complex_to_complex(_fitted(x, axes, lengths), axes, normalization=scaling, forward=True)


def _ifft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    return complex_to_complex(_fitted(x, axes, lengths), axes, normalization=scaling, forward=False)


def _rfft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    return real_to_complex(_fitted(x, axes, lengths), axes, normalization=scaling, onesided=True)


def _irfft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    last = 2 * (x.shape[axes[-1]] - 1) if lengths[-1] is None else lengths[-1]
    x = _fitted(x, axes, lengths[:-1])
    return complex_to_real(x, axes, normalization=scaling, last_dim_size=last)


def _hfft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    return _irfft(conj(x), axes, lengths, scaling)


def _ihfft(x: Numeric, axes: Sequence[int], lengths: Lengths, scaling: int) -> Numeric:
    return conj(_rfft(x, axes, lengths, scaling))


def _register(name: str, transform: Callable[..., Numeric]) -> None:
    """`fft_<name>` for one axis, and its forms for two and for any number."""

    def scaling(norm: str | None) -> int:
        return BY_COUNT - _FORWARD[norm] if name.startswith("i") else _FORWARD[norm]

    one, *several = (getattr(aten, f"fft_{name}{suffix}").default for suffix in ("", "2", "n"))

    @implements(one, compute=WIDE, complex=NATIVE)
    def along_one(x: AsIs, n: Dim | None, dim: int, norm: str | None) -> Numeric:
        return transform(x, [dim], [n], scaling(norm))

    @implements(*several, compute=WIDE, complex=NATIVE)
    def along_several(
        x: AsIs, s: Sequence[Dim] | None, dim: Sequence[int] | None, norm: str | None
    ) -> Numeric:
        axes = range(-(x.ndim if s is None else len(s)), 0) if dim is None else dim
        lengths = [None] * len(axes) if s is None else [None if n == -1 else n for n in s]
        return transform(x, list(axes), lengths, scaling(norm))


for _transform in (_fft, _ifft, _rfft, _irfft, _hfft, _ihfft):
    _register(_transform.__name__.lstrip("_"), _transform)


def _swap_halves(x: Tensor, dim: Sequence[int] | None, round_up: bool) -> Tensor:
    for axis in range(x.ndim) if dim is None else dim:
        n = x.shape[axis]
        cut = (n + round_up) // 2
        x = concat([narrow(x, axis, cut, n - cut), narrow(x, axis, 0, cut)], axis)
    return x


@implements(aten.fft_fftshift.default, compute=RESULT, complex=PARTWISE)
def fftshift(x: Tensor, dim: Sequence[int] | None) -> Tensor:
    return _swap_halves(x, dim, round_up=True)


@implements(aten.fft_ifftshift.default, compute=RESULT, complex=PARTWISE)
def ifftshift(x: Tensor, dim: Sequence[int] | None) -> Tensor:
    return _swap_halves(x, dim, round_up=False)
