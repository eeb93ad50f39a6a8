"""Losses. Those that PyTorch itself spells with other operators are left to its decomposition."""

from __future__ import annotations

import torch

from onnxscript_ops.graph import (
    Dim,
    Scalar,
    Tensor,
    arange,
    constant,
    op,
    reduce_any,
    reduce_mean,
    reduce_sum,
    reshape,
    squeeze,
    take,
    take_along,
    unsqueeze,
    where,
)
from onnxscript_ops.numerics.elementary import log1p, maximum, minimum
from onnxscript_ops.numerics.indices import from_zero, within
from onnxscript_ops.numerics.ordering import cumsum
from onnxscript_ops.registry import WIDE, AsIs, Index, aten, call, implements

#: The values of `reduction`.
NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return reduce_mean(losses) if reduction == MEAN else reduce_sum(losses)


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


@implements(aten.mse_loss.default, compute=WIDE)
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = x - target
    return reduced(error * error, reduction)


@implements(aten.smooth_l1_loss.default, compute=WIDE)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    error = abs(x - target)
    return reduced(where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta), reduction)


@implements(aten.huber_loss.default, compute=WIDE)
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = abs(x - target)
    linear = delta * (error - 0.5 * delta)
    return reduced(where(error < delta, 0.5 * error * error, linear), reduction)


@implements(aten.soft_margin_loss.default, compute=WIDE)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced(log1p(op.Exp(-x * target)), reduction)


@implements(aten.binary_cross_entropy.default, compute=WIDE)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    floor = constant(-100, x.dtype)  # PyTorch's, which keeps a certain mistake finite
    target = reshape(target, x.shape) if target.ndim != x.ndim else target
    losses = (target - 1) * maximum(log1p(-x), floor) - target * maximum(op.Log(x), floor)
    return reduced(_weighted(losses, weight), reduction)


@implements(aten.binary_cross_entropy_with_logits.default, compute=WIDE)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    log_sigmoid = minimum(x, constant(0, x.dtype)) - log1p(op.Exp(-abs(x)))
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((pos_weight - 1) * target + 1)
    return reduced(_weighted((1 - target) * x - log_sigmoid, weight), reduction)


def _class_axis(scores: Tensor) -> int:
    return min(scores.ndim - 1, 1)


def _by_class(scores: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return scores
    trailing = [1] * (scores.ndim - _class_axis(scores) - 1)
    return scores * reshape(weight, [weight.numel, *trailing])


def _labelled_losses(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Dim
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's loss, whether it counts, and the total weight of those that do."""
    axis = _class_axis(log_probs)
    target = (target if axis else reshape(target, [])).to(torch.int64)
    counts = target != ignore_index
    label = from_zero(where(counts, target, 0), log_probs.shape[axis])
    losses = -squeeze(take_along(log_probs, unsqueeze(label, axis), axis), axis)
    if weight is None:
        total = reduce_sum(counts.to(torch.int64)).to(losses.dtype)
    else:
        share = take(reshape(weight, [weight.numel]), label, 0)
        losses, total = losses * share, reduce_sum(where(counts, share, 0))
    return where(counts, losses, 0), counts, total


def _averaged(losses: Tensor, total: Tensor | Dim, reduction: int) -> Tensor:
    return reduce_sum(losses) / total if reduction == MEAN else reduced(losses, reduction)


@implements(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, compute=WIDE)
def nll_loss_forward(
    x: Tensor, target: Index, weight: Tensor | None, reduction: int, ignore_index: Dim
) -> tuple[Tensor, Tensor]:
    losses, _, total = _labelled_losses(x, target, weight, ignore_index)
    unreduced = reduction == NONE and x.ndim > 1
    return _averaged(losses, total, reduction), constant(0, x.dtype) if unreduced else total


@implements(aten.nll_loss.default, aten.nll_loss2d.default, aten.nll_loss_nd.default, compute=WIDE)
def nll_loss(
    x: Tensor, target: Index, weight: Tensor | None, reduction: int, ignore_index: Dim
) -> Tensor:
    return nll_loss_forward(x, target, weight, reduction, ignore_index)[0]


@implements(aten.cross_entropy_loss.default, compute=WIDE)
def cross_entropy_loss(
    x: Tensor,
    target: AsIs,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Dim,
    label_smoothing: float,
) -> Tensor:
    axis = _class_axis(x)
    log_probs, classes = op.LogSoftmax(x, axis=axis), x.shape[axis]
    spread = label_smoothing / constant(classes, x.dtype)
    if target.is_float:  # a probability for each class
        target = target.to(x.dtype)
        if label_smoothing:
            target = target * (1 - label_smoothing) + spread
        return reduced(-reduce_sum(_by_class(log_probs * target, weight), axis), reduction)
    losses, counts, total = _labelled_losses(log_probs, target, weight, ignore_index)
    if label_smoothing:
        uniform = where(counts, -reduce_sum(_by_class(log_probs, weight), axis), 0)
        losses = losses * (1 - label_smoothing) + uniform * spread
    return _averaged(losses, total, reduction)


def _as_batch(x: Tensor) -> Tensor:
    return unsqueeze(x, *range(2 - x.ndim))


def _reduced_batch(losses: Tensor, x: Tensor, reduction: int) -> Tensor:
    return reduced(losses if x.ndim == 2 else reshape(losses, []), reduction)


@implements(aten.multi_margin_loss.default, compute=WIDE)
def multi_margin_loss(
    x: Tensor, target: Index, p: int, margin: Scalar, weight: Tensor | None, reduction: int
) -> Tensor:
    scores = _as_batch(x)
    samples, classes = scores.shape
    label = from_zero(reshape(target, [samples, 1]), classes)
    shortfall = margin - take_along(scores, label, 1) + scores
    terms = shortfall if p == 1 else shortfall * shortfall
    if weight is not None:
        terms = terms * take(reshape(weight, [classes]), label, 0)
    losses = reduce_sum(where((shortfall > 0) & (arange(classes) != label), terms, 0), 1) / classes
    if reduction == NONE and call().fake_result.ndim:
        return losses
    return _reduced_batch(losses, x, reduction)


@implements(aten.multilabel_margin_loss_forward.default, compute=WIDE)
def multilabel_margin_loss_forward(
    x: Tensor, target: Index, reduction: int
) -> tuple[Tensor, Tensor]:
    """A row of `target` lists classes, up to its first negative entry."""
    scores = _as_batch(x)
    classes = scores.shape[1]
    labels = within(reshape(target, scores.shape), -1, classes)
    listed = cumsum((labels < 0).to(torch.int64), 1) == 0
    is_target = reduce_any(unsqueeze(where(listed, labels, -1), 2) == arange(classes), 1)
    right = take_along(scores, where(listed, labels, 0), 1)
    shortfall = 1 - unsqueeze(right, 2) + unsqueeze(scores, 1)
    counts = unsqueeze(listed, 2) & unsqueeze(~is_target, 1) & (shortfall > 0)
    losses = reduce_sum(where(counts, shortfall, 0), [1, 2]) / classes
    return _reduced_batch(losses, x, reduction), reshape(is_target, target.shape)


@implements(aten.multilabel_margin_loss.default, compute=WIDE)
def multilabel_margin_loss(x: Tensor, target: Index, reduction: int) -> Tensor:
    return multilabel_margin_loss_forward(x, target, reduction)[0]
