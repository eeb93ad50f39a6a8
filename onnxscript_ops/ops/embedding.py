"""Embeddings, and bags of them."""

from __future__ import annotations

from onnxscript_ops import graph as g
from onnxscript_ops.graph import Dim, Numeric
from onnxscript_ops.registry import NATIVE, AsIs, aten, implements


@implements(aten.embedding.default, complex=NATIVE)
def embedding(weight: Numeric, indices: AsIs, padding_idx: Dim) -> Numeric:
    """`padding_idx` matters only to gradients."""
    return g.take(weight, indices, 0)
