"""Calls like those that generation makes, on which a narrow graph's error is measured.

A step's own example has random numbers for a past, which says nothing about real errors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import media, parts, steps
from onnxscript_ops.generation.steps import BATCH, PAST, SOURCE, TOKENS
from onnxscript_ops.precision.goal import Goal

Args: TypeAlias = tuple[object, ...]
#: A decoder's arguments for new tokens, the mask of all tokens so far, and a past.
_Bind: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], Args]
_Decoder: TypeAlias = parts.Decoder | parts.CrossDecoder

#: The length of the text that a model writes for itself, where it is given none.
_LENGTH = 24
_RANKS = {"input_ids": 2, "input_values": 2, "pixel_values": 4}


@torch.no_grad()
def options(
    graphs: Mapping[str, steps.Step], goal: Goal, samples: Iterable[object] | None
) -> dict[str, dict[str, object]]:
    """The options of `export` for each file that has weights. `samples` are prompts, or sources."""
    if isinstance(samples, Tensor | Mapping | str):
        raise ExportError(f"samples must be a list of prompts, not a {type(samples).__name__}.")
    decoder = parts.decoder_of(graphs)
    given = [_read(x, index, decoder.model) for index, x in enumerate(samples or ())]
    if isinstance(decoder, parts.Decoder):
        if goal.precision == "float16" and decoder.packing.has_state:
            raise ExportError(
                f"{type(decoder.model).__name__} cannot be narrowed to float16 for generation: its "
                "graph compares the recurrent state with a note of it, which rounding would change."
                "\n  What to do: pass precision='int8' or 'int4'."
            )
        towers = {file: x for file, x in graphs.items() if isinstance(x, media.Tower)}
        calls = {file: [tower.arguments()["args"]] for file, tower in towers.items()}
        calls["model.onnx"] = _of_decoder(decoder, given, list(towers.values()))
    else:
        assert isinstance(encoder := graphs["encoder.onnx"], steps.Encoder)
        calls = dict(zip(graphs, _of_both(encoder, decoder, given)))
    asked = {"precision": goal.precision, "tolerance": goal.tolerance}
    return {file: {"args": x[0], "samples": x[1:], **asked} for file, x in calls.items()}


def _read(sample: object, index: int, model: torch.nn.Module) -> tuple[Tensor, Tensor]:
    """A batch of the model's main input, and its mask."""
    name, mask = str(model.main_input_name), None
    if isinstance(sample, Mapping):
        mask = sample.get("attention_mask")
        sample = sample.get(name)
    elif isinstance(sample, tuple) and len(sample) == 1:
        (sample,) = sample
    rank = _RANKS.get(name, 3)
    is_text = name == "input_ids"
    try:
        x = torch.as_tensor(sample)
    except (TypeError, ValueError, RuntimeError):
        x = torch.empty(0)
    if not x.numel() or x.ndim not in (rank - 1, rank) or x.is_floating_point() == is_text:
        raise ExportError(
            f"samples[{index}] must be the model's `{name}`, or what its tokenizer or processor "
            "returns for one batch."
        )
    x = x.reshape(-1, *x.shape[1 - rank :]).to(next(model.parameters()).device)
    if not is_text:
        return x.to(next(model.parameters()).dtype), torch.ones(0)
    mask = torch.ones_like(x) if mask is None else torch.as_tensor(mask).reshape(x.shape)
    return x.long(), mask.to(x.device, torch.int64)


def _of_decoder(
    step: parts.Decoder, prompts: list[tuple[Tensor, Tensor]], towers: Sequence[media.Tower]
) -> list[Args]:
    def bind(ids: Tensor, mask: Tensor, past: Sequence[Tensor]) -> Args:
        placed = (ids.new_zeros(*ids.shape, n, dtype=step.model.dtype) for n in step.widths)
        return ids, mask, list(past), *placed

    for index, (ids, _) in enumerate(prompts):
        if any((ids == tower.token).any() for tower in towers):
            raise ExportError(
                f"samples[{index}] has the placeholder of an image or of audio. Give text alone "
                "there, and the images or audio as example_inputs."
            )
    if not prompts:
        ids = _written(step, bind, BATCH)
        prompts = [(ids, torch.ones_like(ids))]
    if not (step.takes_padding and step.settings.allows_padding):
        rows = [x[kept.bool()][None] for ids, mask in prompts for x, kept in zip(ids, mask)]
        prompts = [(x, torch.ones_like(x)) for x in rows]
    ids, mask = prompts[0]
    text = ids[mask.bool()]
    return [
        _example(step, bind, text),
        *(call for prompt in prompts for call in _calls(step, bind, *prompt)),
        *(_with_features(step, tower, text) for tower in towers),
    ]


