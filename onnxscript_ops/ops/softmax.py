"""Softmax and its kin."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import Tensor, axis_of, op, reduce_all, reduce_sum, reshape, where
from onnxscript_ops.registry import RESULT, WIDE, Mask, aten, implements


def _along(op_type: str, x: Tensor, dim: int) -> Tensor:
    rows = x if x.ndim else reshape(x, [1])
    return reshape(getattr(op, op_type)(rows, axis=axis_of(dim, x.ndim)), x.shape)


@implements(aten.softmax.int, aten.special_softmax.default, aten._softmax.default, compute=RESULT)
def softmax(x: Tensor, dim: int, *, half_to_float: bool = False) -> Tensor:
    """`half_to_float`, like `dtype`, only chooses the result's type."""
    return _along("Softmax", x, dim)


@implements(
    aten.log_softmax.int,
    aten.special_log_softmax.default,
    aten._log_softmax.default,
    compute=RESULT,
)
def log_softmax(x: Tensor, dim: int, *, half_to_float: bool = False) -> Tensor:
    return _along("LogSoftmax", x, dim)


@implements(aten._safe_softmax.default, compute=RESULT)
def safe_softmax(x: Tensor, dim: int) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    return where(reduce_all(x == -torch.inf, dim, keepdim=True), 0, softmax(x, dim))


@implements(aten._masked_softmax.default, compute=RESULT)
def masked_softmax(x: Tensor, mask: Mask, dim: int | None, mask_type: int | None) -> Tensor:
    hidden = spread_mask(mask, mask_type) if x.ndim == 4 else mask
    return softmax(where(hidden, -torch.inf, x), -1 if dim is None else dim)


def spread_mask(mask: Tensor, mask_type: int | None) -> Tensor:
    """The mask, to broadcast against [batch, head, query, key].

    Type 1 is [batch, key]; the others broadcast already.
    """
    return mask[:, None, None, :] if mask_type == 1 and mask.ndim == 2 else mask


@implements(aten._softmax_backward_data.default, compute=WIDE)
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: object) -> Tensor:
    return output * (gradient - reduce_sum(gradient * output, dim, keepdim=True))


@implements(aten._log_softmax_backward_data.default, compute=WIDE)
def log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, input_dtype: object) -> Tensor:
    return gradient - op.Exp(output) * reduce_sum(gradient, dim, keepdim=True)
