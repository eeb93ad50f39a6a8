"""Window functions and bin frequencies. Their lengths are static, so PyTorch computes them."""

from __future__ import annotations

from typing import Any

from onnxscript_ops.graph import Numeric, constant
from onnxscript_ops.registry import NATIVE, RESULT, aten, call, implements

_WINDOWS = ("bartlett", "blackman", "hamming", "hann", "kaiser")


def _computed(*arguments: Any) -> Numeric:
    given = (x for x in arguments if x is not None)
    return constant(call().op(*given, dtype=call().dtype, device="cpu"))


@implements(
    *(
        getattr(packet, overload)
        for packet in (getattr(aten, f"{name}_window") for name in _WINDOWS)
        for overload in packet.overloads()
        if not overload.endswith("out")
    ),
    compute=RESULT,
    complex=NATIVE,
)
def window(
    window_length: int,
    periodic: bool | None = None,
    alpha: float | None = None,
    beta: float | None = None,
) -> Numeric:
    return _computed(window_length, periodic, alpha, beta)


@implements(aten.fft_fftfreq.default, aten.fft_rfftfreq.default, compute=RESULT, complex=NATIVE)
def frequencies(n: int, d: float) -> Numeric:
    return _computed(n, d)
