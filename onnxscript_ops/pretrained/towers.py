"""A decoder that also takes pictures or sound, as the graphs that Transformers.js runs.

Transformers.js embeds the tokens, writes a tower's features over the placeholders' embeddings,
and gives the result to the decoder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import media
from onnxscript_ops.pretrained import decoders, inputs
from onnxscript_ops.pretrained.calling import first_call
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.inputs import Batch
from onnxscript_ops.pretrained.parts import Call, Part, varying_axes
from onnxscript_ops.pretrained.samples import Samples
from onnxscript_ops.verifier.errors import one_line

_NAMES = {media.IMAGE: "vision_encoder", media.AUDIO: "audio_encoder"}
_WAY_OUT = "\n  What to do: try --layout genai, or --task text-generation for text alone."
#: How many tokens of text stand before the placeholders of a prompt, and after them.
_BEFORE, _AFTER = 2, 5


class Embedding(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.table, self.training = cast(torch.nn.Embedding, model.get_input_embeddings()), False
        tokens = (getattr(model.config, f"{x.name}_token_id", None) for x in _NAMES)
        #: Placeholders that the table lacks. Their embeddings are never read.
        self.outside = [x for x in tokens if x is not None and x >= len(self.table.weight)]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        (ids,) = tensors
        for token in self.outside:
            ids = ids.masked_fill(ids == token, 0)
        return [self.table(ids)]


def parts(checkpoint: Checkpoint, samples: Samples) -> list[Part]:
    model, given = checkpoint.model, inputs.for_towers(checkpoint, samples, checkpoint.towers)
    texts, count = inputs.for_text(checkpoint, samples)
    decoders.require_trained(checkpoint, texts[0])
    embedding, embedded = Embedding(model), []

    def embed(ids: Tensor) -> Tensor:
        (found,) = first_call(embedding, [ids])
        embedded.append(Call({"input_ids": ids}, {"inputs_embeds": found}))
        return found.clone()

    decoder = first_call(decoders.Decoder, model, "inputs_embeds")
    calls, found = decoders.text_calls(checkpoint, decoder, texts, count, embed), []
    words = inputs.rows_of(texts[0])[0]["input_ids"][0]
    for medium, batches in given.items():
        with _explained():
            tower = first_call(media.Tower, model, medium, batches[0])
            found.append(_part(checkpoint, tower, batches))
            # The second batch has one picture or sound.
            (features,) = found[-1].calls[1].outputs.values()
            ids = _prompt(words, tower.token, len(features))
            text = embed(ids)
            text[ids == tower.token] = features
            made = decoders.in_pieces(decoder, text, torch.ones_like(ids))
            _hold_to_plain(tower, made, ids, batches[1])
        calls += made
    return [
        *found,
        Part("embed_tokens", embedding, {"input_ids": decoder.axes["inputs_embeds"]}, embedded),
        Part("decoder_model_merged", decoder, decoder.axes, calls, has_cache=True),
    ]


def _part(checkpoint: Checkpoint, tower: media.Tower, batches: list[Batch]) -> Part:
    # Transformers.js has another name for the features of an encoder like Whisper's.
    hearing = getattr(checkpoint.model.config, "audio_config", None)
    names = {"input_features": "audio_values"} if hasattr(hearing, "max_source_positions") else {}
    output, calls = f"{tower.medium.name}_features", []

    def run(batch: Batch) -> Batch:
        return {output: first_call(tower, [batch[name] for name in tower.example])[0]}

    checkpoint.trained(lambda: run(batches[0]))
    for batch in batches:
        if inputs.has_tiles(batch):  # Transformers.js gives their mask as booleans
            batch = batch | {"pixel_attention_mask": batch["pixel_attention_mask"].bool()}
        calls.append(Call({names.get(x, x): batch[x] for x in tower.example}, run(batch)))
    return Part(_NAMES[tower.medium], tower, varying_axes([x.inputs for x in calls]), calls)


def _prompt(words: Tensor, token: int, count: int) -> Tensor:
    words = words[torch.arange(_BEFORE + _AFTER) % len(words)]
    return torch.cat([words[:_BEFORE], words.new_full((count,), token), words[_BEFORE:]])[None]


def _hold_to_plain(tower: media.Tower, made: list[Call], ids: Tensor, batch: Batch) -> None:
    """Refuse a model that attends or counts positions by where the features are."""
    given = {name: batch[name] for name in tower.example}
    given |= media.marks(tower, ids, {tower.medium: tower.token})
    try:
        plain = first_call(tower.model, input_ids=ids, **given, use_cache=False).logits
    except Exception as error:
        reason = f"the model fails on a prompt with its features ({one_line(error)})."
        raise media.refusal(tower.model, tower.medium, reason) from error
    if detail := decoders.difference(torch.cat([x.outputs["logits"] for x in made], 1), plain):
        reason = f"its decoder needs more of a prompt than the embeddings ({detail})."
        raise media.refusal(tower.model, tower.medium, reason)


@contextlib.contextmanager
def explaining(part: Part) -> Iterator[None]:
    """If the export of a tower is refused in the block, say what can be exported instead."""
    if isinstance(part.module, media.Tower):
        with _explained(), part.module.explaining():
            yield
    else:
        yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ExportError as error:
        if not str(error).endswith(media.WAY_OUT):
            raise
        raise CheckpointError(str(error).removesuffix(media.WAY_OUT) + _WAY_OUT) from error
