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

from onnxscript_ops.graph import Tensor, kernel, op
from onnxscript_ops.graph.context import current
from onnxscript_ops.targets.lowering import way_round

_DTYPES = (torch.float32, torch.float64)


def _scrambled(like: Tensor) -> Tensor:
    # By name, and not by count alone: under the stock exporter each operator has a new builder.
    name = current().origin.get("fx_node", "") + current().fresh_name("/")
    multiplier = 1 << 19 | zlib.crc32(name.encode()) % (1 << 19) | 1
    spread = kernel("RandomUniformLike", like, dtype=torch.float64, shape=like.shape) * multiplier
    fraction = spread - op.Floor(spread)
    if like.dtype == torch.float64:
        return fraction
    return op.Floor(fraction * 2**24).to(like.dtype) * 2.0**-24  # rounding could reach 1


@way_round("RandomUniformLike", *_DTYPES)
def independent_uniform(like: Tensor, **settings: Any) -> Tensor:
    return kernel("RandomUniformLike", like, **settings) if settings else _scrambled(like)


@way_round("RandomNormalLike", *_DTYPES)
def independent_normal(like: Tensor, **settings: Any) -> Tensor:
    """Box and Muller's transform."""
    if settings:
        return kernel("RandomNormalLike", like, **settings)
    return op.Sqrt(op.Log(1 - _scrambled(like)) * -2) * op.Cos(_scrambled(like) * math.tau)
