"""The builder that is recording, and its settings."""

from __future__ import annotations

from typing import cast

from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.recorder import recorder


def current() -> Builder:
    return cast(Builder, recorder())


def opset() -> int:
    """The opset that is being written."""
    return current().opset


def assumes_finite() -> bool:
    """Whether the user vouches that there is no NaN, no infinity and no fully masked row."""
    return current().assume_finite
