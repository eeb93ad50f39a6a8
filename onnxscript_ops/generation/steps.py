"""The calls that generation makes of a model, as modules of plain tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation.caches import Layout

#: The example's sizes. They differ and exceed 1, so that the capture mistakes none for another.
BATCH, TOKENS, PAST, SOURCE = 2, 3, 4, 5
_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}
_SOURCE_AXES = {0: "batch_size", 1: "encoder_sequence_length"}
_PAST_AXES = {0: "batch_size", 2: "past_sequence_length"}


class Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.accepted = inspect.signature(model.forward).parameters

    def arguments(self) -> dict[str, Any]:
        """For `export`: an example, its dynamic axes, and names."""
        raise NotImplementedError

    def call(self, cache: Cache | None, **inputs: Any) -> Any:
        inputs["cache" if "cache" in self.accepted else "past_key_values"] = cache
        return self.model(**inputs, use_cache=True, return_dict=True)

    def own_cache(self, **inputs: Any) -> tuple[Any, Any]:
        """The result of a real call, and the cache that the model made in it."""
        with torch.no_grad():
            result = self.call(None, **inputs)
        return result, next((x for x in result.values() if isinstance(x, Cache)), None)

    def logits(self, cache: Cache, last: Tensor | None, **inputs: Any) -> Tensor:
        """With `last`, only that position of each row passes through the head."""
        if last is None:
            return self.call(cache, **inputs).logits
        chosen = []

        def choose(x: Tensor) -> Tensor:
            chosen.append(True)
            return x.gather(1, last[:, None, None].expand(-1, 1, x.shape[2]))

        with contextlib.ExitStack() as stack:
            if (head := self.model.get_output_embeddings()) is not None:
                hook = head.register_forward_pre_hook(lambda _, x: (choose(x[0]), *x[1:]))
                stack.enter_context(hook)
            logits = self.call(cache, **inputs).logits
        return logits if chosen else choose(logits)

    def tokens(self, length: int) -> Tensor:
        return torch.arange(2, 2 + BATCH * length, device=self.model.device).reshape(BATCH, length)


class Decoder(Step):
    """A decoder-only model. Sizes and positions come from the mask, which spans the past too."""

    def __init__(self, model: Any, all_logits: bool) -> None:
        super().__init__(model)
        self.all_logits = all_logits
        self.layout = Layout(self.own_cache(input_ids=self.tokens(TOKENS))[1])

    def arguments(self) -> dict[str, Any]:
        mask, past = torch.ones_like(self.tokens(PAST + TOKENS)), self.layout.example(BATCH, PAST)
        mask_axes = {0: "batch_size", 1: "total_sequence_length"}
        return {
            "args": (self.tokens(TOKENS), mask, past),
            "dynamic_shapes": (_TOKEN_AXES, mask_axes, [_PAST_AXES] * len(past)),
            "input_names": ["input_ids", "attention_mask", *self.layout.names("past_key_values")],
            "output_names": ["logits", *self.layout.names("present")],
        }

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, past: Sequence[Tensor]
    ) -> list[Tensor]:
        batch, count = input_ids.shape
        seen = attention_mask.shape[1] - count
        torch._check(attention_mask.shape[0] == batch)
        torch._check(seen >= 0)
        torch._check(past[0].shape[2] >= seen)
        cache = self.layout.cache(past, batch, seen)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        is_token = attention_mask.narrow(1, seen, count)
        if "position_ids" in self.accepted:
            inputs["position_ids"] = (
                attention_mask.cumsum(1).narrow(1, seen, count) - 1
            ) * is_token
        # onnxruntime-genai pads on the right, and transformers on the left.
        places = torch.arange(count, device=input_ids.device)
        last = None if self.all_logits else (places * is_token).amax(1)
        return [self.logits(cache, last, **inputs), *self.layout.tensors(cache)]


class Encoder(Step):
    """The encoder, and the keys and values that each layer of the decoder makes of its result."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.example = self._example()
        result, cache = self.own_cache(**self.example, decoder_input_ids=self.tokens(TOKENS))
        self.hidden_shape = result.encoder_last_hidden_state.shape
        self.layout = Layout(getattr(cache, "cross_attention_cache", None))
        self.decoder_layout = Layout(cache.self_attention_cache)
        self.takes_text = "input_ids" in self.example

    def _example(self) -> dict[str, Tensor]:
        model, config = self.model, self.model.config
        if model.main_input_name == "input_ids":
            tokens = self.tokens(SOURCE)
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            features = torch.zeros(BATCH, config.num_mel_bins, frames)
            return {"input_features": features.to(model.device, model.dtype)}
        raise ExportError(
            f"export_for_generation knows encoders of text and of log-mel frames, but "
            f"{type(model).__name__} takes `{model.main_input_name}`. Use export on its parts."
        )

    def arguments(self) -> dict[str, Any]:
        axes = _SOURCE_AXES if self.takes_text else {0: "batch_size"}
        return {
            "args": (list(self.example.values()),),
            "dynamic_shapes": ([axes] * len(self.example),),
            "input_names": list(self.example),
            "output_names": ["encoder_hidden_states", *self.layout.names("cross")],
        }

    def forward(self, source: Sequence[Tensor]) -> list[Tensor]:
        """Of the decoder's work, the graph keeps only what the results need."""
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = source[0].new_zeros(source[0].shape[0], 1, dtype=torch.int64)
        result = self.call(cache, **dict(zip(self.example, source)), decoder_input_ids=start)
        return [result.encoder_last_hidden_state, *self.layout.tensors(cache.cross_attention_cache)]


