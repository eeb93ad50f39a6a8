"""Finds the form of a function or a method that a rewritten function calls."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import arithmetic, sequences
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.forms import FORMS, form_of
from onnxscript_ops.capture.control_flow.lists import DynamicList, DynamicRange
from onnxscript_ops.torch_adapter import SYMBOLS


def symbolic_form(site: Any, function: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if isinstance(owner, torch.Tensor) and name in _METHODS:
        form = functools.partial(_METHODS[name], site, owner)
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
        if (result := form(*args, **kwargs)) is NotImplemented:
            return function(*args, **kwargs)
        if isinstance(result, (*SYMBOLS, DynamicRange, DynamicList)):
            current().used.append(site)
        return result

    return call


@form_of(map)
def _mapped(site: Any, function: Any, *sequences: Any) -> Any:
    return map(symbolic_form(site, function), *sequences)


_METHODS: dict[Any, Any] = {
    "allclose": arithmetic.all_close,
    "equal": arithmetic.equal,
    "new_tensor": sequences.new_tensor,
    "split": sequences.split,
    "tolist": sequences.listed,
    "unbind": sequences.unbound,
}
