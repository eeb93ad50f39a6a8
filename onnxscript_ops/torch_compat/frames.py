"""Which of the running frames is the model's."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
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

_OF_SYMBOLS = (torch.__file__, f"{os.sep}sym_node.py", f"tracer{os.sep}guards.py")
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib")})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TRACERS_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("sympy", "mpmath"))


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    #: An installed package, such as transformers.
    LIBRARY = enum.auto()
    #: The standard library, and NumPy.
    PYTHON = enum.auto()
    TORCH = enum.auto()
    #: Our own code, and code that the tracer generates or is built on.
    TRACER = enum.auto()


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(TORCH_FOLDER):
        return Owner.TORCH
    is_installed = file.startswith(_INSTALLED) or f"-packages{os.sep}" in file
    if file.startswith((_OUR_FOLDER, "<eval_with_key")):
        return Owner.TRACER
    if is_installed and any(name in file for name in _TRACERS_LIBRARIES):
        return Owner.TRACER
    if is_installed:
        return Owner.PYTHON if f"-packages{os.sep}numpy{os.sep}" in file else Owner.LIBRARY
    return Owner.PYTHON if file.startswith((_STANDARD_LIBRARY, "<frozen")) else Owner.USER


@functools.cache
def is_model_code(file: str, outside_torch: bool = False) -> bool:
    is_layer = not outside_torch and file.startswith(_MODELS)
    return is_layer or owner_of(file) in (Owner.USER, Owner.LIBRARY)


def model_behind(frame: FrameType | None) -> FrameType | None:
    """The frame if it is the model's, or the model's frame that called it through Python's own."""
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.PYTHON:
        frame = frame.f_back
    return frame if frame is not None and is_model_code(frame.f_code.co_filename, True) else None


def deciding_frame(outside_torch: bool = False) -> FrameType:
    """The innermost frame of the model, which may be in `torch.nn` unless `outside_torch`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and not is_model_code(frame.f_code.co_filename, outside_torch):
        frame = frame.f_back
    return frame


def deciding_line() -> tuple[str, int]:
    """The file and line at which the model's own code, outside PyTorch, now stands."""
    frame = deciding_frame(outside_torch=True)
    return frame.f_code.co_filename, frame.f_lineno


def model_frames() -> list[FrameType]:
    """The model's frames between here and `torch.export`, innermost first, without PyTorch's."""
    found, frame = [], sys._getframe(1)
    while frame.f_back and not frame.f_code.co_filename.startswith(_EXPORT_FOLDER):
        found += [frame] * is_model_code(frame.f_code.co_filename, outside_torch=True)
        frame = frame.f_back
    return found


def is_in_assert() -> bool:
    """Whether the running guard comes from `torch._assert`."""
    frame: Any = sys._getframe(1)
    while frame.f_back and not is_model_code(frame.f_code.co_filename):
        if frame.f_code is torch._assert.__code__:
            return True
        frame = frame.f_back
    return False


def is_asked_by_model() -> bool:
    """Whether the model's own Python wants a symbol's value, with no operator between them."""
    frame: Any = sys._getframe(1)
    while (file := frame.f_code.co_filename).endswith(_OF_SYMBOLS) and frame.f_back:
        frame = frame.f_back
    return is_model_code(file, outside_torch=True)


def is_called_by_model() -> bool:
    """Whether the model's own Python made the call that a `__torch_function__` is handling."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return is_model_code(frame.f_code.co_filename, outside_torch=True)


def is_importing(frame: FrameType | None) -> bool:
    """Whether the frame runs in an import, which happens once and is no part of the model."""
    while frame is not None and owner_of(frame.f_code.co_filename) is not Owner.TRACER:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
