"""Rotary position embeddings, as language models spell them."""

from __future__ import annotations

from onnxscript_ops.graph import Tensor, composite, concat, constant, op


@composite("Rotary")
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x · cos + (-b, a) · sin, where (a, b) are the halves of x's last axis."""
    half = int(x.shape[-1]) // 2
    a, b = op.Split(x, [half, half], axis=x.ndim - 1, outputs=2)
    if sin.shape == x.shape:
        return x * cos + concat([-b, a], -1) * sin
    # The sign moves to the table, which is smaller, and which all layers share.
    signed = sin * constant([-1.0] * half + [1.0] * half, x.dtype)
    return x * cos + concat([b, a], -1) * signed
