"""What a translation is written with, beside `implements` and `aten`."""

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import (
    Complex,
    Dim,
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
from onnxscript_ops.graph.foreign import Untyped, custom_node
from onnxscript_ops.registry import COMMON, NATIVE, ONLY, PARTWISE, RESULT, WIDE, AsIs, Index, Mask

__all__ = [
    "Tensor",
    "Complex",
    "Untyped",
    "Size",
    "Dim",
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
