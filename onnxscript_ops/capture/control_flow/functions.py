"""Finds the form of a function or a method that a rewritten function calls."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import operator
import sys
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops.capture.control_flow import (
    arithmetic,
    choices,
    lists,
    ordering,
    packing,
    sequences,
    speculation,
    tables,
    text,
)
from onnxscript_ops.capture.control_flow.conversion import current, is_converting
from onnxscript_ops.capture.control_flow.forms import FORMS, form_of
from onnxscript_ops.capture.control_flow.lists import DynamicList, DynamicRange
from onnxscript_ops.capture.effects import calls, contents
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.capture.tracer.pieces import Pieces
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import SYMBOLS, is_traced
from onnxscript_ops.torch_compat.frames import Owner

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site


def symbolic_form(site: Site, function: Callable[..., Any]) -> Any:
    if calls.is_message(function) or calls.writes_a_file(function):
        return functools.partial(_skipped, site, function)
    speculation.vet(function)
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if isinstance(owner, torch.Tensor) and name in _METHODS:
        form = functools.partial(_METHODS[name], site, owner)
    elif type(owner) is str and name in text.METHODS:
        form = functools.partial(text.METHODS[name], site, owner)
    elif type(owner) in tables.DICTS and name in ("get", "pop", "setdefault"):
        form = getattr(choices.Lookups(site, owner), name)
    elif isinstance(owner, list) and name == "sort":
        form = functools.partial(ordering.sort, site, owner)
    elif isinstance(owner, torch.SymFloat) and name == "is_integer":
        return lambda: owner == torch.sym_float(math.floor(owner))
    elif isinstance(owner, torch.Size) and name == "numel":
        return lambda: math.prod(owner)
    elif function is builtins.min or function is builtins.max:  # torch.export has its own
        form = functools.partial(arithmetic.extreme, site, function is builtins.min)
    elif id(function) in FORMS:
        form = functools.partial(FORMS[id(function)], site)
    else:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            inspect.signature(form).bind(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)
        args = args if function in (type, id) else tuple(map(lists.listed, args))
        if (result := form(*args, **kwargs)) is NotImplemented:
            return function(*args, **kwargs)
        if isinstance(result, (*SYMBOLS, DynamicRange, DynamicList)):
            current().used.append(site)
        return packing.as_planned(result) if type(result) is DynamicList else result

    return call


def _skipped(site: Site, function: object, *args: object, **kwargs: object) -> None:
    """Skip a message or a write to a file. The model's real run makes it, with real values."""
    stream = kwargs.get("file") if function is builtins.print else None
    if calls.writes_a_file(function) or stream not in (None, sys.stdout, sys.stderr):
        speculation.skip_write(site)
    elif function is warnings.warn and any(
        map(_heeds_warnings, current().snapshots[0].called.values())
    ):
        raise Unconvertible(speculation.doubted_site() or site, "the model heeds its own warnings")


def _heeds_warnings(code: types.CodeType) -> bool:
    filters = {"catch_warnings", "filterwarnings", "simplefilter"} & {*code.co_names}
    return bool(filters) and any(
        x in ("error", ("record",)) for x in code.co_consts if type(x) in (str, tuple)
    )


def python_type(x: object) -> type:
    """The class of what `x` stands for."""
    if isinstance(x, SYMBOLS):
        return regions.kind_of(x)
    if is_traced(x):
        if is_converting() and id(x) in (given := current().recording.real):
            return type(given[id(x)][1])
        return torch.nn.Parameter if isinstance(x, torch.nn.Parameter) else torch.Tensor
    if type(x) in (text.Text, Pieces):
        return type(x).__mro__[1]
    is_ours = contents.owner_of_module(type(x).__module__) is Owner.TRACER
    return getattr(x, "kind", type(x)) if is_ours else type(x)


@form_of(type)
def _type(site: Site, x: object) -> type:
    if isinstance(x, SYMBOLS):
        arithmetic.check_type_is_known(x)
    return python_type(x)


@form_of(id)
def _id(site: Site, x: object) -> int:
    current().aliases.refuse_id(x)
    return id(x)


@form_of(operator.is_)
def _is(site: Site, a: object, b: object) -> object:
    return site.identical(a, b)


form_of(operator.is_not)(lambda site, a, b: site.negation(site.identical(a, b)))


@form_of(map)
def _mapped(site: Site, function: Callable[..., Any], *sequences: Any) -> Any:
    return map(symbolic_form(site, function), *sequences)


_METHODS: dict[Any, Any] = {
    "allclose": arithmetic.all_close,
    "equal": arithmetic.equal,
    "new_tensor": sequences.new_tensor,
    "split": sequences.split,
    "tolist": sequences.listed,
    "unbind": sequences.unbound,
}
