"""The events by which we watch the model's Python. On 3.11 they come from `sys.settrace`."""

from __future__ import annotations

import contextlib
import cProfile
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from onnxscript_ops.capture.effects import monitoring
from onnxscript_ops.capture.effects.monitoring import Hook

#: This thread's hooks. Both are None while the tracer does its own work.
hooks = monitoring.ours
_SETS_HOOKS = not monitoring.IS_AVAILABLE


@contextlib.contextmanager
def tracing(hook: Hook) -> Iterator[None]:
    """Send each call to `hook`, which returns the hook for that frame's errors and instructions."""
    outer = hooks.trace, hooks.profile
    with _as_trace_function(hook) if _SETS_HOOKS else monitoring.listening():
        hooks.trace, hooks.profile = hook, None
        try:
            yield
        finally:
            hooks.trace, hooks.profile = outer


@contextlib.contextmanager
def _as_trace_function(hook: Hook) -> Iterator[None]:
    """Install the hook with `sys.settrace`, setting a debugger's and a profiler's aside."""
    debugger, profiler = sys.gettrace(), sys.getprofile()
    sys.settrace(hook)
    try:
        yield
    finally:
        sys.settrace(debugger)
        if sys.getprofile() is not profiler:
            is_function = not isinstance(profiler, cProfile.Profile)
            sys.setprofile(profiler) if is_function else profiler.enable()  # type: ignore[union-attr]


def step(frame: FrameType, offsets: Iterable[int] | None) -> None:
    """Have at least these instructions of a frame reported. Call it as the frame starts."""
    if _SETS_HOOKS:
        frame.f_trace_lines, frame.f_trace_opcodes = False, offsets is not None
    elif offsets is not None:
        monitoring.report_instructions(frame.f_code, offsets)


def profile(hook: Hook | None) -> None:
    """Set the hook that also sees calls of C functions, and can stop them. It needs `tracing`."""
    if hooks.trace is not None and (hook or hooks.profile):
        hooks.profile = hook
        sys.setprofile(hook) if _SETS_HOOKS else monitoring.report_calls()


def rearm() -> None:
    """Install the hooks again, since Python 3.11 removes one that has raised."""
    if _SETS_HOOKS and hooks.profile is not None:
        sys.setprofile(hooks.profile)
    if _SETS_HOOKS and hooks.trace is not None:
        sys.settrace(hooks.trace)


class paused:
    """Suspends the hooks during the tracer's own work, which they would make twice as slow."""

    def __enter__(self) -> None:
        self._outside = hooks.trace, hooks.profile
        if _SETS_HOOKS and hooks.trace is not None:
            sys.settrace(None)
        if _SETS_HOOKS and hooks.profile is not None:
            sys.setprofile(None)
        hooks.trace = hooks.profile = None

    def __exit__(self, *error: object) -> None:
        hooks.trace, hooks.profile = self._outside
        rearm()
