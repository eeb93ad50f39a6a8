"""The polynomials of coefficients.txt, which scripts/fit_special_functions.py writes."""

from __future__ import annotations

import functools
from importlib import resources

from onnxscript_ops.graph import Tensor, dtypes
from onnxscript_ops.numerics.elementary import polynomial


@functools.cache
def _table() -> dict[tuple[str, str], list[float]]:
    text = (resources.files(__package__) / "coefficients.txt").read_text(encoding="utf-8")
    rows = (line.split(" | ") for line in text.splitlines() if not line.startswith("#"))
    return {
        (name, dtype): [float(number) for number in f"{interval} {coefficients}".split()]
        for name, dtype, interval, coefficients in rows
    }


def fitted(name: str, x: Tensor) -> Tensor:
    """A fitted polynomial at x: as precise as its dtype on the fit's interval, and only there."""
    low, high, *coefficients = _table()[name, dtypes.name(x.dtype)]
    if (low, high) != (-1, 1):
        x = (x - (low + high) / 2) * (2 / (high - low))
    return polynomial(x, coefficients)
