"""Activation functions.

ONNX's attributes are float32, so float64 is written out wherever a coefficient would be one.
"""

from __future__ import annotations

import math

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Scalar, Tensor, full, narrow, op, reshape, where
from onnxscript_ops.numerics.elementary import expm1, log1p
from onnxscript_ops.ops.selection import clamp
from onnxscript_ops.registry import RESULT, WIDE, aten, call, implements

# Klambauer et al., "Self-Normalizing Neural Networks" (2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _fit_attributes(x: Tensor, *coefficients: Scalar) -> bool:
    return x.dtype == torch.float32 and all(isinstance(c, int | float) for c in coefficients)


@implements(aten.relu.default, compute=RESULT)
def relu(x: Tensor) -> Tensor:
    return op.Relu(x)


@implements(aten.relu6.default, compute=RESULT)
def relu6(x: Tensor) -> Tensor:
    return op.Clip(x, 0, 6)


@implements(aten.hardtanh.default, compute=RESULT)
def hardtanh(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    return clamp(x, min_val, max_val)


@implements(aten.leaky_relu.default, compute=WIDE)
def leaky_relu(x: Tensor, negative_slope: Scalar) -> Tensor:
    if _fit_attributes(x, negative_slope):
        return op.LeakyRelu(x, alpha=negative_slope)
    return where(x > 0, x, x * negative_slope)


@implements(aten._prelu_kernel.default, compute=WIDE)
def prelu_broadcast(x: Tensor, weight: Tensor) -> Tensor:
    return op.PRelu(x, weight)


@implements(aten.prelu.default, compute=WIDE)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    per_channel = [weight.numel] + [1] * (x.ndim - 2) if x.ndim else []
    return op.PRelu(x, reshape(weight, per_channel), shape=x.shape)


@implements(aten.threshold.default, compute=WIDE)
def threshold(x: Tensor, threshold: Tensor, value: Tensor) -> Tensor:
    return where(x <= threshold, value, x)


@implements(aten.elu.default, compute=WIDE)
def elu(x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    if _fit_attributes(x, alpha, scale, input_scale) and input_scale == 1:
        return op.Elu(x, alpha=alpha) if scale == 1 else op.Selu(x, alpha=alpha, gamma=scale)
    return where(x > 0, x, expm1(x * input_scale) * alpha) * scale


@implements(aten.selu.default, compute=WIDE)
def selu(x: Tensor) -> Tensor:
    return elu(x, _SELU_ALPHA, _SELU_SCALE, 1)


@implements(aten.celu.default, compute=WIDE)
def celu(x: Tensor, alpha: Scalar) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@implements(aten.gelu.default, compute=WIDE)
def gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Refusal("approximate", f"{approximate!r} is unknown", "pass 'none' or 'tanh'")
    if x.dtype == torch.float64:  # the standard defines Gelu with float32 constants
        return x * 0.5 * (1 + _gelu_gate(x, approximate))
    return op.Gelu(x, approximate=approximate)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return op.Tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi))
    return op.Erf(x / math.sqrt(2))


@implements(aten.sigmoid.default, aten.special_expit.default, compute=WIDE)
def sigmoid(x: Tensor) -> Tensor:
    return op.Sigmoid(x)


@implements(aten.silu.default, compute=WIDE)
def silu(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return x / (1 + op.Exp(-x))
    # Runtimes fuse this. The kernel is coarse only where the product is below 3e-6.
    return x * op.Sigmoid(x, tolerant=True)


@implements(aten.glu.default, compute=WIDE)
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    value, gate = narrow(x, dim, 0, half), narrow(x, dim, half, half)
    return value / (1 + op.Exp(-gate))  # Sigmoid kernels flush small results to 0


@implements(aten.hardsigmoid.default, compute=WIDE)
def hardsigmoid(x: Tensor) -> Tensor:
    if _fit_attributes(x):
        return op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return op.Clip(x + 3, 0, 6) / 6


@implements(aten.hardswish.default, compute=WIDE)
def hardswish(x: Tensor) -> Tensor:
    return op.HardSwish(x) if _fit_attributes(x) else x * hardsigmoid(x)


@implements(aten.softplus.default, compute=WIDE)
def softplus(x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    scaled = x if beta.literal == 1 else x * beta
    smooth = op.Softplus(scaled) if beta.literal == 1 else op.Softplus(scaled) / beta
    if threshold.literal is not None and threshold.literal > -math.log(torch.finfo(x.dtype).eps):
        return smooth  # beyond such a threshold it rounds to x anyway
    return where(scaled > threshold, x, smooth)


@implements(aten.mish.default, compute=WIDE)
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) = n / (n + 2), where n = e (e + 2). It has rounded to 1 long before 30.
    e = op.Exp(op.Min(x, 30.0))
    n = e * (e + 2)
    return x * (n / (n + 2))


@implements(aten.log_sigmoid.default, compute=WIDE)
def log_sigmoid(x: Tensor) -> Tensor:
    return op.Min(x, 0.0) - log1p(op.Exp(-abs(x)))


@implements(aten.log_sigmoid_forward.default, compute=WIDE)
def log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    on_cpu = call().fake_result[1].device.type == "cpu"  # only there is the buffer filled
    return log_sigmoid(x), op.Exp(-abs(x)) if on_cpu else full([0], 0, x.dtype)


@implements(aten.hardshrink.default, compute=RESULT)
def hardshrink(x: Tensor, lambd: Tensor) -> Tensor:
    return where(abs(x) <= lambd, 0.0, x)


@implements(aten.softshrink.default, compute=WIDE)
def softshrink(x: Tensor, lambd: Tensor) -> Tensor:
    return x - op.Clip(x, -lambd, lambd)
