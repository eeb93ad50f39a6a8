"""Random nodes whose streams are independent of one another.

ONNX Runtime gives each node a multiplicative congruential generator, seeded with the process's seed
plus the node's number in its own graph. So the streams of three neighbours obey a - 2b + c = 0
modulo 1, and a node in a branch can repeat one outside it. Multiplying a stream by a large number
of its own, modulo 1, keeps it uniform and undoes both.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch

from onnxscript_ops.graph import Tensor, constant, full, op, opset, reduce_sum
from onnxscript_ops.graph.context import current
from onnxscript_ops.lowering.legalization import kernel, workaround

_DTYPES = (torch.float32, torch.float64)
_LAST_WITH_KERNELS = 21
_COINS = 32


def _raw(like: Tensor) -> Tensor:
    """Uniform draws in float64.

    Where the Random operators have no kernels, Dropout tosses coins.
    """
    if opset() <= _LAST_WITH_KERNELS:
        return kernel("RandomUniformLike", like, dtype=torch.float64, shape=like.shape)
    tosses = full([*like.shape, _COINS], 1, torch.float32)
    coins = op.Dropout(tosses, 0.5, True, outputs=2, shape=tosses.shape)[1]
    coins.shape = tosses.shape
    # A run's first toss barely depends on its seed, so it counts least.
    places = constant([2.0 ** (bit - _COINS) for bit in range(_COINS)], torch.float64)
    return reduce_sum(coins.to(torch.float64) * places, -1)


def _scrambled(like: Tensor) -> Tensor:
    # By name, and not by count alone: under the stock exporter each operator has a new builder.
    name = current().origin.get("fx_node", "") + current().fresh_name("/")
    multiplier = 1 << 19 | zlib.crc32(name.encode()) % (1 << 19) | 1
    spread = _raw(like) * multiplier
    fraction = spread - op.Floor(spread)
    if like.dtype == torch.float64:
        return fraction
    return op.Floor(fraction * 2**24).to(like.dtype) * 2.0**-24  # rounding could reach 1


def _as_asked(op_type: str, like: Tensor, settings: dict[str, Any]) -> Any:
    """The random operator as it is, for a user's translation that sets a seed or a range."""
    return kernel(op_type, like, **settings) if opset() <= _LAST_WITH_KERNELS else NotImplemented


@workaround("RandomUniformLike", *_DTYPES)
def independent_uniform(like: Tensor, **settings: Any) -> Any:
    return _as_asked("RandomUniformLike", like, settings) if settings else _scrambled(like)


@workaround("RandomNormalLike", *_DTYPES)
def independent_normal(like: Tensor, **settings: Any) -> Any:
    """Normal draws from independent uniform ones, by Box and Muller's transform."""
    if settings:
        return _as_asked("RandomNormalLike", like, settings)
    return op.Sqrt(op.Log(1 - _scrambled(like)) * -2) * op.Cos(_scrambled(like) * math.tau)
