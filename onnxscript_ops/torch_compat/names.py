"""Finds the private names of PyTorch that our code uses and the installed release lacks.

They are read from our own source, so that there is no list to keep up to date.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def missing() -> list[str]:
    ours = [x for name, x in list(sys.modules.items()) if name.startswith("onnxscript_ops.")]
    return sorted(name for name in {n for x in ours for n in used_by(x)} if not _exists(name))


def used_by(module: ModuleType) -> Iterator[str]:
    """The names that a module imports from PyTorch, and the private attributes that it reads."""
    roots = {name: path for name, x in vars(module).items() if (path := _path_of(x))}
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    except OSError:  # the file is empty
        return
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and _is_torch(node.module):
            roots |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
            yield from (f"{node.module}.{x.name}" for x in node.names)
    for node in nodes:
        if isinstance(node, ast.Attribute) and (name := _dotted(node, roots)):
            if "._" in name or ".experimental." in name:
                yield name


def _is_torch(name: Any) -> bool:
    """Whether a module is PyTorch's. `torch.ops` is left out, since other libraries add to it."""
    return f"{name}.".startswith("torch.") and not name.startswith("torch.ops")


def _path_of(x: Any) -> str | None:
    if isinstance(x, ModuleType):
        return x.__name__ if _is_torch(x.__name__) else None
    is_class = isinstance(x, type) and _is_torch(x.__module__)
    return f"{x.__module__}.{x.__qualname__}" if is_class else None


def _dotted(node: ast.expr, roots: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value, roots)
        return f"{owner}.{node.attr}" if _is_torch(owner) else None
    return roots.get(node.id) if isinstance(node, ast.Name) else None


def _exists(name: str) -> bool:
    path, *parts = name.split(".")
    found: Any = sys.modules[path]
    try:
        for part in parts:
            path += f".{part}"
            is_module = path in sys.modules or not hasattr(found, part)
            found = importlib.import_module(path) if is_module else getattr(found, part)
    except ImportError:
        return False
    return True
