"""Finds each row's padding, and moves it to the left, where `model.generate` expects it.

onnxruntime-genai pads on the right. The gap that this leaves between a prompt and its answer would
count towards a sliding window, and would pass through a recurrent state.
"""

from __future__ import annotations

import torch
from torch import Tensor

from onnxscript_ops.generation.checks import require, scalar
from onnxscript_ops.generation.settings import Settings


def leftwards(
    ids: Tensor, is_token: Tensor, seen: int, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Move padding to the left.

    Returns the moved ids, each new place's old one, and each old place's new one.
    """

    def several(ids: Tensor, is_token: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if settings.padding is not None:
            ids = _none_unmasked(ids, is_token, seen, settings)
        if not settings.allows_padding:
            condition = "no prompt is padded on the right under no_repeat_ngram_size"
            ids = require(ids, is_token[:, -1:].amin() > 0, condition)
        sources, places = _order(is_token)
        return ids.gather(1, sources), sources, places

    def one(ids: Tensor, is_token: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ids.clone(), ids * 0, ids * 0

    ids, sources, places = torch.cond(ids.shape[1] > 1, several, one, (ids, is_token, scalar(seen)))
    return without_the_runtimes(ids, settings), sources, places


def _order(is_token: Tensor) -> tuple[Tensor, Tensor]:
    batch, count = is_token.shape
    columns = torch.arange(count, device=is_token.device).expand(batch, count)
    so_far = is_token.cumsum(1)
    places = torch.where(is_token.bool(), so_far - so_far[:, -1:] + (count - 1), columns - so_far)
    return columns.scatter(1, places, columns), places


def amounts(mask: Tensor, is_token: Tensor) -> Tensor:
    """How much padding each row has. `is_token` is the part of the mask for this call's tokens."""
    tokens, new = (x.cumsum(1).amax(1, keepdim=True) for x in (mask, is_token))
    # The past has been laid out already, so later padding cannot move in front of it.
    holds = ((tokens - new) * (is_token.shape[1] - new)).amax() == 0
    condition = "no padding follows a row's past, and the mask ends with the new tokens"
    return require(mask.shape[1] - tokens, holds, condition)


def without_the_runtimes(ids: Tensor, settings: Settings) -> Tensor:
    """The ids with the runtime's own padding token replaced, since the model may lack it."""
    if 0 <= settings.runtimes_padding < settings.vocabulary:
        return ids
    return ids.masked_fill(ids == settings.runtimes_padding, settings.filler)


def _none_unmasked(ids: Tensor, is_token: Tensor, seen: Tensor, settings: Settings) -> Tensor:
    """Check that no padding is unmasked. The runtime masks only its own token, at a row's end."""
    token, runtimes = settings.padding, settings.runtimes_padding
    assert token is not None
    is_exempt = (scalar(ids.shape[0]) == 1) | (seen > 0)
    first = ids[:, :2] == token
    first = first if token == runtimes else first | (ids[:, :2] == runtimes)
    # One such token may begin every row, where it also begins or ends a text.
    is_shared = token in (settings["bos_token_id"], *settings.ends)
    looks_padded = _is_padding(first, is_shared, alike=True) & (is_token[:, :1].amin() > 0)
    if token != runtimes:
        last, is_declared = ids[:, -2:].flip(1) == token, settings["pad_token_id"] is not None
        looks_padded |= _is_padding(last, True, alike=is_declared) & (is_token.amin() > 0)
    condition = f"prompts are padded on the right, with token {runtimes}"
    return require(ids, ~looks_padded | is_exempt, condition)


def _is_padding(found: Tensor, may_have_one: bool, *, alike: bool) -> Tensor:
    """Whether the rows look padded.

    `found` marks the padding token at each row's end, and next to it.
    """
    # `any` would sum floats, which WebGPU fails to compare inside a branch.
    outer = found.long()[:, :1]
    if not may_have_one:
        return outer.amax() > 0
    has_two = found.long().amin(1).amax() > 0
    return has_two | (outer.amax() > outer.amin()) if alike else has_two
