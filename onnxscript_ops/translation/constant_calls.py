"""Calls on constants alone are computed by PyTorch itself, which is exact by definition."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.graph import Complex, Size, Tensor, constant
from onnxscript_ops.graph.storage import LARGEST_NEW_CONSTANT
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.torch_compat import expression

#: Operators that are never folded: their results depend on memory, or they write to an argument.
_NEVER = ("empty", "as_strided", "resize", "batch_norm", "instance_norm")


def fold(op: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
    """The call's result as constants, or NotImplemented."""
    size = 0
    for x in leaves((args, kwargs)):
        for part in (x.real, x.imag) if isinstance(x, Complex) else (x,):
            if isinstance(part, Size | Tensor):
                if isinstance(part, Size) or part.value is None or part.weak:
                    return NotImplemented
                size += part.value.numel()
    if op.namespace != "aten" or op._schema.is_mutable or any(word in op.name() for word in _NEVER):
        return NotImplemented
    if torch.Tag.nondeterministic_seeded in op.tags:
        return NotImplemented
    for result in leaves(fake):
        count = expression(result.numel()) if isinstance(result, torch.Tensor) else None
        if not isinstance(count, int) or count > max(size, LARGEST_NEW_CONSTANT):
            return NotImplemented
    try:
        results = op(*map_leaves(_contents, args), **map_leaves(_contents, kwargs))
    except RuntimeError:  # strides differ from the original's, say: the translation does not care
        return NotImplemented
    if any(a.dtype != b.dtype or a.shape != b.shape for a, b in zip(leaves(results), leaves(fake))):
        return NotImplemented
    return map_leaves(lambda tensor: constant(tensor.resolve_neg().clone()), results)


def _contents(x: Any) -> Any:
    if isinstance(x, Complex):
        return torch.complex(_contents(x.real), _contents(x.imag))
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return x.value if isinstance(x, Tensor) else x
