"""A cache's tensors in the only form in which onnxruntime-genai carries them.

It knows pairs: a key with a value, and a convolutional state with a recurrent one. All states of a
kind have one shape and type. So a tensor may get a partner of zeros, a spare layer, or padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnxscript_ops.generation.caches import Layout, Slot
from onnxscript_ops.generation.checks import require, scalar

_RANKS = {"conv_state": 2, "recurrent_state": 3}
_PARTNERS = {"key": "value", "conv_state": "recurrent_state", "recurrent_state": "conv_state"}
_STAND_IN_KINDS = {"compressed": "key", "tail": "conv_state"}
_WITNESS_WIDTH = 8


class Packing:
    """A cache's tensors as the graph has them: the layout's own, then partners, then the witness.

    The witness is a layer of keys and values that notes some of the state after each call. The
    runtime reorders keys with its beams but leaves states where they are, and then the two differ.
    """

    def __init__(self, layout: Layout) -> None:
        self.own, self.device = layout.slots, layout.device
        spare = itertools.count(max(slot.layer for slot in self.own) + 1)
        placed = []
        for slot in self.own:
            kind = _STAND_IN_KINDS.get(slot.kind, slot.kind)
            layer = next(spare) if slot.entry or kind != slot.kind else slot.layer
            placed.append(Slot(layer, kind, slot.shape, slot.dtype))
        taken = {(slot.layer, slot.kind) for slot in placed}
        forms = {kind: _common_form(placed, kind) for kind in _RANKS}
        for slot in list(placed):
            if (partner := _PARTNERS.get(slot.kind)) and (slot.layer, partner) not in taken:
                placed.append(Slot(slot.layer, partner, slot.shape, slot.dtype))
        key_type = next((slot.dtype for slot in placed if slot.grows), torch.float32)
        self.slots = [
            Slot(x.layer, x.kind, *((x.shape, key_type) if x.grows else forms[x.kind]))
            for x in placed
        ]
        self._witnessed = [i for i, slot in enumerate(self.own) if not slot.grows][-2:]
        self.has_state = bool(self._witnessed)
        if self.has_state:
            layer, shape = next(spare), (1, 0, _WITNESS_WIDTH)
            self.slots += [Slot(layer, kind, shape, key_type) for kind in ("key", "value")]

    def names(self, prefix: str) -> list[str]:
        return [slot.name(prefix) for slot in self.slots]

    def zeros(self, batch: int, length: int) -> list[Tensor]:
        return [
            torch.zeros(slot.sizes(batch, length), dtype=slot.dtype, device=self.device)
            for slot in self.slots
        ]

    def unpacked(self, past: Sequence[Tensor]) -> list[Tensor]:
        return [_fitted(x, slot, own) for x, slot, own in zip(past, self.slots, self.own)]

    def packed(self, own: Sequence[Tensor], past: Sequence[Tensor], total: int) -> list[Tensor]:
        present = [_fitted(*each) for each in zip(own, self.own, self.slots)]
        for slot in self.slots[len(own) : -2 if self.has_state else None]:
            present.append(own[0].new_zeros(slot.sizes(own[0].shape[0], total), dtype=slot.dtype))
        for earlier, note in zip(past[-2:], self._notes(present)):
            # As GroupQueryAttention does, this keeps the length of a buffer.
            longer = F.pad(earlier, (0, 0, 0, torch.sym_max(total - earlier.shape[2], 0)))
            is_last = torch.arange(longer.shape[2], device=self.device) == total - 1
            present.append(torch.where(is_last[:, None], note, longer))
        return present

    def _notes(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the witness's key and value have for these states. None of it is zero."""
        notes = []
        for index in (self._witnessed * 2)[:2]:
            some = tensors[index].flatten(1)[:, : _WITNESS_WIDTH - 1].to(self.slots[-1].dtype)
            notes.append(F.pad(some, (0, _WITNESS_WIDTH - some.shape[1]), value=1)[:, None, None])
        return notes

    def in_step(self, ids: Tensor, past: Sequence[Tensor], seen: int) -> Tensor:
        """Gives `ids` back, and stops if the runtime has let the past slip."""
        keys = past[max(i for i, slot in enumerate(self.slots) if slot.kind == "key")]
        # It skips a chosen token if others are appended next. In its buffer that leaves zeros.
        is_exact = (scalar(seen) == 0) | (scalar(keys.shape[2]) == seen)
        condition = "the last generated token has been run: call get_logits before append_tokens"
        ids = require(ids, is_exact | _newest(keys, seen).any(), condition)
        if self.has_state:
            noted = [_newest(x, seen) for x in past[-2:]]
            same = [(x == y).all() for x, y in zip(noted, self._notes(past))]
            condition = "the recurrent state follows the tokens, as it does not among beams"
            ids = require(ids, same[0] & same[1], condition)
        return ids

    def example(self, own: Sequence[Tensor], length: int) -> list[Tensor]:
        return self.packed(own, self.zeros(own[0].shape[0], 0), length)


def _newest(past: Tensor, length: int) -> Tensor:
    """The last of the past's `length` tokens, or none if there are none."""
    return past[:, :, torch.sym_max(length - 1, 0) : length]


def _common_form(slots: list[Slot], kind: str) -> tuple[tuple[int, ...], torch.dtype]:
    forms = {(x.shape, x.dtype) for x in slots if x.kind == kind}
    if len(forms) == 1 and len(next(iter(forms))[0]) <= _RANKS[kind]:
        return next(iter(forms))
    longest = max((math.prod(shape) for shape, _ in forms), default=1)
    return (1,) * (_RANKS[kind] - 1) + (longest,), torch.float32


def _fitted(x: Tensor, source: Slot, target: Slot) -> Tensor:
    if source.shape != target.shape:
        missing = math.prod(target.shape) - math.prod(source.shape)
        x = F.pad(x.flatten(1), (0, missing)).unflatten(1, target.shape)
    return x.to(target.dtype)
