"""What is raised when a model, or one operator in it, cannot be exported faithfully."""

from __future__ import annotations

import dataclasses
import os
import sys
import warnings
from collections.abc import Sequence

import torch

WRITE_A_TRANSLATION = (
    "rewrite the call with other operators, or translate it with onnxscript_ops.implements"
)


class Refusal(Exception):
    """Raised by a translation that cannot give PyTorch's result for these arguments."""

    def __init__(self, argument: str, reason: str, way_out: str = WRITE_A_TRANSLATION) -> None:
        super().__init__(f"argument `{argument}`: {reason}" if argument else reason)
        self.way_out = way_out


class Unavailable(Refusal):
    """The opset or the target lacks an ONNX operator, and there is no exact workaround."""

    def __init__(self, reason: str) -> None:
        super().__init__("", reason, "use another dtype, or " + WRITE_A_TRANSLATION)


@dataclasses.dataclass
class Unsupported:
    """One operator that was refused for one reason, however often it is called."""

    op: str
    reason: str
    way_out: str
    source: str
    count: int = 1

    def __str__(self) -> str:
        calls = "1 call, at" if self.count == 1 else f"{self.count} calls, first at"
        return f"{self.op} ({calls} {self.source}): {self.reason}.\n    What to do: {self.way_out}."


class ExportError(torch.onnx.OnnxExporterError):
    """The export was refused. `unsupported` lists the operators that are the cause, if any."""

    def __init__(self, message: str, unsupported: Sequence[Unsupported] = ()) -> None:
        super().__init__("\n  ".join([message, *map(str, unsupported)]))
        self.unsupported = list(unsupported)

    @classmethod
    def listing(cls, unsupported: Sequence[Unsupported]) -> ExportError:
        count = len({entry.op for entry in unsupported})
        headline = f"{count} operator{'s' * (count > 1)} cannot be exported faithfully:"
        return cls(headline, unsupported)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the line that called into this package, however deep the stack is."""
    package, frame, level = os.path.dirname(__file__) + os.sep, sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
