"""The calls that generation makes of a model, as modules of plain tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import recurrence, rotary
from onnxscript_ops.generation.caches import History, Layout
from onnxscript_ops.generation.checks import require, scalar

#: The example's sizes. They differ and exceed 1, so that the capture mistakes none for another.
BATCH, TOKENS, PAST, SOURCE = 2, 3, 4, 5
_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}
_SOURCE_AXES = {0: "batch_size", 1: "encoder_sequence_length"}
_PAST_AXES = {0: "batch_size", 2: "past_sequence_length"}
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_SAMPLES = 8000


def noise(model: PreTrainedModel, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.to(model.device, model.dtype)


def images(model: PreTrainedModel, config: PreTrainedConfig, count: int) -> Tensor:
    sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
    return noise(model, count, getattr(config, "num_channels", 3), *sides)


class Step(torch.nn.Module):
    layout: Layout

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.accepted = inspect.signature(model.forward).parameters

    def arguments(self) -> dict[str, Any]:
        """The arguments of `export` for this step: an example, its dynamic axes, and names."""
        raise NotImplementedError

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """A context round the step's export, in which it may add a way out to a refusal."""
        yield

    def call(self, cache: Cache | None, **inputs: Any) -> Any:
        inputs[next((x for x in _CACHE_NAMES if x in self.accepted), _CACHE_NAMES[-1])] = cache
        return self.model(**{"use_cache": True, **inputs}, return_dict=True)

    def own_cache(self, **inputs: Any) -> tuple[Any, Any]:
        """The result of a real call, and the cache that the model made in it."""
        with torch.no_grad():
            result = self.call(None, **inputs)
        return result, next((x for x in result.values() if isinstance(x, Cache)), None)

    def logits(self, cache: Cache | None, picks: Tensor | None, **inputs: Any) -> Tensor:
        """The model's logits.

        With `picks`, only those positions of each row pass through the head.
        """
        if picks is None:
            return self.call(cache, **inputs).logits
        chosen = []

        def choose(x: Tensor) -> Tensor:
            if x.ndim != 3:
                return x
            chosen.append(True)
            return x.gather(1, picks[:, :, None].expand(-1, -1, x.shape[2]))

        with contextlib.ExitStack() as stack:
            if (head := self.model.get_output_embeddings()) is not None:
                hook = head.register_forward_pre_hook(lambda _, x: (choose(x[0]), *x[1:]))
                stack.enter_context(hook)
            logits = self.call(cache, **inputs).logits
        return logits if chosen else choose(logits)

    def empty_past(self, batch: int) -> list[Tensor]:
        """What a decoder's first call takes."""
        return self.layout.example(batch, 0)

    def tokens(self, length: int) -> Tensor:
        ids = torch.arange(2, 2 + BATCH * length, device=self.model.device).reshape(BATCH, length)
        # A model of DNA may have fewer tokens than that.
        size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", None)
        return ids % size if size else ids


