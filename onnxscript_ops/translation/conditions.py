"""A condition as a Python expression, for the user to read."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.graph import checks, labels
from onnxscript_ops.registry import aten
from onnxscript_ops.torch_compat import HigherOrderOperator
from onnxscript_ops.translation.slots import Slot, values

_DEPTH = 7
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "floordiv": "//", "mod": "%",
    "pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "and_": "and", "or_": "or",
}  # fmt: skip
_OPPOSITES = {operator.eq: operator.ne, operator.lt: operator.ge, operator.le: operator.gt}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
#: Operators that are left out of a condition's text, since they change nothing that a reader cares
#: about.
_UNSEEN = "_local_scalar_dense alias detach item reshape sym_float to".split()
_NAMES = {
    "sym_max": "max",
    "sym_min": "min",
    "trunc": "int",
    "sym_int": "int",
    "_is_all_true": "all",
}


def describe(x: Any, depth: int = _DEPTH) -> str:
    if isinstance(x, list | tuple):
        return f"[{', '.join(describe(item, depth - 1) for item in x)}]"
    if not isinstance(x, Slot):
        return repr(x)
    value = x.read() if not isinstance(x.fake, torch.Tensor) else None
    if isinstance(value, int) or (
        isinstance(value, g.Size) and (not x.call or _is_on_inputs(value))
    ):
        return checks.formula(value)
    if not isinstance(x.call, tuple) or depth == 0:
        return x.call if isinstance(x.call, str) else "..."
    op, args = x.call
    if isinstance(op, HigherOrderOperator):
        return f"{op.name()}(...)"
    name = (getattr(op, "overloadpacket", None) or op).__name__
    if op is torch.sym_not and (inner := _size_comparison(args[0])) is not None:
        op, args = _OPPOSITES[inner[0]], inner[1]
        name = op.__name__
    if name in _UNSEEN or (name == "ne" and _is_flag(args[0]) and args[1] == 0):
        return describe(args[0], depth)
    is_arithmetic = not hasattr(op, "_schema")
    parts = [describe(arg, depth - (1 if is_arithmetic else 3) if depth > 3 else 0) for arg in args]
    if op is aten.sym_size.int:
        return f"{_enclosed(parts[0])}.shape[{parts[1]}]"
    if op is torch.sym_not:
        return f"not {_enclosed(parts[0])}"
    if name in _SIGNS and len(parts) == 2:
        is_plain = op in _OPPOSITES and not any(map(_is_flag, args))
        return f" {_SIGNS[name]} ".join(parts if is_plain else map(_enclosed, parts))
    return f"{_NAMES.get(name, name)}({', '.join(parts)})"


def identity(condition: Slot) -> tuple[Any, bool]:
    """A key that a condition shares with its opposite, and which of the two it is."""
    if isinstance(condition.call, tuple) and condition.call[0] is torch.sym_not:
        key, is_negated = identity(condition.call[1][0])
        return key, not is_negated
    if (comparison := _size_comparison(condition)) is None:
        return (identity, getattr(condition.read(), "ir", condition)), False
    op, (a, b) = comparison
    difference = (a.read() if isinstance(a, Slot) else a) - (b.read() if isinstance(b, Slot) else b)
    is_negated = op in (operator.ne, operator.ge, operator.gt)
    return (_OPPOSITES[op] if is_negated else op, difference), is_negated


def by_labels(condition: object) -> bool | None:
    """A condition's value, if the names and Dims of the inputs' axes settle it."""
    if not isinstance(condition, Slot):
        return bool(condition)
    if (comparison := _size_comparison(condition)) is not None:
        op, sides = comparison
        a, b = map(labels.as_labelled, values(sides))
        return op(a - b, 0) if isinstance(a - b, int) else None
    op, args = condition.call if isinstance(condition.call, tuple) else (None, ())
    if op is torch.sym_not:
        return None if (inner := by_labels(args[0])) is None else not inner
    if op in (operator.and_, operator.or_):
        parts, deciding = set(map(by_labels, args)), op is operator.or_
        return deciding if deciding in parts else None if None in parts else not deciding
    return None


def _size_comparison(x: Any) -> tuple[Any, Any] | None:
    if isinstance(x, Slot) and isinstance(x.call, tuple) and x.call[0] in _OPPOSITES:
        sides = (side.read() if isinstance(side, Slot) else side for side in x.call[1])
        if all(isinstance(side, int | g.Size) for side in sides):
            return x.call
    return None


def _is_flag(x: Any) -> bool:
    fake = getattr(x, "fake", None)
    return isinstance(fake, torch.SymBool) or getattr(fake, "dtype", None) == torch.bool


def _is_on_inputs(size: g.Dim, depth: int = _DEPTH) -> bool:
    atoms: Any = [atom for atoms in getattr(size, "terms", ()) for atom in atoms]
    return depth > 0 and all(
        atom.source.ir.producer() is None
        if hasattr(atom, "source")
        else _is_on_inputs(atom.left, depth - 1) and _is_on_inputs(atom.right, depth - 1)
        for atom in atoms
    )


def _enclosed(text: str) -> str:
    outermost = text
    while (shorter := re.sub(r"[(\[][^()\[\]]*[)\]]", "", outermost)) != outermost:
        outermost = shorter
    return f"({text})" if " " in outermost else text
