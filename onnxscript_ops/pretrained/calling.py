"""Calls a checkpoint's model as it was loaded.

Some models change themselves: after a small picture, Swin no longer shifts its windows. A graph
keeps nothing, so it is the first call of a fresh model, and so is each call that it is held to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from onnxscript_ops.capture.effects import journal

P = ParamSpec("P")
Result = TypeVar("Result")


def first_call(function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
    """The result of a module, or of code that calls one. What the call writes is undone."""
    with journal.undone(function, args):
        return function(*args, **kwargs)
