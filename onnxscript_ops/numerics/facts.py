"""What the graph proves about a tensor's elements, so that a guard can be left out.

Only constants are looked into. A parameter or a buffer may be replaced after the export.
"""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, assumes_finite

_REARRANGING = ("Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose", "Gather")


def _source_of_elements(x: Tensor) -> Tensor:
    """The tensor that `x` only picks from."""
    while operands := next(filter(None, map(x.made_by, _REARRANGING)), None):
        x = operands[0]
    return x


def may_hold_nan(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if not x.is_float or assumes_finite() or x.made_by("DequantizeLinear"):
        return False
    if x.value is not None:
        return bool(x.value.isnan().any())
    cast = x.made_by("Cast")
    return may_hold_nan(cast[0]) if cast else True


def may_hold_minus_infinity(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if x.value is not None:
        return bool((x.value == -torch.inf).any())
    if choices := x.made_by("Where") or x.made_by("Select"):
        return any(map(may_hold_minus_infinity, choices[1:]))
    return True


def may_be_negative(x: Tensor) -> bool:
    return not any(map(x.made_by, ("Relu", "Abs", "Exp")))


def may_be_negative_zero(x: Tensor) -> bool:
    x = _source_of_elements(x)
    if x.made_by("Abs") or x.made_by("Exp") or any(t.literal for t in x.made_by("Add") or ()):
        return False
    if not x.is_float or ((cast := x.made_by("Cast")) and not cast[0].is_float):
        return False
    return x.value is None or bool((x.value.signbit() & (x.value == 0)).any())
