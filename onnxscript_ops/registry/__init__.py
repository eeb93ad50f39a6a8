"""Which function translates which overload, and what is done around each call."""

from onnxscript_ops.registry.calls import call
from onnxscript_ops.registry.declarations import (
    COMMON,
    NATIVE,
    ONLY,
    PARTWISE,
    RESULT,
    WIDE,
    AsIs,
    Index,
    Mask,
    aten,
    if_present,
    implements,
    registered,
    when_defined,
)

__all__ = [
    "COMMON",
    "NATIVE",
    "ONLY",
    "PARTWISE",
    "RESULT",
    "WIDE",
    "AsIs",
    "Index",
    "Mask",
    "aten",
    "call",
    "if_present",
    "implements",
    "registered",
    "when_defined",
]