class CrossDecoder(Step):
    """The decoder of an encoder-decoder. It sees the source only as keys and values."""

    def __init__(self, encoder: Encoder, all_logits: bool) -> None:
        super().__init__(encoder.model)
        self.all_logits, self.takes_text = all_logits, encoder.takes_text
        self.layout, self.cross_layout = encoder.decoder_layout, encoder.layout
        _, self.source_length, self.hidden_size = encoder.hidden_shape
        with torch.no_grad():
            logits = self(*self.arguments()["args"])[0]
        if logits.isnan().any():
            raise ExportError(
                f"The decoder of {type(self.model).__name__} reads the encoder's result, and not "
                "only its cache. Use export on the two parts."
            )

    def arguments(self) -> dict[str, Any]:
        past = self.layout.example(BATCH, PAST)
        cross = self.cross_layout.example(BATCH, self.source_length)
        masks = [torch.ones_like(self.tokens(SOURCE))] * self.takes_text
        cross_axes = {0: "batch_size"} | ({2: _SOURCE_AXES[1]} if self.takes_text else {})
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
        length = masks[0].shape[1] if masks else self.source_length
        own = self.layout.cache(past, batch, past[0].shape[2])
        cache = EncoderDecoderCache(own, DynamicCache())
        cache.cross_attention_cache = self.cross_layout.cache(cross, batch, length)
        cache.is_updated = dict.fromkeys(range(len(cross) // 2), True)
        # Only its shape is read. If a model reads more, the NaN shows it.
        hidden = cross[0].new_full((batch, length, self.hidden_size), torch.nan)
        inputs = {"decoder_input_ids": input_ids, "encoder_outputs": (hidden,)}
        if masks:
            torch._check(masks[0].shape[0] == batch)
            inputs["attention_mask"] = masks[0]
        last = None if self.all_logits else input_ids.new_full((batch,), count - 1)
        return [self.logits(cache, last, **inputs), *self.layout.tensors(own)]


def of(model: Any, all_logits: bool) -> dict[str, Step]:
    """Each file of the folder, and what it computes."""
    if not model.config.is_encoder_decoder:
        return {"model.onnx": Decoder(model, all_logits)}
    encoder = Encoder(model)
    return {"encoder.onnx": encoder, "decoder.onnx": CrossDecoder(encoder, all_logits)}