def _with_features(step: parts.Decoder, tower: media.Tower, text: Tensor) -> Args:
    """A prompt that has the tower's example in it."""
    (features,), words = tower(list(tower.example.values())), _cycled(text, PAST + TOKENS)[0]
    ids = torch.cat([words[:PAST], words.new_full((tower.count,), tower.token), words[PAST:]])[None]
    placed = torch.nn.functional.pad(features, (0, 0, PAST, TOKENS))[None]
    return ids, torch.ones_like(ids), step.empty_past(1), placed


def _of_both(
    encoder: steps.Encoder, decoder: parts.CrossDecoder, sources: list[tuple[Tensor, Tensor]]
) -> list[list[Args]]:
    takes_text = encoder.takes_text
    if not sources:
        generator, (like, *_) = torch.Generator().manual_seed(0), encoder.example.values()
        if takes_text:
            words = encoder.model.get_input_embeddings().weight.shape[0]
            x = torch.randint(words // 2, (BATCH, _LENGTH), generator=generator).to(like)
        else:
            x = torch.randn(1, *like.shape[1:], generator=generator).to(like) / 2
        sources = [(x, torch.ones_like(x))]
    x, mask = sources[0]
    x = _cycled(x[mask.bool()], SOURCE) if takes_text else x[torch.arange(BATCH) % len(x)]
    encoding: list[Args] = []
    decoding: list[Args] = []
    for x, mask in [(x, torch.ones_like(x)), *sources]:  # noqa: B020
        masks = [mask] * takes_text
        encoding.append(([x, *masks],))
        bind = _attending_to(masks, encoder([x, *masks])[1:])
        ids = _written(decoder, bind, len(x))
        if decoding:
            decoding += _calls(decoder, bind, ids, torch.ones_like(ids))
        else:
            decoding.append(_example(decoder, bind, ids[0]))
    return [encoding, decoding]


def _attending_to(masks: list[Tensor], cross: list[Tensor]) -> _Bind:
    return lambda ids, _, past: (ids, masks, list(past), cross)


def _cycled(tokens: Tensor, length: int) -> Tensor:
    """A batch of the example's size, whose rows both start as the text does."""
    return tokens[torch.arange(length) % len(tokens)].repeat(BATCH, 1)


def _example(step: _Decoder, bind: _Bind, tokens: Tensor) -> Args:
    ids = _cycled(tokens, PAST + (TOKENS if getattr(step, "resumes", True) else 1))
    return _continuing(step, bind, ids, torch.ones_like(ids), PAST)


def _calls(step: _Decoder, bind: _Bind, ids: Tensor, mask: Tensor) -> Iterator[Args]:
    """The arguments of two calls: the whole prompt, and its last token after all the others."""
    yield bind(ids, mask, step.empty_past(len(ids)))
    if (length := int(mask.all(0).cumsum(0).argmax()) + 1) > 1 and mask[:, length - 2].all():
        yield _continuing(step, bind, ids[:, :length], mask[:, :length], length - 1)


def _continuing(step: _Decoder, bind: _Bind, ids: Tensor, mask: Tensor, seen: int) -> Args:
    _, *past = step(*bind(ids[:, :seen], mask[:, :seen], step.empty_past(len(ids))))
    return bind(ids[:, seen:].contiguous(), mask, [x.contiguous() for x in past])


def _written(step: _Decoder, bind: _Bind, batch: int) -> Tensor:
    """Text that is drawn from the model, the same each time."""
    settings, generator = step.model.generation_config, torch.Generator().manual_seed(0)
    starts = (getattr(settings, f"{x}_token_id", None) for x in ("decoder_start", "bos", "eos"))
    start = next((x for x in starts if isinstance(x, int)), int(step.settings.filler == 0))
    start %= step.model.get_input_embeddings().weight.shape[0]
    ids, past = torch.full((batch, 1), start).to(step.model.device), step.empty_past(batch)
    limit = getattr(step.model.config, "max_position_embeddings", None) or _LENGTH
    # In a prompt, the step would take these for padding or for features.
    special = torch.tensor([step.settings.filler, *getattr(step, "placeholders", {}).values()])
    while ids.shape[1] < min(_LENGTH, max(limit, PAST + TOKENS)):
        logits, *past = step(*bind(ids[:, -1:], torch.ones_like(ids), past))
        scores = logits[:, -1].float().cpu()
        is_special = torch.isin(torch.arange(scores.shape[1]), special)
        scores = scores.masked_fill(is_special, torch.finfo().min)
        drawn = scores.softmax(-1).multinomial(1, generator=generator)
        ids = torch.cat([ids, drawn.to(ids)], 1)
    return ids
