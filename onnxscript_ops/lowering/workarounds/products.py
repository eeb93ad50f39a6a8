"""Matrix products that a runtime's optimizer would break."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, flatten, op
from onnxscript_ops.lowering.legalization import kernel, workaround


@workaround("MatMul", torch.float64)
def apart_from_transposes(a: Tensor, b: Tensor) -> Tensor:
    """Old optimizers fuse Transpose and MatMul into an operator that has no float64 kernel."""
    return kernel("MatMul", _copied(a), _copied(b))


def _copied(x: Tensor) -> Tensor:
    """The same tensor, copied as a vector. The optimizer would look through Reshapes alone."""
    if x.ndim < 2:
        return x
    return op.Reshape(op.Concat(flatten(x), axis=0), list(x.shape), allowzero=1, shape=x.shape)
