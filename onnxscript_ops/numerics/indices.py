"""Stops a run at an index that PyTorch rejects.

ONNX counts a negative index from the end, where most of PyTorch's operators raise.
"""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    checks,
    expand,
    flatten,
    reduce_max,
    reduce_min,
)
from onnxscript_ops.numerics.facts import is_non_negative, unexpanded

#: The cause of these checks. They are part of an operator, and no assumption about the model.
REQUIRED = "required by an operator"


def from_zero(index: Tensor, size: Dim) -> Tensor:
    """The index with negative entries moved out of range, for a Gather or a scatter.

    The kernel then stops the run. A check would give every model with an embedding a shape that
    depends on data, which compilers and quantizers do not take.
    """
    if is_non_negative(index):
        return index
    compact = unexpanded(index)
    compact = compact if compact.dtype == torch.int32 else compact.to(torch.int64)
    return expand(compact - (compact < 0).to(compact.dtype) * size, index.shape)


def within(index: Tensor, low: int, stop: Dim | None = None) -> Tensor:
    """The same index, checked for `low <= index < stop`. It is for one that no kernel looks up."""
    if 0 in index.shape:
        return index
    if index.value is not None and (stop is None or isinstance(stop, int)):
        if index.value.min() >= low and (stop is None or index.value.max() < stop):
            return index
    numbers = flatten(index).to(torch.int64)
    fails, text = reduce_min(numbers, keepdim=True) < low, f"{low} <= index"
    if stop is not None:
        fails = fails | (reduce_max(numbers, keepdim=True) > stop - 1)
        text = f"{text} < {checks.formula(stop)}"
    return provided(~fails, index, text)


def provided(condition: Tensor, x: Tensor, text: str) -> Tensor:
    """`x`, computed once the condition has been checked. Nothing else waits for that check."""
    earlier = checks.token()
    checks.check(condition, text, REQUIRED)
    if checks.token() is earlier:
        return x
    x = checks.behind_checks(x)
    checks.set_token(earlier)
    return x
