"""The connectionist temporal classification loss, by the forward pass of Graves et al. (2006)."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Dim,
    Tensor,
    arange,
    constant,
    expand,
    flatten,
    item,
    loop,
    narrow,
    op,
    pad,
    reduce_max,
    reshape,
    take,
    take_along,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.elementary import logaddexp
from onnxscript_ops.numerics.indices import from_zero, within
from onnxscript_ops.numerics.ordering import cumsum
from onnxscript_ops.ops.loss import MEAN, reduced
from onnxscript_ops.registry import WIDE, AsIs, Index, aten, implements

_IMPOSSIBLE = -torch.inf


def _column(lengths: Tensor | list[Dim]) -> Tensor:
    return unsqueeze(flatten(constant(lengths, torch.int64)), 1)


def _states(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Each sample's labels, with a blank before, between and after them, and blanks as padding."""
    longest = item(reduce_max(lengths)) if lengths.value is None else int(lengths.value.max())
    state = arange(2 * longest + 1)
    if targets.ndim == 1:  # one after another
        starts = cumsum(lengths, 0) - lengths
    else:
        starts = unsqueeze(arange(targets.shape[0]), 1) * targets.shape[1]
    is_label = (state % 2 == 1) & (state / 2 < lengths)
    labels = pad(flatten(targets.to(torch.int64)), {0: (1, 0)}, blank)
    return take(labels, where(is_label, 1 + starts + state / 2, 0), 0)


def _shifted(x: Tensor, by: int, value: float) -> Tensor:
    return narrow(pad(x, {1: (by, 0)}, value), 1, 0, x.shape[1])


def _log_likelihoods(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """Each sample's log-likelihood.

    Alpha is the log-probability of each state, given the frames so far.
    """
    states = from_zero(_states(targets, lengths, blank), log_probs.shape[2])
    may_skip = states != _shifted(states, 2, blank)

    def advanced(time: Tensor, alpha: Tensor) -> list[Tensor]:
        skipping = where(may_skip, _shifted(alpha, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arriving = logaddexp(logaddexp(alpha, _shifted(alpha, 1, _IMPOSSIBLE)), skipping)
        return [where(time < frames, arriving + take_along(log_probs[time], states, 1), alpha)]

    start = where(arange(states.shape[1]) == 0, constant(0, log_probs.dtype), _IMPOSSIBLE)
    (alpha,) = loop(log_probs.shape[0], advanced, [expand(start, states.shape)])
    on_blank = take_along(alpha, 2 * lengths, 1)
    on_label = take_along(_shifted(alpha, 1, _IMPOSSIBLE), 2 * lengths, 1)
    return logaddexp(on_blank, on_label)


@implements(aten.ctc_loss.IntList, aten.ctc_loss.Tensor, compute=WIDE)
def ctc_loss(
    log_probs: Tensor,
    targets: Index,
    input_lengths: AsIs,
    target_lengths: AsIs,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    batch = log_probs if log_probs.ndim == 3 else unsqueeze(log_probs, 1)
    frames = within(_column(input_lengths), 0, batch.shape[0] + 1)
    lengths = within(_column(target_lengths), 0, targets.shape[-1] + 1)
    losses = -_log_likelihoods(batch, targets, frames, lengths, blank)
    if zero_infinity:
        losses = where(losses == torch.inf, 0, losses)
    if reduction == MEAN:
        losses = losses / op.Max(lengths, 1).to(losses.dtype)
    return reduced(reshape(losses, log_probs.shape[1:-1]), reduction)
