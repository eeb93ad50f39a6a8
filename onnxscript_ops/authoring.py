"""What a translation is written with, beside `implements` and `aten`.

A `Tensor` has `dtype`, `ndim`, `shape`, `to(dtype)` and indexing. Its `shape` holds an `int` for a
static axis and a `Size` for a dynamic one, and arithmetic takes both.
"""

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Complex,
    Size,
    Tensor,
    cond,
    constant,
    item,
    loop,
    op,
    size_max,
    size_min,
)
from onnxscript_ops.importer.foreign import Untyped, custom_node
from onnxscript_ops.registry import COMMON, NATIVE, ONLY, PARTWISE, RESULT, WIDE, AsIs, Index, Mask

__all__ = [
    "Tensor",
    "Complex",
    "Untyped",
    "Size",
    "op",
    "custom_node",
    "constant",
    "item",
    "size_min",
    "size_max",
    "cond",
    "loop",
    "Refusal",
    "RESULT",
    "WIDE",
    "COMMON",
    "PARTWISE",
    "NATIVE",
    "ONLY",
    "Index",
    "Mask",
    "AsIs",
]
