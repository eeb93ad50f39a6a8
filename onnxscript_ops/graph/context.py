"""The graph that tensors and operators record into."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxscript_ops.graph.builder import Builder

active: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


def current() -> Builder:
    try:
        return active.get()
    except LookupError:
        raise RuntimeError("ONNX nodes can be recorded only inside a translation") from None


def opset() -> int:
    """The opset that is being written."""
    return current().opset


def assumes_finite() -> bool:
    """Whether the user vouches that there is no NaN, no infinity and no fully masked row."""
    return current().assume_finite
