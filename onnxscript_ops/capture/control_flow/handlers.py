"""Which exceptions the model would catch, if the running line raised them."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

from onnxscript_ops.capture.control_flow import bytecode, sources
from onnxscript_ops.capture.control_flow.liveness import within
from onnxscript_ops.torch_compat import frames

_USUAL = (AssertionError, IndexError, RuntimeError, ValueError)
_Classes = tuple[type, ...]
#: The classes that are caught, by code and offset. A code object is slow to hash, so it is keyed by
#: its id while it lives.
_caught: dict[int, dict[int, _Classes]] = {}


def catches(*errors: type | None) -> bool:
    """Whether the model would catch one of these errors.

    The default is what the running line raises.
    """
    stack = (frame for frame in frames.model_frames() if frame.f_code.co_exceptiontable)
    if not (caught := tuple(kind for frame in stack for kind in _caught_at(frame))):
        return False
    kinds = [kind for kind in errors if kind] or _raised_at(frames.deciding_frame())
    return any(issubclass(kind, caught) for kind in kinds)


def _caught_at(frame: FrameType) -> _Classes:
    if (known := _caught.get(key := id(frame.f_code))) is None:
        known = _caught[key] = {}
        weakref.finalize(frame.f_code, _caught.pop, key)
    if frame.f_lasti not in known:
        known[frame.f_lasti] = tuple(_classes_caught(frame))
    return known[frame.f_lasti]


def _classes_caught(frame: FrameType) -> Iterator[type]:
    path = sources.path_in_function(frame)
    if not path and _has_except(frame.f_code):
        yield Exception
    for node, inner in itertools.pairwise(path):
        if isinstance(node, ast.Try | ast.TryStar) and inner in node.body:
            for handler in node.handlers:
                if not _always_raises(handler.body):
                    yield from _classes(handler.type, frame)
            if any(isinstance(x, ast.Return) for x in within(node.finalbody)):
                yield BaseException
        elif isinstance(node, ast.With) and inner in node.body:
            for item in node.items:
                yield from _suppressed(item.context_expr, frame)


def _always_raises(block: list[ast.stmt]) -> bool:
    """Whether a handler always ends by raising the same error again."""
    leaves = any(isinstance(x, ast.Return | ast.Continue | ast.Break) for x in within(block))
    return isinstance(block[-1], ast.Raise) and block[-1].exc is None and not leaves


def _classes(node: ast.expr | None, frame: FrameType) -> list[type]:
    value = BaseException if node is None else sources.value_of(node, frame)
    found = value if isinstance(value, tuple) else [value]
    return [kind if isinstance(kind, type) else Exception for kind in found]


def _manager(node: ast.expr, frame: FrameType) -> object:
    return sources.value_of(node.func if isinstance(node, ast.Call) else node, frame)


def _code_of(manager: object) -> CodeType | None:
    """The code that runs when the context manager is left."""
    function = getattr(manager, "__exit__", None) or getattr(manager, "__wrapped__", None)
    return getattr(function, "__code__", None)


def _suppressed(node: ast.expr, frame: FrameType) -> list[type]:
    if (manager := _manager(node, frame)) is contextlib.suppress and isinstance(node, ast.Call):
        return [kind for argument in node.args for kind in _classes(argument, frame)]
    if isinstance(manager, contextlib.suppress):
        return list(manager._exceptions)  # type: ignore[attr-defined]
    if (code := _code_of(manager)) is None or not frames.is_model_code(
        code.co_filename, outside_torch=True
    ):
        return []
    may_swallow = _may_return_true(code) if code.co_name == "__exit__" else _has_except(code)
    return [Exception] * may_swallow


@functools.lru_cache(256)
def _has_except(code: CodeType) -> bool:
    pairs = itertools.pairwise(step.opname for step in dis.get_instructions(code))
    return any(b == "CHECK_EXC_MATCH" or (a, b) == ("PUSH_EXC_INFO", "POP_TOP") for a, b in pairs)


def _may_return_true(code: CodeType) -> bool:
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        value = step if step.opname == "RETURN_CONST" else before
        if step.opname.startswith("RETURN_") and not ("CONST" in value.opname and not value.argval):
            return True
    return False


def _raised_at(frame: FrameType) -> Sequence[type]:
    """The classes of the errors that may be raised if the frame's guard fails."""
    position = bytecode.position(frame.f_code, frame.f_lasti)
    path = sources.path_to(frame.f_code.co_filename, position)
    statement = next((node for node in reversed(path) if isinstance(node, ast.stmt)), None)
    if isinstance(statement, ast.Assert):
        return [AssertionError]
    if not isinstance(statement, ast.If):
        return _USUAL
    raised = [x.exc for x in within([statement]) if isinstance(x, ast.Raise) and x.exc]
    kinds = [sources.value_of(getattr(node, "func", node), frame) for node in raised]
    return kinds if kinds and all(isinstance(kind, type) for kind in kinds) else _USUAL
