"""What `verify` and `compare` raise."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxscript_ops.verify.report import Report


class InputError(ValueError):
    """The check could not be made: a file, an input or an option is wrong. One sentence."""


class VerificationError(RuntimeError):
    """The exported model differs from PyTorch. `report` says where and why."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report


def one_line(error: BaseException) -> str:
    """Another library's message, fit to end a sentence of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:300].rstrip(". ")
