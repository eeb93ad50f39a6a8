"""Batches for a model, as its own processors make them of samples."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from onnxscript_ops.generation import media
from onnxscript_ops.pretrained import synthetic
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.samples import Samples, resampled

Batch = dict[str, Tensor]
Item = TypeVar("Item")
#: The first batch is the example. The others are to have other sizes.
_BATCH_SIZES = (2, 1, 3)
#: How many tiles of a picture those batches keep.
_TILES = (3, 2, 1)
#: PyTorch's results for every sample are kept, so there are limits.
_MOST_SAMPLES, _MOST_TOKENS, _MOST_SECONDS = 48, 256, 30
#: The most work to narrow on, in tokens times weights.
_MOST_WORK = 16_000_000_000
_INPUTS = {
    "texts": {"input_ids"},
    "images": {"pixel_values"},
    "sounds": {"input_values", "input_features"},
}
_MEDIA = {media.IMAGE: "images", media.AUDIO: "sounds"}


def kinds_taken(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.is_for_text:
        return ["texts"]
    return [kind for kind, names in _INPUTS.items() if names.intersection(checkpoint.accepted)]


def batches(checkpoint: Checkpoint, samples: Samples) -> list[Batch]:
    """The model's batches. One that generates gets only the inputs that precede its first token."""
    accepted, kinds = checkpoint.accepted, kinds_taken(checkpoint)
    refuse_untaken(checkpoint, samples, kinds)
    made = [_of_kind(checkpoint, samples, kind) for kind in kinds]
    if not made:
        raise CheckpointError(
            f"{checkpoint.architecture} takes `{checkpoint.model.main_input_name}`, which is not "
            "text, an image or sound: give onnxscript_ops.export an example of it."
        )
    joined = []
    for index in range(max(map(len, made))):
        batch = {name: x for each in made for name, x in each[index % len(each)].items()}
        rows = min(map(len, batch.values()))
        joined.append({name: batch[name][:rows] for name in accepted if name in batch})
    return joined


def refuse_untaken(checkpoint: Checkpoint, samples: Samples, taken: Sequence[str]) -> None:
    for kind in _INPUTS:
        if kind not in taken and getattr(samples, kind):
            raise CheckpointError(
                f"The samples have {kind}, and {checkpoint.architecture} takes none."
            )


def _of_kind(checkpoint: Checkpoint, samples: Samples, kind: str) -> list[Batch]:
    return {"texts": _texts, "images": _images, "sounds": _sounds}[kind](checkpoint, samples)


def for_towers(
    checkpoint: Checkpoint, samples: Samples, towers: Sequence[media.Medium]
) -> dict[media.Medium, list[Batch]]:
    """All that the processors give for those towers, unless the task leaves them out."""
    kinds = {} if checkpoint.is_for_text else {x: _MEDIA[x] for x in towers}
    refuse_untaken(checkpoint, samples, ["texts", *kinds.values()])
    made = {medium: _of_kind(checkpoint, samples, kind) for medium, kind in kinds.items()}
    return {x: list(map(_few_tiles, each, itertools.cycle(_TILES))) for x, each in made.items()}


def has_tiles(batch: Batch) -> bool:
    """Whether the processor has cut each picture into several, and made a mask for each."""
    return "pixel_attention_mask" in batch and batch["pixel_attention_mask"].ndim == 4


def _few_tiles(batch: Batch, count: int) -> Batch:
    """Keep the first tiles of each picture. A score would take minutes, and show no more."""
    if not has_tiles(batch):
        return batch
    return {name: x[:, :count].clone() for name, x in batch.items() if name.startswith("pixel_")}


def for_text(checkpoint: Checkpoint, samples: Samples) -> tuple[list[Batch], int]:
    """The batches and the `sample_count` for text alone, of a model that takes more."""
    checkpoint, samples = dataclasses.replace(checkpoint, is_for_text=True), Samples(samples.texts)
    made = batches(checkpoint, samples)
    return made, sample_count(checkpoint, samples, made)


def sample_count(checkpoint: Checkpoint, samples: Samples, made: list[Batch]) -> int:
    """How many of the first batches a graph is narrowed on. The search runs each many times, so of
    the built-in texts a large model takes only a few."""
    if samples.texts or kinds_taken(checkpoint) != ["texts"]:
        return len(made)
    tokens = itertools.accumulate(batch["input_ids"].numel() for batch in made)
    affordable = _MOST_WORK // checkpoint.model.num_parameters()
    return max(len(_BATCH_SIZES), sum(count <= affordable for count in tokens))


def rows_of(batch: Batch) -> list[Batch]:
    """The rows of the main input, each as a batch by itself and without padding."""
    if "input_ids" not in batch:
        name, rows = next(iter(batch.items()))
        return [{name: row[None]} for row in rows]
    masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    rows_of_ids = [ids[mask.bool()][None] for ids, mask in zip(batch["input_ids"], masks)]
    return [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows_of_ids]


