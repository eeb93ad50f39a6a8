"""`linear_cross_entropy` with options, which PyTorch runs as operators of its own."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Dim, Tensor, arange, full, op, reduce_sum, take, unsqueeze, where
from onnxscript_ops.ops.loss import MEAN, NONE, SUM, nll_loss_forward
from onnxscript_ops.registry import WIDE, AsIs, Index, implements, when_defined


def chunked_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Index,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    ignore_index: Dim,
    batch_chunk_size: AsIs,
    acc_policy: str,
    acc_dtype: AsIs,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    allow_retain_graph: bool = False,
    compute_input_grad: bool = False,
    compute_linear_weight_grad: bool = False,
    compute_linear_bias_grad: bool = False,
) -> Tensor | list[Tensor]:
    """The loss and, if it is reduced, its gradients. Chunks only save memory, and are not made."""
    if label_smoothing:
        raise Refusal("label_smoothing", "the chunked loss has none", "pass options=None")
    logits = input @ linear_weight.mT
    log_probs = op.LogSoftmax(logits if linear_bias is None else logits + linear_bias, axis=1)
    how = {"none": NONE, "mean": MEAN, "sum": SUM}[reduction]
    loss, total = nll_loss_forward(log_probs, target, weight, how, ignore_index)
    if how == NONE:
        return loss
    counts = unsqueeze(target != ignore_index, 1)
    label = where(counts, unsqueeze(target, 1), 0)
    slope = op.Exp(log_probs) - (arange(logits.shape[1]) == label).to(loss.dtype)
    slope = slope if weight is None else slope * take(weight, label, 0)
    slope = where(counts, slope / total if how == MEAN else slope, 0)
    return [
        loss,
        slope @ linear_weight if compute_input_grad else full([0, 0], 0, loss.dtype),
        slope.mT @ input if compute_linear_weight_grad else full([0, 0], 0, loss.dtype),
        reduce_sum(slope, 0) if compute_linear_bias_grad else full([0], 0, loss.dtype),
    ]


def _register(operator: Any) -> None:
    implements(operator.default, compute=WIDE)(chunked_loss)


# PyTorch defines them on their first use, which is too late for a table that is already built.
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("torch.nn.modules.linear_cross_entropy")
when_defined("torch_nn::_linear_cross_entropy_batch_chunked")(_register)
when_defined("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")(_register)
