"""Inputs like the example, for calls whose writes would show in a later call on the example."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops.capture.inputs import Arguments
from onnxscript_ops.torch_compat import pytree

#: No history is made of inputs with more elements than this, unless the example has.
_LARGEST = 1 << 16


def histories(program: ExportedProgram, example: Arguments) -> Iterator[list[Arguments]]:
    """Three calls with other values, and then single calls that are longer on each dynamic axis."""
    leaves, structure = pytree.tree_flatten(example)
    fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    pairs = list(zip(leaves, fakes[len(fakes) - len(leaves) :]))
    yield [structure.unflatten([_varied(x, step) for x in leaves]) for step in (1, 2, 3)]
    for factor in (2, 16):
        shapes = [_grown(fake, x, factor) for x, fake in pairs]
        counts = [torch.Size(shape).numel() for shape in shapes if shape is not None]
        if counts and sum(counts) <= _LARGEST:
            longer = (x if shape is None else _tiled(x, shape) for x, shape in zip(leaves, shapes))
            yield [structure.unflatten([_varied(x, 1) for x in longer])]


def _is_dense(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_quantized


def _varied(x: Any, step: int) -> Any:
    """A tensor with other values.

    Integers and flags are only permuted, since they may be indices.
    """
    if not _is_dense(x):
        return x
    moved = x.detach().flatten().roll(step).reshape(x.shape)
    return moved * (0.5, 1.5, 0.75)[step - 1] + 0.125 * step if x.is_floating_point() else moved


def _grown(fake: Any, x: Any, factor: int) -> list[int] | None:
    if not _is_dense(x) or not x.numel() or all(type(n) is int for n in fake.shape):
        return None
    return [n if type(size) is int else n * factor for n, size in zip(x.shape, fake.shape)]


def _tiled(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x.repeat([n // own for n, own in zip(shape, x.shape)])
