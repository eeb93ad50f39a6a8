"""The graphs of a folder: the steps, fitted to what onnxruntime-genai gives and expects."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from onnxscript_ops.generation import media, padding, steps
from onnxscript_ops.generation.checks import require
from onnxscript_ops.generation.packing import Packing
from onnxscript_ops.generation.scores import Scores
from onnxscript_ops.generation.settings import Settings


class Decoder(steps.Decoder):
    def __init__(self, model: Any, all_logits: bool, towers: Sequence[media.Tower]) -> None:
        super().__init__(model, all_logits)
        self.packing = Packing(self.layout)
        self.settings = Settings(model, self.vocabulary, all_logits)
        self.settings.refuse_what_is_lost(self.packing.has_state)
        self.scores = Scores(self.settings)
        self.placeholders = {tower.medium: tower.token for tower in towers}
        self.widths = [tower.width for tower in towers[:1]]
        #: Cleared if the model's own code mishandles padding.
        self.takes_padding = True

    def empty_past(self, batch: int) -> list[Tensor]:
        return self.packing.zeros(batch, 0)

    def arguments(self) -> dict[str, Any]:
        own = super().arguments()
        (ids, mask, past), (token_axes, mask_axes, _) = own["args"], own["dynamic_shapes"]
        placed = [steps.noise(self.model, *ids.shape, width) for width in self.widths]
        return {
            "args": (ids, mask, self.packing.example(past, steps.PAST), *placed),
            "dynamic_shapes": (
                token_axes,
                mask_axes,
                [slot.axes for slot in self.packing.slots],
                *[token_axes] * len(placed),
            ),
            "input_names": [
                *own["input_names"][:2],
                *self.packing.names("past_key_values"),
                *["inputs_embeds"] * len(placed),
            ],
            "output_names": ["logits", *self.packing.names("present")],
        }

    def forward(
        self, ids: Tensor, mask: Tensor, past: Sequence[Tensor], placed: Tensor | None = None
    ) -> list[Tensor]:
        is_token, total, count = self.new_part(ids, mask), mask.shape[1], ids.shape[1]
        seen = total - count
        amounts = padding.amounts(mask, is_token)
        if not self.takes_padding:
            amounts = require(amounts, (amounts == 0).all(), "no row is padded")
        ids = self.packing.in_step(ids, past, seen)
        ids, sources, places = padding.leftwards(ids, is_token, seen, self.settings)
        ids, sources, places = (x.reshape(mask.shape[0], count) for x in (ids, sources, places))
        mask = (torch.arange(total, device=ids.device) >= amounts).long()
        picks = places if self.all_logits else ids.new_full((ids.shape[0], 1), count - 1)
        with contextlib.ExitStack() as stack:
            if placed is not None:
                moved = placed.gather(1, sources[..., None].expand_as(placed))
                stack.enter_context(self._embedding_with(moved, ids))
            marks = media.marks(self, ids, self.placeholders)
            logits, *own = self.decode(ids, mask, self.packing.unpacked(past), picks, **marks)
        last = sources[:, -1:] if self.all_logits else None
        return [self.scores(logits, seen, count, last), *self.packing.packed(own, past, total)]

    def _embedding_with(self, features: Tensor, ids: Tensor) -> contextlib.ExitStack:
        """Has the model embed each placeholder as its features."""
        is_place = media.is_placeholder(ids, list(self.placeholders.values()))
        table, stack = self.model.get_input_embeddings(), contextlib.ExitStack()
        for hook in (  # a placeholder may lie outside the table
            table.register_forward_pre_hook(lambda _, x: x[0].masked_fill(is_place, 0)),
            table.register_forward_hook(lambda _, x, y: features.where(is_place[..., None], y)),
        ):
            stack.enter_context(hook)
        return stack


class CrossDecoder(steps.CrossDecoder):
    def __init__(self, encoder: steps.Encoder, all_logits: bool) -> None:
        super().__init__(encoder, all_logits)
        self.settings = Settings(self.model, encoder.vocabulary, all_logits)
        self.settings.refuse_what_is_lost(has_state=False)
        self.scores = Scores(self.settings)

    def forward(
        self, ids: Tensor, masks: Sequence[Tensor], past: Sequence[Tensor], cross: Sequence[Tensor]
    ) -> list[Tensor]:
        ids = padding.without_the_runtimes(ids, self.settings)
        logits, *present = super().forward(ids, masks, past, cross)
        count = ids.shape[1]
        last = ids.new_full((1, 1), count - 1) if self.all_logits else None
        return [self.scores(logits, past[0].shape[2], count, last), *present]


def of(
    model: PreTrainedModel, all_logits: bool, text_only: bool, example: Mapping[str, Tensor]
) -> dict[str, steps.Step]:
    """Each file of the folder, and what it computes. The last is the decoder."""
    if model.config.is_encoder_decoder:
        encoder = steps.Encoder(model)
        return {"encoder.onnx": encoder, "decoder.onnx": CrossDecoder(encoder, all_logits)}
    towers = [media.Tower(model, x, example) for x in ([] if text_only else media.taken_by(model))]
    found: dict[str, steps.Step] = {f"{tower.medium.part}.onnx": tower for tower in towers}
    if towers:
        found.setdefault("vision.onnx", media.Blind(model, towers[0].width))
        found["embedding.onnx"] = media.Placer(model, towers)
    return found | {"model.onnx": Decoder(model, all_logits, towers)}


def decoder_of(graphs: Mapping[str, steps.Step]) -> Decoder | CrossDecoder:
    return next(x for x in graphs.values() if isinstance(x, Decoder | CrossDecoder))