def _grouped(checkpoint: Checkpoint, items: Sequence[Item]) -> list[list[Item]]:
    if len(items) > _MOST_SAMPLES:
        checkpoint.notes.append(f"{_MOST_SAMPLES} of the {len(items)} samples were used.")
        items = [items[i * len(items) // _MOST_SAMPLES] for i in range(_MOST_SAMPLES)]
    groups, supply = [], itertools.cycle(items)
    for size in itertools.cycle(_BATCH_SIZES):
        groups.append(list(itertools.islice(supply, size)))
        if sum(map(len, groups)) >= max(len(items), sum(_BATCH_SIZES)):
            break
    return groups


def _tensors(processed: Mapping[str, object]) -> Batch:
    found = {name: x for name, x in processed.items() if isinstance(x, Tensor)}
    # Transformers.js gives int64 and float32, where an extractor may give int32 or float64.
    return {name: x.float() if x.is_floating_point() else x.long() for name, x in found.items()}


def _without_processor(checkpoint: Checkpoint, what: str, given: Sequence[object]) -> None:
    if given:
        raise CheckpointError(f"{checkpoint.name} has no {what}, so it cannot take samples.")
    checkpoint.notes.append(f"The checkpoint has no {what}, so the folder has none.")


def _texts(checkpoint: Checkpoint, samples: Samples) -> list[Batch]:
    config = checkpoint.model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    # Some models count their positions from 2, and a decoder's short texts are lengthened.
    longest = min(max(positions - 8, 5), _MOST_TOKENS) if positions > 0 else _MOST_TOKENS
    if checkpoint.processors.tokenizer is None:
        _without_processor(checkpoint, "tokenizer", samples.texts)
        return _random_tokens(checkpoint, config, longest)
    tokenizer = copy.deepcopy(checkpoint.processors.tokenizer)  # a call changes what it saves
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    if checkpoint.generates and not checkpoint.is_encoder_decoder:
        tokenizer.padding_side = "left"
    longest = min(longest, tokenizer.model_max_length)

    def encoded(*texts: list[str], most: int = longest) -> Batch:
        options = {"padding": True, "truncation": True, "max_length": most, "return_tensors": "pt"}
        return _tensors(tokenizer(*texts, **options))

    groups = _grouped(checkpoint, samples.texts or synthetic.texts())
    made = [encoded(group) for group in groups]
    if "token_type_ids" in made[0]:  # only a pair gives them other values than 0
        made.insert(1, encoded(groups[0], groups[2][:2]))
    if len({batch["input_ids"].shape[1] for batch in made}) == 1:
        made.append(encoded(groups[0], most=max(made[0]["input_ids"].shape[1] - 1, 1)))
        made.append(encoded([f"{text} {text}" for text in groups[0]]))
    return made


def _random_tokens(checkpoint: Checkpoint, config: PreTrainedConfig, longest: int) -> list[Batch]:
    generator, made = torch.Generator().manual_seed(0), []
    for size, length in zip(_BATCH_SIZES, (9, 6, 21)):
        shape = size, min(length, longest)
        ids = torch.randint(3, config.vocab_size, shape, generator=generator)
        if (
            isinstance(end := getattr(config, "eos_token_id", None), int)
            and end < config.vocab_size
        ):
            ids = ids.masked_fill(ids == end, 0)
            ids[:, -1] = end  # some heads read the result there
        mask = torch.ones_like(ids)
        mask[1:, :2] = 0
        made.append({"input_ids": ids, "attention_mask": mask})
        if getattr(config, "type_vocab_size", 0) > 1:
            made[-1]["token_type_ids"] = (torch.arange(shape[1]) > 3).long().repeat(size, 1)
    return made


def _images(checkpoint: Checkpoint, samples: Samples) -> list[Batch]:
    processor = checkpoint.processors.images
    if processor is None:
        _without_processor(checkpoint, "image processor", samples.images)
        config = getattr(checkpoint.model.config, "vision_config", checkpoint.model.config)
        size = getattr(config, "image_size", None) or 224
        shape = (
            getattr(config, "num_channels", 3),
            *((size, size) if isinstance(size, int) else size),
        )
        generator = torch.Generator().manual_seed(0)
        return [{"pixel_values": torch.randn(n, *shape, generator=generator)} for n in _BATCH_SIZES]
    from PIL import Image

    def processed(images: list[Tensor]) -> Batch:
        # Not every processor pads, so the pictures of a batch take the size of its first.
        size = images[0].shape[1], images[0].shape[0]
        pictures = [Image.fromarray(image.numpy()).resize(size) for image in images]
        return _tensors(processor(pictures, return_tensors="pt"))

    return list(map(processed, _grouped(checkpoint, samples.images or synthetic.images())))


def _sounds(checkpoint: Checkpoint, samples: Samples) -> list[Batch]:
    extractor = checkpoint.processors.audio
    if extractor is None:
        if "input_values" not in checkpoint.accepted:
            raise CheckpointError(f"{checkpoint.name} lacks the processor that makes its features.")
        _without_processor(checkpoint, "audio processor", samples.sounds)
        groups = _grouped(checkpoint, synthetic.sounds(16000))
        return [{"input_values": torch.stack(group)} for group in groups]
    rate, extract = extractor.sampling_rate, cast(Callable[..., Batch], extractor)
    sounds = [resampled(x[: _MOST_SECONDS * own], own, rate) for x, own in samples.sounds]
    groups = _grouped(checkpoint, sounds or synthetic.sounds(rate))
    groups.append([groups[0][0][: len(groups[0][0]) * 3 // 4]])  # all may have one length

    def processed(group: list[Tensor], **options: bool) -> Batch:
        waves = [sound.numpy() for sound in group]
        return _tensors(extract(waves, sampling_rate=rate, return_tensors="pt", **options))

    # Asked to pad, an extractor that has a length of its own would no longer pad to that.
    made = [processed([x[: min(map(len, group))] for x in group]) for group in groups]
    if "attention_mask" in made[0] and made[0]["attention_mask"].all():
        made.append(processed([groups[0][0], groups[-1][0]], padding=True))
    return made
