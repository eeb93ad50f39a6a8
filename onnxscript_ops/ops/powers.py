"""Powers and roots."""

from __future__ import annotations

from onnxscript_ops.graph import Tensor, full_like, op
from onnxscript_ops.numerics import elementary, integers
from onnxscript_ops.ops.arithmetic import rounded_on_cpu
from onnxscript_ops.registry import WIDE, aten, call, implements

POWERS = (aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
FLOAT_POWERS = (
    aten.float_power.Tensor_Scalar,
    aten.float_power.Tensor_Tensor,
    aten.float_power.Scalar,
)


@implements(aten.sqrt.default, compute=WIDE)
def sqrt(x: Tensor) -> Tensor:
    return op.Sqrt(x)


@implements(aten.rsqrt.default, compute=WIDE)
def rsqrt(x: Tensor) -> Tensor:
    return op.Reciprocal(op.Sqrt(x))


@implements(aten.reciprocal.default, compute=WIDE)
def reciprocal(x: Tensor) -> Tensor:
    return op.Reciprocal(x)


@implements(aten.square.default, compute=WIDE)
def square(x: Tensor) -> Tensor:
    return elementary.square(x)


@implements(*POWERS, *FLOAT_POWERS, compute=WIDE)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    base, exponent = rounded_on_cpu(base), rounded_on_cpu(exponent)
    known = exponent.literal
    if known in (0, 1):
        return base if known else full_like(base, 1)
    if known == 2:
        return elementary.square(base)
    if not base.is_float:
        return integers.power(base, exponent)
    # PyTorch takes a root for these only if they are Python numbers. It shows at -inf and -0.0.
    if known in (0.5, -0.5) and isinstance(call().fake_arguments["exponent"], float):
        return sqrt(base) if known > 0 else rsqrt(base)
    if known in (-1, -2):
        return op.Reciprocal(integers.repeated_product(base, int(-known)))
    if known == 4:
        return integers.repeated_product(base, 4)
    return base**exponent  # a cube too: ONNX Runtime multiplies it out, and fuses it into GELU
