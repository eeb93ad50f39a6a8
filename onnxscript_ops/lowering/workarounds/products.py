"""Matrix products that a runtime's optimizer would break."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, flatten, op
from onnxscript_ops.lowering.legalization import kernel, workaround


@workaround("MatMul", torch.float64)
def apart_from_transposes(a: Tensor, b: Tensor) -> Tensor:
    """MatMul of copies. Old optimizers fuse a Transpose into it, and then lack a float64 kernel."""
    return kernel("MatMul", _copied(a), _copied(b))


def _copied(x: Tensor) -> Tensor:
    """The same tensor, copied as a vector. The optimizer would look through Reshapes alone."""
    if x.ndim < 2:
        return x
    return op.Reshape(op.Concat(flatten(x), axis=0), list(x.shape), allowzero=1, shape=x.shape)


@workaround("MatMul")
def vector_as_column(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b[:, None])[..., 0] if b.has_shape and b.ndim == 1 else NotImplemented
