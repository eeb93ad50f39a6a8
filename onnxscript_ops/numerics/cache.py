"""The past of a cache of keys or values."""

from __future__ import annotations

from onnxscript_ops.graph import Dim, Tensor, composite, op


def _shape(past: Tensor, batch: Dim, length: Dim) -> list[Dim]:
    return [batch, past.shape[1], length, past.shape[3]]


@composite("Past", lambda past, **sizes: [(past.dtype, _shape(past, **sizes))])
def sized(past: Tensor, *, batch: Dim, length: Dim) -> Tensor:
    """The past, with sizes that are read elsewhere. The run stops if they are not its own.

    A kernel that extends the cache in place takes the operand, which may be a longer buffer.
    """
    return op.Reshape(past, _shape(past, batch, length), allowzero=1)
