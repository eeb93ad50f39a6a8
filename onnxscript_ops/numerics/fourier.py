"""Discrete Fourier transforms along one axis, unscaled."""

from __future__ import annotations

import math

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    arange,
    bilinear,
    conj,
    constant,
    flatten,
    full,
    move_axis,
    narrow,
    op,
    pad,
    product,
    replaced,
    reshape,
    size_max,
    size_min,
    take,
)

#: Up to this length one matrix product is fastest, and beyond it two smaller ones are. Either takes
#: a fraction of the time of ONNX Runtime's DFT.
LONGEST_MATRIX = 512
#: Beyond this length the stored factors would take megabytes.
_LONGEST_FACTORED = 1 << 18


def roots(rows: int, columns: int, n: int) -> torch.Tensor:
    """exp(-2πi · row · column / n) in complex128. Zeros are exact, and positive."""
    row, column = torch.arange(rows, device="cpu"), torch.arange(columns, device="cpu")
    angle = (torch.outer(row, column) % n).double() * (-2 * math.pi / n)
    parts = (part.masked_fill(part.abs() < 1e-14, 0) for part in (angle.cos(), angle.sin()))
    return torch.complex(*parts)


def resized(x: Numeric, axis: int, length: Dim) -> Numeric:
    """`x` at this length along an axis: cut short, or filled up with zeros."""
    present = x.shape[axis]
    kept = narrow(x, axis, 0, size_min(present, length))
    filled = pad(kept, {axis: (0, size_max(length - present, 0))})
    for part in (filled.real, filled.imag) if isinstance(filled, Complex) else (filled,):
        part.refine(replaced(x.shape, axis, length))
    return filled


def _times(x: Numeric, matrix: torch.Tensor, axis: int) -> Numeric:
    """Contract an axis with the rows of a constant matrix. Nothing is transposed at run time."""
    dtype = x.dtype.to_complex() if matrix.is_complex() else x.dtype
    if axis == x.ndim - 1:
        return bilinear(Tensor.__matmul__, x, constant(matrix.to(dtype)))
    columns = reshape(x, [*x.shape[: axis + 1], product(x.shape[axis + 1 :])])
    result = bilinear(Tensor.__matmul__, constant(matrix.T.to(dtype)), columns)
    return reshape(result, replaced(x.shape, axis, matrix.shape[1]))


def _in_two_steps(x: Numeric, axis: int, rows: int) -> Complex:
    """Cooley and Tukey's factorization: transform the columns, turn, and transform the rows."""
    n = int(x.shape[axis])
    grid = reshape(x, replaced(x.shape, axis, rows, n // rows))
    turns = roots(rows, n // rows, n).reshape(rows, n // rows, *[1] * (x.ndim - axis - 1))
    turned = forward(grid, axis) * constant(turns.to(x.dtype.to_complex()))
    spectrum = forward(turned, axis + 1)
    return flatten(move_axis(spectrum, axis, axis + 1), axis, axis + 1)


def _by_kernel(x: Numeric, axis: int, bins: Dim) -> Complex:
    one_sided = not isinstance(x, Complex) and bins != x.shape[axis]
    pairs = x.pack() if isinstance(x, Complex) else x[..., None]
    rows = reshape(
        pairs,
        [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]), pairs.shape[-1]],
    )
    shape = [rows.shape[0], bins, rows.shape[2], 2]
    spectrum = op.DFT(rows, None, constant(1), onesided=int(one_sided), shape=shape)
    return Complex.unpack(reshape(spectrum, [*replaced(x.shape, axis, bins), 2]))


def forward(x: Numeric, axis: int, *, one_sided: bool = False) -> Complex:
    """The forward transform.

    With `one_sided`, only the n // 2 + 1 bins that determine a real signal's spectrum.
    """
    axis %= x.ndim
    n = x.shape[axis]
    bins = n // 2 + 1 if one_sided else n
    if 0 in x.shape:
        return full(replaced(x.shape, axis, bins), 0, x.dtype.to_complex())
    if isinstance(n, int) and n <= LONGEST_MATRIX:
        return _times(x, roots(n, int(bins), n), axis)
    if isinstance(n, int) and n <= _LONGEST_FACTORED:
        rows = next(k for k in range(math.isqrt(n), 0, -1) if n % k == 0)
        if rows > 1:
            return narrow(_in_two_steps(x, axis, rows), axis, 0, bins)
    return _by_kernel(x, axis, bins)


def backward(x: Numeric, axis: int) -> Complex:
    """The unscaled inverse transform, which has the opposite sign in the exponent."""
    axis %= x.ndim
    n = x.shape[axis]
    if isinstance(n, int) and n <= LONGEST_MATRIX and 0 not in x.shape:
        return _times(x, roots(n, n, n).conj().resolve_conj(), axis)
    return conj(forward(conj(x), axis))


def backward_to_real(half: Complex, axis: int, n: Dim) -> Tensor:
    """The n real samples whose spectrum begins with `half`."""
    axis %= half.ndim
    bins = n // 2 + 1
    half = resized(half, axis, bins)
    if isinstance(n, int) and n <= LONGEST_MATRIX and 0 not in half.shape:
        basis = roots(int(bins), n, n)
        basis[1 : (n + 1) // 2] *= 2  # these bins stand for their mirror images too
        return _times(half.real, basis.real, axis) + _times(half.imag, basis.imag, axis)
    # Hartley's trick: re + im has a spectrum whose re + im is the signal, so a real transform does.
    k = arange(n)
    mirrored = op.Min(k, n - k)
    sign = op.Sign(n - 2 * k) * op.Sign(k)
    sign = reshape(sign.to(half.real.dtype), [n, *[1] * (half.ndim - axis - 1)])
    spectrum = forward(
        take(half.real, mirrored, axis) + take(half.imag, mirrored, axis) * sign, axis
    )
    return spectrum.real + spectrum.imag
