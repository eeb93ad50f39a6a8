"""Conversions between a jagged tensor's rows, which offsets divide, and its padded form."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Tensor, arange, concat, flatten, full, op, take, where
from onnxscript_ops.registry import PARTWISE, Index, aten, implements


def _places(offsets: Sequence[Tensor], length: Dim) -> tuple[Tensor, Tensor]:
    """For each place of the padded form, its row among the values, and whether it has one."""
    if len(offsets) != 1:
        raise Refusal("offsets", "only one axis can be ragged")
    rows = offsets[0][:-1, None] + arange(length)
    return rows, rows < offsets[0][1:, None]


@implements(aten._jagged_to_padded_dense_forward.default)
def jagged_to_padded(
    values: Tensor, offsets: Sequence[Index], max_lengths: Sequence[Dim], padding_value: float
) -> Tensor:
    rows, is_real = _places(offsets, max_lengths[0])
    padding = full([1, *values.shape[1:]], padding_value, values.dtype)
    return take(concat([values, padding], 0), where(is_real, rows, -1), 0)


@implements(aten._padded_dense_to_jagged_forward.default, complex=PARTWISE)
def padded_to_jagged(dense: Tensor, offsets: Sequence[Index], total_L: Dim | None) -> Tensor:
    _, is_real = _places(offsets, dense.shape[1])
    chosen = op.NonZero(flatten(is_real).to(torch.int32))[0]
    return take(flatten(dense, 0, 1), chosen, 0)
