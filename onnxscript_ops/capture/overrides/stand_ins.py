"""A symbol under `isinstance`, `str` and `hash`, as the number that it stands for."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import (
    Site,
    arithmetic,
    bytecode,
    functions,
    lists,
    sources,
    text,
)
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.tables import DynamicDict
from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.effects.snapshot import CACHED_FUNCTION
from onnxscript_ops.capture.overrides.arrays import Array
from onnxscript_ops.torch_compat import SYMBOLS, frames
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor
from onnxscript_ops.torch_compat.redirection import class_attribute, replaced

_HASH = "hash_for_the_model"


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with classes_of_numbers(), text_of_numbers(), hashes_of_sizes():
        yield


@patch("A symbol is no instance of int, float or bool.")
def classes_of_numbers() -> Iterator[None]:
    """Give each stand-in the `__class__` of what it stands for, which `isinstance` consults."""

    def apparent_class(x: object) -> type:
        if events.hooks.trace is None or (frame := frames.model_behind(sys._getframe(1))) is None:
            return type(x)
        if type(x) in SYMBOLS and "isinstance" in frame.f_code.co_names:  # PyTorch's C++ asks too
            arithmetic.check_type_is_known(x)
        return functions.python_type(x)

    containers = lists.DynamicList, lists.DynamicRange, lists.DynamicGenerator, DynamicDict
    kinds = *SYMBOLS, Array, *containers
    with contextlib.ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(class_attribute(kind, apparent_class))
        yield


@patch("A symbol in a string reads as its formula, and takes no format.")
def text_of_numbers() -> Iterator[None]:
    def spelling(plain: Callable[..., str], spell: Callable[..., str]) -> Callable[..., str]:
        def method(x: object, *spec: str) -> str:
            if not text.acts_for_the_model(sys._getframe(1)):
                return plain(x, *spec)
            if isinstance(x, torch.Tensor) and x.ndim:
                return plain(x, *spec)
            number: Any = x.item() if isinstance(x, torch.Tensor) else x
            is_symbol = isinstance(number, SYMBOLS)
            return spell(number.node.pytype(number) if is_symbol else number, *spec)

        return method

    with contextlib.ExitStack() as stack:
        for kind in (*SYMBOLS, FakeTensor):
            stack.enter_context(replaced(kind, "__format__", spelling(kind.__format__, format)))
        for kind in SYMBOLS:
            stack.enter_context(replaced(kind, "__repr__", spelling(kind.__repr__, repr)))
        yield


@patch("A dynamic size cannot be the key of a dict or of a cache.")
def hashes_of_sizes() -> Iterator[None]:
    plain = torch.SymInt.__hash__

    def hashed(size: torch.SymInt) -> int:
        if text.acts_for_the_model(sys._getframe(1)):
            frame = frames.deciding_frame(outside_torch=True)
            if _calls_a_cache(frame):
                vars(size)[_HASH] = id(size)  # the cache is missed, so its function runs
            else:
                Site.at(frame).give_up("a dynamic size is the key of a dict or a set")
                vars(size)[_HASH] = hash(int(size))
        return vars(size)[_HASH] if _HASH in vars(size) else plain(size)

    def hashed_tensor(x: torch.Tensor) -> int:
        if events.hooks.trace is not None and text.acts_for_the_model(sys._getframe(1)):
            current().aliases.refuse_id(x)
        return id(x)

    with (
        replaced(torch.SymInt, "__hash__", hashed),
        replaced(FakeTensor, "__hash__", hashed_tensor),
    ):
        yield


def _calls_a_cache(frame: FrameType) -> bool:
    position = bytecode.position(frame.f_code, frame.f_lasti)
    for node in sources.path_in_function(frame):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == position[1::2]:
            function = sources.value_of(node.func, frame)
            return type(getattr(function, "__func__", function)) is CACHED_FUNCTION
    return False