class Decoder(Step):
    """A decoder-only model. Sizes and positions come from the mask, which spans the past too."""

    def __init__(self, model: Any, all_logits: bool) -> None:
        super().__init__(model)
        self.all_logits, self.short_context = all_logits, rotary.short_context(model)
        self.rotary = rotary.modules(model)
        result, cache = self.own_cache(input_ids=self.tokens(TOKENS))
        self.layout = History(model.device) if cache is None else Layout(cache)
        self.for_any_length = recurrence.for_any_length(None if cache is None else model)
        self.vocabulary = result.logits.shape[-1]
        self.rotates_by_place, self.resumes = False, True
        with torch.no_grad():
            self.rotates_by_place = self._rotation_is_relative()
            self.resumes = self._reads_state_for_several_tokens()

    def _rotation_is_relative(self) -> bool:
        """Whether padded rows may take unpadded ones' angles, as the quickest kernel needs."""
        if not self.rotary or rotary.depends_on_length(self.model) or type(self.layout) is History:
            return False
        if self.model.dtype != torch.float32 or "position_ids" not in self.accepted:
            return False
        ids, mask = self.tokens(PAST + TOKENS), torch.ones_like(self.tokens(PAST + TOKENS))
        mask[0, :PAST] = 0
        own = self.decode(ids, mask, self.layout.example(BATCH, 0), None)[0][:, PAST:]
        with rotary.at(self.rotary, torch.arange(PAST + TOKENS, device=ids.device)[None]):
            try:
                moved = self.decode(ids, mask, self.layout.example(BATCH, 0), None)[0][:, PAST:]
            except RuntimeError:  # it also rotates other things than tokens
                return False
        return bool((moved - own).norm() <= 2e-5 * own.norm())

    def _reads_state_for_several_tokens(self) -> bool:
        """Whether a call with several tokens reads the recurrent state.

        Mamba's own scan does not.
        """
        slots = self.layout.slots
        if not any(slot.kind == "recurrent_state" for slot in slots):
            return True
        past = [
            x * (torch.nan if slot.kind == "recurrent_state" else 0)
            for slot, x in zip(slots, self.layout.example(BATCH, PAST))
        ]
        mask = torch.ones_like(self.tokens(PAST + TOKENS))
        return bool(self.decode(self.tokens(TOKENS), mask, past, None)[0].isnan().any())

    def arguments(self) -> dict[str, Any]:
        mask, past = torch.ones_like(self.tokens(PAST + TOKENS)), self.layout.example(BATCH, PAST)
        mask_axes = {0: "batch_size", 1: "total_sequence_length"}
        return {
            "args": (self.tokens(TOKENS), mask, past),
            "dynamic_shapes": (_TOKEN_AXES, mask_axes, [slot.axes for slot in self.layout.slots]),
            "input_names": ["input_ids", "attention_mask", *self.layout.names("past_key_values")],
            "output_names": ["logits", *self.layout.names("present")],
        }

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, past: Sequence[Tensor]
    ) -> list[Tensor]:
        is_token = self.new_part(input_ids, attention_mask)
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        picks = None if self.all_logits else (places * is_token).amax(1, keepdim=True)
        return self.decode(input_ids, attention_mask, past, picks)

    def new_part(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        """The columns of the mask that are for this call's tokens."""
        batch, count = input_ids.shape[:2]
        torch._check(mask.shape[0] == batch)
        return mask.narrow(1, mask.shape[1] - count, count)

    def decode(
        self,
        ids: Tensor,
        mask: Tensor,
        past: Sequence[Tensor],
        picks: Tensor | None,
        **more: Tensor,
    ) -> list[Tensor]:
        """The logits and the present. Unless the past is a `History`, `ids` may be embeddings."""
        (batch, count), total = ids.shape[:2], mask.shape[1]
        seen = total - count
        for x in [x for slot, x in zip(self.layout.slots, past) if slot.grows][:1]:
            fits = scalar(seen).clamp(0, x.shape[2]) == seen
            ids = require(ids, fits, "the mask spans the past and the new tokens")
        name = "input_ids" if ids.ndim == 2 else "inputs_embeds"
        inputs = {name: self._within_limits(ids, seen), "attention_mask": mask, **more}
        if isinstance(self.layout, History):
            inputs["input_ids"] = self.layout.extended(past, inputs["input_ids"], seen)
            if "position_ids" in self.accepted:
                inputs["position_ids"] = (mask.cumsum(1) - 1) * mask
            new = (
                torch.arange(count, device=ids.device).expand(batch, -1) if picks is None else picks
            )
            logits = self.logits(None, new + seen, **inputs, use_cache=False)
            return [logits, *self.layout.holding(inputs["input_ids"])]
        positions = (mask.cumsum(1).narrow(1, seen, count) - 1) * mask.narrow(1, seen, count)
        if "position_ids" in self.accepted:
            inputs["position_ids"] = positions
        if not any(slot.grows for slot in self.layout.slots):  # nothing attends to the past
            inputs["attention_mask"] = mask.narrow(1, seen, count)
        cache = self.layout.cache(past, batch, seen)
        with self._rotating(positions, seen), self.for_any_length():
            return [self.logits(cache, picks, **inputs), *self.layout.tensors(cache)]

    def _within_limits(self, ids: Tensor, seen: int) -> Tensor:
        count = ids.shape[1]
        if not self.resumes:
            holds = (scalar(seen) == 0) | (scalar(count) == 1)
            ids = require(ids, holds, "tokens come one at a time once there is a recurrent state")
        if (short := self.short_context) is not None:
            is_past = (scalar(seen) == 0) | (scalar(seen) > short)
            condition = f"a text that began in the short context of {short} tokens stays in it"
            ids = require(ids, is_past | (scalar(seen + count) <= short), condition)
        return ids

    @contextlib.contextmanager
    def _rotating(self, positions: Tensor, seen: int) -> Iterator[None]:
        if self.rotates_by_place:
            places = torch.arange(seen, seen + positions.shape[1], device=positions.device)
            with rotary.at(self.rotary, places[None]):
                yield
        else:
            with rotary.without_memory(self.rotary, positions):
                yield


class Encoder(Step):
    """The encoder, and the keys and values that each layer of the decoder makes of its result."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.example = self._example()
        result, cache = self.own_cache(**self.example, decoder_input_ids=self.tokens(TOKENS))
        self.vocabulary = result.logits.shape[-1]
        self.hidden_shape = result.encoder_last_hidden_state.shape
        self.layout = Layout(getattr(cache, "cross_attention_cache", None))
        self.decoder_layout = Layout(cache.self_attention_cache)
        self.takes_text = "input_ids" in self.example
        self.has_any_length = self.takes_text or "input_values" in self.example

    def _example(self) -> dict[str, Tensor]:
        model, config = self.model, self.model.config
        if model.main_input_name == "input_ids":
            tokens = self.tokens(SOURCE)
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            return {"input_features": noise(model, BATCH, config.num_mel_bins, frames)}
        if model.main_input_name == "input_values":
            return {"input_values": noise(model, BATCH, _SAMPLES)}
        seeing = getattr(config, "encoder", config)
        if model.main_input_name == "pixel_values" and hasattr(seeing, "image_size"):
            return {"pixel_values": images(model, seeing, BATCH)}
        raise ExportError(
            "export_for_generation knows encoders of text, images, audio and log-mel frames, but "
            f"{type(model).__name__} takes `{model.main_input_name}`. Use export on its parts."
        )

    def arguments(self) -> dict[str, Any]:
        length = {1: _SOURCE_AXES[1] if self.takes_text else "samples"}
        axes = {0: "batch_size"} | (length if self.has_any_length else {})
        return {
            "args": (list(self.example.values()),),
            "dynamic_shapes": ([axes] * len(self.example),),
            "input_names": list(self.example),
            "output_names": ["encoder_hidden_states", *self.layout.names("cross")],
        }

    def forward(self, source: Sequence[Tensor]) -> list[Tensor]:
        """The encoder's result, and the decoder's keys and values for it."""
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = source[0].new_zeros(source[0].shape[0], 1, dtype=torch.int64)
        result = self.call(cache, **dict(zip(self.example, source)), decoder_input_ids=start)
        return [result.encoder_last_hidden_state, *self.layout.tensors(cache.cross_attention_cache)]


@dataclasses.dataclass
class _Encoded(BaseModelOutput):
    #: An encoder of raw audio hands on a mask of its frames.
    attention_mask: Tensor | None = None


class CrossDecoder(Step):
    """The decoder of an encoder-decoder. It sees the source only as keys and values."""

    def __init__(self, encoder: Encoder, all_logits: bool) -> None:
        super().__init__(encoder.model)
        self.all_logits, self.takes_text = all_logits, encoder.takes_text
        self.has_any_length = encoder.has_any_length
        self.layout, self.cross_layout = encoder.decoder_layout, encoder.layout
        _, self.source_length, self.hidden_size = encoder.hidden_shape
        with torch.no_grad():
            logits = CrossDecoder.forward(self, *self.arguments()["args"])[0]
        if logits.isnan().any():
            raise ExportError(
                f"The decoder of {type(self.model).__name__} reads the encoder's result, and not "
                "only its cache. Use export on the two parts."
            )

    def arguments(self) -> dict[str, Any]:
        past = self.layout.example(BATCH, PAST)
        cross = self.cross_layout.example(BATCH, self.source_length)
        masks = [torch.ones_like(self.tokens(SOURCE))] * self.takes_text
        cross_axes = {0: "batch_size"} | ({2: _SOURCE_AXES[1]} if self.has_any_length else {})
        return {
            "args": (self.tokens(TOKENS), masks, past, cross),
            "dynamic_shapes": (
                _TOKEN_AXES,
                [_SOURCE_AXES] * len(masks),
                [_PAST_AXES] * len(past),
                [cross_axes] * len(cross),
            ),
            "input_names": [
                "input_ids",
                *["encoder_attention_mask"] * len(masks),
                *self.layout.names("past_key_values"),
                *self.cross_layout.names("cross"),
            ],
            "output_names": ["logits", *self.layout.names("present")],
        }

    def forward(
        self,
        input_ids: Tensor,
        masks: Sequence[Tensor],
        past: Sequence[Tensor],
        cross: Sequence[Tensor],
    ) -> list[Tensor]:
        batch, count = input_ids.shape
        length = masks[0].shape[1] if masks else cross[0].shape[2]
        own = self.layout.cache(past, batch, past[0].shape[2])
        cache = EncoderDecoderCache(own, DynamicCache())
        cache.cross_attention_cache = self.cross_layout.cache(cross, batch, length)
        cache.is_updated = dict.fromkeys(range(len(cross) // 2), True)
        # Only its shape is read. If a model reads more, the NaN shows it.
        hidden = cross[0].new_full((batch, length, self.hidden_size), torch.nan)
        inputs = {"decoder_input_ids": input_ids, "encoder_outputs": _Encoded(hidden)}
        if masks:
            torch._check(masks[0].shape[0] == batch)
            inputs["attention_mask"] = masks[0]
        picks = None if self.all_logits else input_ids.new_full((batch, 1), count - 1)
        return [self.logits(cache, picks, **inputs), *self.layout.tensors(own)]
