"""Which of the running frames is the model's."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from types import FrameType
from typing import Any

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_EXPORT_FOLDER = os.path.join(TORCH_FOLDER, "export", "")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: The parts of PyTorch that are models' code rather than the tracer's.
_MODELS = tuple(
    os.path.join(TORCH_FOLDER, *part.split("/"))
    for part in """ao/nn/ distributions/ functional.py masked/ nn/ signal/
        _higher_order_ops/map.py _higher_order_ops/scan.py""".split()
)

_PLUMBING = (contextlib.__file__, functools.__file__)


@functools.cache
def is_model_code(file: str, outside_torch: bool = False) -> bool:
    if file.startswith(TORCH_FOLDER):
        return not outside_torch and file.startswith(_MODELS)
    in_numpy = f"{os.sep}numpy{os.sep}" in file
    return not (
        in_numpy or file in _PLUMBING or file.startswith((_OUR_FOLDER, "<frozen", "<eval_with_key"))
    )


def deciding_frame(outside_torch: bool = False) -> FrameType:
    """The innermost frame of the model, which may be in `torch.nn` unless `outside_torch`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and not is_model_code(frame.f_code.co_filename, outside_torch):
        frame = frame.f_back
    return frame


def model_frames() -> list[FrameType]:
    """Those between here and `torch.export`, innermost first and without PyTorch's own."""
    found, frame = [], sys._getframe(1)
    while frame.f_back and not frame.f_code.co_filename.startswith(_EXPORT_FOLDER):
        found += [frame] * is_model_code(frame.f_code.co_filename, outside_torch=True)
        frame = frame.f_back
    return found


def is_in_assert() -> bool:
    """Whether `torch._assert` is asking."""
    frame: Any = sys._getframe(1)
    while frame.f_back and not is_model_code(frame.f_code.co_filename):
        if frame.f_code is torch._assert.__code__:
            return True
        frame = frame.f_back
    return False
