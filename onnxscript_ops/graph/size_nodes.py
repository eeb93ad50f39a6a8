"""The nodes that compute a Size. Each is recorded once, as a vector of one element."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.graph.recorder import Recorder
from onnxscript_ops.graph.size import Derived, Dim, Read, Size, non_negative, of
from onnxscript_ops.graph.tensor import Tensor


def scalar(builder: Recorder, size: Size) -> Tensor:
    result = builder.emit("Squeeze", _element(builder, size), shape=())
    result.entries = (size,)
    return result


def vector(builder: Recorder, items: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Numbers, Sizes and tensors of one element, in a row."""
    parts = []
    for dynamic, run in itertools.groupby(items, lambda item: isinstance(item, Size | Tensor)):
        if dynamic:
            parts += [_element(builder, item).to(dtype) for item in run]
        else:
            parts.append(builder.coerce(list(run), dtype))
    result = parts[0] if len(parts) == 1 else builder.emit("Concat", *parts, axis=0)
    if dtype == torch.int64 and all(isinstance(item, int | Size) for item in items):
        result.entries = tuple(items)
    return result


def _element(builder: Recorder, item: Dim | Tensor) -> Tensor:
    if isinstance(item, int):
        return builder.coerce([item], torch.int64)
    if isinstance(item, Tensor):
        return item if item.shape == (1,) else builder.emit("Reshape", item, [1], shape=(1,))
    if item not in builder.memo:
        builder.memo[item] = _polynomial(builder, item)
    return builder.memo[item]


def _polynomial(builder: Recorder, size: Size) -> Tensor:
    *others, (atoms, factor) = size.terms.items()
    if others:
        last = Size({atoms: factor}) if atoms else factor
        return _element(builder, size - last) + _element(builder, last)
    if factor != 1:
        return _element(builder, Size({atoms: 1})) * _element(builder, factor)
    if len(atoms) > 1:
        return functools.reduce(operator.mul, (_element(builder, of(atom)) for atom in atoms))
    return _read(builder, atoms[0]) if isinstance(atoms[0], Read) else _derive(builder, atoms[0])


def _read(builder: Recorder, atom: Read) -> Tensor:
    if atom.axis is None:
        return _element(builder, atom.source.to(torch.int64))
    if builder.opset >= 15:
        return builder.emit("Shape", atom.source, start=atom.axis, end=atom.axis + 1, shape=(1,))
    return builder.emit("Gather", builder.emit("Shape", atom.source), [atom.axis])


def _derive(builder: Recorder, atom: Derived) -> Tensor:
    left, right = _element(builder, atom.left), _element(builder, atom.right)
    if atom.function == "broadcast":
        return builder.emit("Where", left == 1, right, left)
    if atom.function != "floordiv":
        return builder.emit(atom.function.capitalize(), left, right)
    return left / right if non_negative(atom.left) and non_negative(atom.right) else left // right
