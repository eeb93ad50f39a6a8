"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Numeric,
    Tensor,
    ceil_div,
    constant,
    expand,
    flatten,
    narrow,
    op,
    pad,
    partwise,
    product,
    reduce_sum,
    reshape,
    size_min,
    transpose,
)
from onnxscript_ops.numerics import fourier
from onnxscript_ops.numerics.windows import frames, pad_edges
from onnxscript_ops.ops.fft import BY_COUNT, BY_ROOT, UNSCALED, as_wide_as_result, scaled
from onnxscript_ops.registry import NATIVE, WIDE, AsIs, aten, call, implements


def _full_window(window: Numeric | None, win_length: int, n_fft: int) -> Numeric:
    """The window, centred among zeros to the length `n_fft`."""
    before, after = (n_fft - win_length) // 2, (n_fft - win_length + 1) // 2
    window = constant(torch.ones(win_length, device="cpu")) if window is None else window
    window = as_wide_as_result(window)
    if isinstance(window, Tensor) and window.value is not None:
        return constant(torch.nn.functional.pad(window.value, (before, after)))
    return pad(reshape(window, [win_length]), {0: (before, after)})


def _by_convolution(x: Tensor, window: Tensor, hop: int, bins: int) -> Complex:
    """Framing, window and transform at once: each bin is a filter."""
    n_fft = int(window.shape[0])
    count = (x.shape[-1] - n_fft) // hop + 1
    # Two spatial axes, since runtimes tune that case.
    image = reshape(x, [product(x.shape[:-1]), 1, 1, x.shape[-1]])

    def filtered(basis: torch.Tensor) -> Tensor:
        basis = basis.reshape(bins, 1, 1, n_fft)
        if window.value is not None:
            filters = constant((basis * window.value).to(x.dtype))
        else:
            filters = constant(basis.to(x.dtype)) * window
        result = op.Conv(image, filters, strides=[1, hop], shape=[image.shape[0], bins, 1, count])
        return reshape(result, [*x.shape[:-1], bins, count])

    basis = fourier.roots(bins, n_fft, n_fft)
    return Complex(filtered(basis.real), filtered(basis.imag))


@implements(aten.stft.default, aten.stft.center, compute=WIDE, complex=NATIVE)
def stft(
    x: AsIs,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: AsIs,
    *,
    center: bool = False,
    pad_mode: str = "constant",
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Numeric:
    hop, win_length = hop_length or n_fft // 4, win_length or n_fft
    x, window = as_wide_as_result(x), _full_window(window, win_length, n_fft)
    if center or align_to_window:
        margin = n_fft // 2 if center else (n_fft - win_length) // 2
        widths: dict[int, tuple[Dim, Dim]] = {-1: (margin, margin)}
        x = pad(x, widths) if pad_mode == "constant" else pad_edges(x, widths, pad_mode)
        if not center:  # a zero of the window lies over this last sample
            x = pad(x, {-1: (0, (n_fft - win_length) % 2)})
    real = isinstance(x, Tensor) and isinstance(window, Tensor)
    onesided = real if onesided is None else onesided
    if real and n_fft <= fourier.LONGEST_MATRIX and x.dtype == torch.float32:
        spectrum = _by_convolution(x, window, hop, n_fft // 2 + 1 if onesided else n_fft)
    else:
        windowed = frames(x, -1, n_fft, hop) * window
        spectrum = fourier.forward(windowed, -1, one_sided=onesided).mT
    spectrum = scaled(spectrum, n_fft, BY_ROOT if normalized else UNSCALED)
    return spectrum if call().fake_result.is_complex() else spectrum.pack()


@partwise
def _overlap_add(pieces: Numeric, hop: int) -> Numeric:
    """Sum [..., frame, sample] into one signal, each frame `hop` later than the one before."""
    *batch, count, length = pieces.shape
    layers = ceil_div(length, hop)
    blocks = reshape(pad(pieces, {-1: (0, layers * hop - length)}), [*batch, count, layers, hop])
    # Rows that are read one block shorter than they were written each start one block later.
    written = flatten(pad(transpose(blocks, -3, -2), {-2: (0, layers)}), -3)
    row = (count + layers - 1) * hop
    skewed = reshape(narrow(written, -1, 0, layers * row), [*batch, layers, row])
    return narrow(reduce_sum(skewed, -2), -1, 0, (count - 1) * hop + length)


@implements(aten.istft.default, compute=WIDE, complex=NATIVE)
def istft(
    spectrum: AsIs,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: AsIs,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Numeric:
    """`onesided` does not matter: a real signal needs only the first half of the spectrum."""
    hop, window = hop_length or n_fft // 4, _full_window(window, win_length or n_fft, n_fft)
    spectrum = as_wide_as_result(spectrum).mT
    pieces: Numeric
    if return_complex:
        pieces = fourier.backward(spectrum, -1)
    else:
        pieces = fourier.backward_to_real(spectrum, -1, n_fft)
    pieces = pieces * scaled(window, n_fft, BY_ROOT if normalized else BY_COUNT)
    signal = _overlap_add(pieces, hop)
    envelope = _overlap_add(expand(window * window, pieces.shape[-2:]), hop)
    start, total = n_fft // 2 if center else 0, signal.shape[-1]
    kept = total - 2 * start if length is None else size_min(length, total - start)
    signal = narrow(signal, -1, start, kept) / narrow(envelope, -1, start, kept)
    return signal if length is None else fourier.resized(signal, -1, length)
