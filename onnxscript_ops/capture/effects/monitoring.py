"""From Python 3.12, the source of the events of `events.py`: `sys.monitoring`.

It leaves a debugger, a profiler and coverage as they are, and code that is none of our business is
reported only once.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from onnxscript_ops.capture.effects import calls
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import frames

Hook = Callable[[FrameType, str, Any], Any]
_api: Any = getattr(sys, "monitoring", None)
IS_AVAILABLE = _api is not None


class Hooks(threading.local):
    """The hooks of one thread, which are called as those of `sys.settrace` and `setprofile` are."""

    trace: Hook | None = None
    profile: Hook | None = None
    #: The hook that `trace` has returned for each function, by the id of its code.
    inside: dict[int, Hook | None]

    def __init__(self) -> None:
        self.inside = {}


ours = Hooks()
_lock = threading.Lock()
_listeners = 0
#: Each function's code, with the offsets of its reported instructions, by the code's id.
_stepped: dict[int, tuple[CodeType, Collection[int]]] = {}


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Switch the events on.

    They are global to the process, so they stay on while any thread listens.
    """
    global _listeners
    events, outer = _api.events, ours.inside
    with _lock:
        if _listeners == 0:
            _api.set_events(_tool(), events.PY_START | events.PY_RESUME | events.RAISE)
        _listeners += 1
    ours.inside = {}
    try:
        yield
    finally:
        ours.inside = outer
        with _lock:
            _listeners -= 1
            if _listeners == 0:
                _api.set_events(_tool(), 0)
                while _stepped:
                    _api.set_local_events(_tool(), _stepped.popitem()[1][0], 0)


def report_calls() -> None:
    """Switch call events on for good, since each switch makes Python instrument all code again."""
    with _lock:
        _api.set_events(_tool(), _api.get_events(_tool()) | _api.events.CALL)


def report_instructions(code: CodeType, offsets: Iterable[int]) -> None:
    if id(code) not in _stepped:
        _stepped[id(code)] = code, set(offsets)
        _api.set_local_events(_tool(), code, _api.events.INSTRUCTION)


@functools.cache
def _tool() -> int:
    """Our tool id.

    It is never freed, since a later owner would inherit the events that we disabled.
    """
    # Python sets 0, 1 and 2 aside for debuggers, coverage and profilers.
    if (tool := next((n for n in (4, 3, 5) if _api.get_tool(n) is None), None)) is None:
        raise ExportError("The model cannot be watched: other tools hold all of sys.monitoring.")
    _api.use_tool_id(tool, "onnxscript_ops")
    for event, callback in (
        (_api.events.PY_START, _on_start),
        (_api.events.PY_RESUME, _on_start),
        (_api.events.CALL, _on_call),
        (_api.events.INSTRUCTION, _on_instruction),
        (_api.events.RAISE, _on_raise),
    ):
        _api.register_callback(tool, event, callback)
    return tool


def _on_start(code: CodeType, offset: int) -> object:
    if not (frames.is_model_code(code.co_filename, True) or calls.acts(code)):
        return _api.DISABLE
    if ours.trace is not None:
        inside = ours.trace(sys._getframe(1), "call", None)
        ours.inside[id(code)] = inside
    if ours.profile is not None:
        ours.profile(sys._getframe(1), "call", None)
    return None


def _on_call(code: CodeType, offset: int, called: Any, first: object) -> object:
    if frames.owner_of(code.co_filename) in (frames.Owner.TORCH, frames.Owner.TRACER):
        return _api.DISABLE
    if ours.profile is not None:
        if type(called) is types.MethodDescriptorType and first is not _api.MISSING:
            with contextlib.suppress(TypeError):  # then the call itself raises
                called = called.__get__(first, type(first))
        if issubclass(type(called), types.BuiltinFunctionType):
            ours.profile(sys._getframe(1), "c_call", called)
    return None


def _on_instruction(code: CodeType, offset: int) -> object:
    if offset not in _stepped.get(id(code), (code, [offset]))[1]:
        return _api.DISABLE
    if ours.trace is not None and (hook := ours.inside.get(id(code))):
        hook(sys._getframe(1), "opcode", None)
    return None


def _on_raise(code: CodeType, offset: int, error: BaseException) -> None:
    if ours.trace is not None and (hook := ours.inside.get(id(code))):
        hook(sys._getframe(1), "exception", (type(error), error, error.__traceback__))
