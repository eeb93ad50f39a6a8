"""The parts of a call's arguments that are no tensors, as text by which two calls are compared."""

from __future__ import annotations

import argparse
import enum
import hashlib
import inspect
import sys
import types
from collections.abc import Mapping, Set

import numpy as np
import torch

from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.torch_compat import trees

_SELF_DESCRIBING = (int, float, str, enum.Enum, torch.dtype, types.NoneType)
_DEEPEST = 6


def of_objects(value: object, path: trees.Path = ()) -> dict[trees.Path, str]:
    """What the objects in a tree hold besides tensors, numbers and strings.

    The captured program does not know of these parts, though the model may have read them.
    """
    return _beyond(value, objects.opened(value), path)


def _beyond(value: object, opened: object, path: trees.Path) -> dict[trees.Path, str]:
    if (kept := trees.children(opened)) is None:
        return {}
    is_container = type(value) is type(opened)
    parts = trees.children(value) if is_container else _attributes(value)
    found = {} if is_container or parts or kept else {path: frozen(value)}
    for key, part in (parts or {}).items():
        found |= (
            _beyond(part, kept[key], (*path, key)) if key in kept else {(*path, key): frozen(part)}
        )
    return found


def frozen(value: object, depth: int = _DEEPEST) -> str:
    """Text that is equal for values that a model cannot tell apart.

    NaN equals NaN, and 1 differs from 1.0.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, _SELF_DESCRIBING):
        return repr(value)
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()[:16]
        return f"<array {value.dtype}{list(value.shape)} {digest}>"
    if inspect.isroutine(value) or inspect.isclass(value):
        line = getattr(getattr(value, "__code__", None), "co_firstlineno", "")
        return f"<{getattr(value, '__qualname__', type(value).__name__)}{line and f':{line}'}>"
    if depth == 0 or isinstance(value, torch.Tensor):
        return "..."
    if isinstance(value, list | tuple | Set):
        items = [frozen(item, depth - 1) for item in value]
        return f"[{', '.join(sorted(items) if isinstance(value, Set) else items)}]"
    if not (parts := _attributes(value)) and type(value).__eq__ is not object.__eq__:
        return repr(value)
    fields = (f"{key}={frozen(part, depth - 1)}" for key, part in parts.items())
    return f"{type(value).__name__}({', '.join(sorted(fields))})"


def _attributes(value: object) -> dict[object, object]:
    """An object's attributes. The standard library's objects, such as loggers, count as empty."""
    is_machinery = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_record = isinstance(value, Mapping | types.SimpleNamespace | argparse.Namespace)
    return {} if is_machinery and not is_record else objects.parts_of(value)
