"""What is raised when a checkpoint cannot be had, or its folder is not right."""

from __future__ import annotations

from onnxscript_ops.errors import ExportError
from onnxscript_ops.pretrained.summary import Summary


class CheckpointError(ExportError):
    """The checkpoint, a sample or an option cannot be used. One sentence."""


class MismatchError(ExportError):
    """A graph differs from PyTorch, so no file was written."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(f"{summary}\nNothing was written, since a graph differs from PyTorch.")
        self.summary = summary
