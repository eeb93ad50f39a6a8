"""Least squares, through the singular value decomposition whatever the driver."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.graph import (
    Numeric,
    abs_squared,
    checks,
    full,
    is_static,
    reduce_sum,
    size_max,
    size_min,
    squeeze,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.contraction import matmul
from onnxscript_ops.numerics.linalg.stacks import spoiled
from onnxscript_ops.ops.linalg.spectra import count, pseudoinverse_factors
from onnxscript_ops.registry import COMMON, NATIVE, aten, call, implements


@implements(aten.linalg_lstsq.default, compute=COMMON, complex=NATIVE)
def lstsq(a: Numeric, b: Numeric, rcond: float | None, driver: str | None) -> Sequence[Numeric]:
    """The solution, residuals, rank and singular values. Each driver leaves some of them empty."""
    on_cpu = call().fake_arguments["self"].device.type == "cpu"
    driver = (driver or ("gelsy" if on_cpu else "gels")).lower()
    vectors = call().fake_result[0].ndim < a.ndim
    b = unsqueeze(b, -1) if vectors else b
    if driver == "gels":  # takes the rank to be full
        rcond = 0.0
    elif rcond is not None and rcond < 0:
        rcond = torch.finfo(a.dtype).eps / 2
    left, right, values, kept = pseudoinverse_factors(a, 0, rcond, hermitian=False)
    x, rank = matmul(left, matmul(right, b)), count(kept)
    deficient = unsqueeze(rank < values.shape[-1], -1)
    if driver == "gels":
        x = spoiled(x, unsqueeze(deficient, -1))

    nothing = full([0], 0, values.dtype)
    # At a deficient rank PyTorch's residuals are empty, but a graph's shapes cannot follow that.
    residuals = where(deficient, torch.nan, reduce_sum(abs_squared(matmul(a, x) - b), -2))
    sizes = call().fake_result[1].shape
    has_residuals = not (len(sizes) == 1 and is_static(sizes[0]) and sizes[0] == 0)
    if driver != "gelsy":  # only a tall matrix has them
        checks.require_equal(size_min(size_max(a.shape[-2] - a.shape[-1], 0), 1), has_residuals * 1)
    return (
        squeeze(x, -1) if vectors else x,
        residuals if has_residuals else nothing,
        nothing if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else nothing,
    )
