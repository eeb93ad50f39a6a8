"""Replaces a function for a while, under every name that it has been imported as."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as Handler


def _forwarding(*args: Any, **kwargs: Any) -> Any:
    replacement: Any = "the replacement"
    return replacement(*args, **kwargs)


@contextlib.contextmanager
def redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls of `function`, which is no closure, go to `replacement(original, *args, **kwargs)`."""
    code, attributes = function.__code__, function.__dict__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    target, template = functools.partial(replacement, original), _forwarding.__code__
    constants = tuple(target if x == "the replacement" else x for x in template.co_consts)
    function.__code__ = template.replace(co_consts=constants)
    function.__dict__ = {"__wrapped__": original, **attributes}  # for inspect.signature
    try:
        yield
    finally:
        function.__code__, function.__dict__ = code, attributes


def rerouted(reroute: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Reroute calls of PyTorch's functions.

    `reroute` maps `(function, args, kwargs)` to new ones.
    """
    override = Handler._override

    def overridden(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        new, args, kwargs = reroute(function, args, kwargs)
        if new is function:
            return override(handler, function, args, kwargs)
        return functools.partial(inside, handler, new), args, kwargs

    def inside(handler: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with handler:  # so that what it calls is served as the model's own calls are
            return function(*args, **kwargs)

    return mock.patch.object(Handler, "_override", overridden)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like `mock.patch.object`, but also for an attribute that is inherited or dynamic."""
    own = vars(owner).get(name, replaced)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if own is replaced else setattr(owner, name, own)


@contextlib.contextmanager
def class_attribute(kind: type, apparent: Callable[[Any], type]) -> Iterator[None]:
    """Make `x.__class__` give `apparent(x)`. Assigning `kind.__class__` would set the metaclass."""
    (attributes,) = gc.get_referents(vars(kind))
    attributes["__class__"] = property(apparent)
    kind.__doc__ = kind.__doc__  # any assignment makes Python forget what it has looked up
    try:
        yield
    finally:
        attributes.pop("__class__", None)
        kind.__doc__ = kind.__doc__
