"""What is passed on to the export of each graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict


class Options(TypedDict, total=False):
    target: str
    opset_version: int | None
    verbose: bool | None
    precision: str
    tolerance: float
    samples: Sequence[object]
