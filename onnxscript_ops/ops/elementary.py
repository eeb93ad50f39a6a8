"""Exponentials, logarithms, and circular and hyperbolic functions of real numbers."""

from __future__ import annotations

import math
from typing import Any

from onnxscript_ops.graph import Tensor, op
from onnxscript_ops.numerics import elementary
from onnxscript_ops.registry import WIDE, aten, implements


def _as_one_node(op_type: str, *overloads: Any) -> None:
    @implements(*overloads, compute=WIDE)
    def function(x: Tensor) -> Tensor:
        return getattr(op, op_type)(x)


for _name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _as_one_node(_name.capitalize(), getattr(aten, _name).default)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _as_one_node(
        f"A{_name}", getattr(aten, f"a{_name}").default, getattr(aten, f"arc{_name}").default
    )
_as_one_node("Erf", aten.erf.default, aten.special_erf.default)

implements(aten.expm1.default, aten.special_expm1.default, compute=WIDE)(elementary.expm1)
implements(aten.log1p.default, aten.special_log1p.default, compute=WIDE)(elementary.log1p)
implements(aten.atan2.default, aten.arctan2.default, compute=WIDE)(elementary.atan2)
implements(aten.hypot.default, compute=WIDE)(elementary.hypot)
implements(aten.logaddexp.default, compute=WIDE)(elementary.logaddexp)


@implements(aten.exp2.default, aten.special_exp2.default, compute=WIDE)
def exp2(x: Tensor) -> Tensor:
    return 2.0**x


@implements(aten.log2.default, compute=WIDE)
def log2(x: Tensor) -> Tensor:
    return elementary.logarithm(x, 2.0)


@implements(aten.log10.default, compute=WIDE)
def log10(x: Tensor) -> Tensor:
    return elementary.logarithm(x, 10.0)


@implements(aten.logaddexp2.default, compute=WIDE)
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return op.Max(a, b) + elementary.log1p(2.0 ** -elementary.distance(a, b)) / math.log(2)


@implements(aten.deg2rad.default, compute=WIDE)
def deg2rad(x: Tensor) -> Tensor:
    return x * (math.pi / 180)


@implements(aten.rad2deg.default, compute=WIDE)
def rad2deg(x: Tensor) -> Tensor:
    return x * (180 / math.pi)
