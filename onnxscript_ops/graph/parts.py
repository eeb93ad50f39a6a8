"""The two real parts of a complex tensor, for functions that treat each part alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from onnxscript_ops.graph.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

#: A Tensor or a Complex, in code that serves both.
Numeric: TypeAlias = Any


class Parts:
    """The base of `Complex`, whose arithmetic is built on functions that are `partwise`."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag


def partwise(function: F) -> F:
    """Let a function of one real tensor, given first, act on each part of a complex one."""

    @functools.wraps(function)
    def on_parts(x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, Parts):
            return type(x)(function(x.real, *args, **kwargs), function(x.imag, *args, **kwargs))
        return function(x, *args, **kwargs)

    return cast(F, on_parts)
