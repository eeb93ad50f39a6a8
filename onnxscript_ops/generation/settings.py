"""What becomes of each field of a model's `GenerationConfig`.

It is written to the runtime's settings, built into the graph, without effect, or refused by name.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from onnxscript_ops import errors
from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import rotary

#: The fields that the runtime has too, each with transformers' default, since the runtime's may
#: differ.
SEARCH = {
    "do_sample": False,
    "early_stopping": False,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}
#: The fields that the runtime has under another name, or in another form.
TRANSLATED = """bos_token_id decoder_start_token_id eos_token_id forced_eos_token_id max_length
max_new_tokens min_new_tokens pad_token_id""".split()
IN_THE_GRAPH = """bad_words_ids begin_suppress_tokens forced_bos_token_id remove_invalid_values
sequence_bias suppress_tokens""".split()
#: The fields that only say how quickly the tokens are found, or what is returned beside them.
WITHOUT_EFFECT = """_from_model_config assistant_confidence_threshold assistant_early_exit
assistant_lookbehind cache_config cache_implementation compile_config continuous_batching_config
disable_compile low_memory max_cache_len max_matching_ngram_size num_assistant_tokens
num_assistant_tokens_schedule output_attentions output_hidden_states output_logits output_scores
prefill_chunk_size prompt_lookup_num_tokens renormalize_logits return_dict_in_generate
speculation_type target_lookbehind transformers_version use_cache use_mtp""".split()
#: Any other field is refused unless it is empty, or has this value.
_NEUTRAL = {
    "encoder_repetition_penalty": 1.0,
    "guidance_scale": 1.0,
    "num_beam_groups": 1,
    "typical_p": 1.0,
}
_FOR_SAMPLING = "epsilon_cutoff eta_cutoff min_p top_h typical_p".split()
#: The fields that Whisper's own `generate` reads. Its others choose the prompt, which is the
#: caller's.
_WHISPERS = "compression_ratio_threshold logprob_threshold no_speech_threshold return_timestamps"

_CONTEXT_NAMES = ("max_target_positions", "max_position_embeddings", "max_seq_len")
#: The runtime wants a limit, even for a model with relative positions.
_UNLIMITED_CONTEXT = 8192
#: The runtime's memory for beams goes with the square of `max_length`.
_LONGEST_BEAM = 2048
_UNLIKE_BEAMS = "the runtime ranks answers of different lengths otherwise than transformers"


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


class Settings:
    """A model's settings, in the terms of the runtime and of the graph."""

    def __init__(self, model: PreTrainedModel, vocabulary: int, all_logits: bool) -> None:
        self.given: GenerationConfig = model.generation_config
        self.vocabulary = vocabulary
        # Lengths that leave out the prompt can be written only if the prompt's is known.
        self.prompt_is_one_token = (
            model.config.is_encoder_decoder and model.main_input_name != "input_features"
        )
        self.ends = [x for x in _listed(self.given.eos_token_id) if 0 <= x < vocabulary]
        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
        self._trained_context = next((n for n in limits if n and n > 0), _UNLIMITED_CONTEXT)
        self.context = rotary.scaled_context(config, self._trained_context)

        #: The token that people pad this model's prompts with.
        self.padding: int | None = next(iter(_listed(self.given.pad_token_id) + self.ends), None)
        #: What the model is given for padding, which must be in its vocabulary.
        self.filler = (self.padding or 0) if self.padding in range(vocabulary) else 0
        # The runtime passes over its padding token at the end of a prompt, and penalises it as a
        # repetition. Where that would change a result, it gets a token that no text has.
        is_misread = (
            self.given.pad_token_id is None
            or self["repetition_penalty"] != 1
            or (all_logits and self.padding in self.ends)
        )
        is_own = model.config.is_encoder_decoder or not is_misread
        self.runtimes_padding = self.padding if is_own and self.padding is not None else vocabulary
        #: Padding on the right would split the n-grams that span a prompt's end.
        self.allows_padding = self["no_repeat_ngram_size"] < 2

    def __getitem__(self, name: str) -> Any:
        value = getattr(self.given, name, None)
        return SEARCH.get(name) if value is None else value

    @property
    def beams_may_end(self) -> bool:
        """Whether the runtime chooses among answers of different lengths as transformers does.

        It divides a score by the whole text's length, and transformers by the answer's. Those are
        equal after a prompt of one token, if every answer gets its end token. Without
        `early_stopping` the two give up at different steps, and each end token takes the place of
        one of the runtime's candidates.
        """
        if self["num_beams"] == 1 or not self.ends:
            return True
        always_ends = self.prompt_is_one_token and self["forced_eos_token_id"] is not None
        scores_alike = always_ends or self["length_penalty"] == 0
        return scores_alike and self["early_stopping"] is True and len(self.ends) == 1

    def biases(self) -> list[tuple[list[int], float]]:
        """Each sequence of tokens whose last token gets a bias, with that bias."""
        given = self["sequence_bias"] or ()
        biases = [(list(x), y) for x, y in (given.items() if isinstance(given, dict) else given)]
        words = [x for x in self["bad_words_ids"] or () if len(x) > 1 or x[0] not in self.ends]
        return biases + [(list(x), -float("inf")) for x in words]

    def tokens(self) -> dict[str, int | list[int]]:
        """The special tokens for the runtime.

        Without an end token it gets a spare one, or it would end at its padding.
        """
        given = {x: self[x] for x in ("bos_token_id", "decoder_start_token_id")}
        ends: dict[str, int | list[int]] = {
            "eos_token_id": self.ends or [self.vocabulary],
            "pad_token_id": self.runtimes_padding,
        }
        return {name: x for name, x in given.items() if isinstance(x, int)} | ends

    def search(self) -> dict[str, float]:
        search = {name: self[name] for name in SEARCH}
        search["early_stopping"] = search["early_stopping"] is True
        search["top_k"] = min(search["top_k"], self.vocabulary) if search["top_p"] else 1
        if self["min_new_tokens"]:
            search["min_length"] = self["min_new_tokens"] + 1
        longest = self["max_new_tokens"] + 1 if self["max_new_tokens"] else self["max_length"]
        if not longest and self["num_beams"] > 1:
            longest = min(self._trained_context, _LONGEST_BEAM)
        longest = min(longest or self._trained_context, self.context)
        # The runtime leaves the end token out, so to force one is to stop a token sooner.
        return search | {"max_length": longest - (self["forced_eos_token_id"] is not None)}

    def refuse_what_is_lost(self, has_state: bool) -> None:
        if lost := dict(self._lost(has_state)):
            lines = "".join(f"\n  `{name}`: {reason}." for name, reason in lost.items())
            raise ExportError(
                "onnxruntime-genai would give other tokens than model.generate, for these fields "
                f"of the model's generation_config:{lines}\n  What to do: to do without one, set "
                f"model.generation_config.{next(iter(lost))} = None before you export."
            )

    def announce_beams(self, is_narrowed: bool) -> None:
        """Warns if the graph will stop under `num_beams`. Narrowing would meet that stop itself."""
        if self.beams_may_end:
            return
        problem = f"With `num_beams`, {_UNLIKE_BEAMS}"
        way_out = (
            "set model.generation_config.num_beams = None before you export, or give it "
            "length_penalty = 0, early_stopping = True and one end token."
        )
        if is_narrowed:
            raise ExportError(f"{problem}.\n  What to do: {way_out}")
        errors.warn(
            f"{problem}, so the graph stops when a beam is about to end. Give the runtime "
            f"num_beams=1, or {way_out}"
        )

    def _lost(self, has_state: bool) -> Iterator[tuple[str, str]]:
        known = {*SEARCH, *TRANSLATED, *IN_THE_GRAPH, *WITHOUT_EFFECT}
        for name in [*vars(GenerationConfig()), *_WHISPERS.split()]:
            is_idle = name in _FOR_SAMPLING and not self["do_sample"]
            if (
                name not in known
                and self[name]
                and self[name] != _NEUTRAL.get(name)
                and not is_idle
            ):
                yield name, "the runtime has nothing like it"
        if self["guidance_scale"] == 0:
            yield "guidance_scale", "the runtime has nothing like it"
        if self["cache_implementation"] == "quantized":
            yield "cache_implementation", "the graph's cache is not quantized"
        for name, other in (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length")):
            if self[name] and not self.prompt_is_one_token:
                yield name, f"the runtime has only `{other}`, which counts the prompt too"
        if (forced := self["forced_eos_token_id"]) is not None:
            if not self.prompt_is_one_token or not set(_listed(forced)) <= set(self.ends):
                yield "forced_eos_token_id", "the runtime cannot force a last token"
        for sequence, _ in self.biases():
            if len(sequence) > 1:
                name = (
                    "bad_words_ids"
                    if sequence in (self["bad_words_ids"] or ())
                    else "sequence_bias"
                )
                yield name, f"the graph sees one token at a time, and {sequence} has several"
        if self["num_return_sequences"] > self["num_beams"]:
            yield "num_return_sequences", "the runtime returns several only from beams"
        if self["num_beams"] > 1:
            yield from self._lost_among_beams(has_state)

    def _lost_among_beams(self, has_state: bool) -> Iterator[tuple[str, str]]:
        if self["do_sample"]:
            yield "num_beams", "the runtime cannot both search beams and `do_sample`"
        if has_state:
            yield "num_beams", "the runtime does not reorder a recurrent state with its beams"
        if self["early_stopping"] == "never":
            yield "early_stopping", "the runtime has only True and False"
        if self["repetition_penalty"] != 1:
            yield "num_beams", "the runtime applies `repetition_penalty` before it scores beams"
        if self["no_repeat_ngram_size"] and not self.beams_may_end:
            yield "num_beams", f"{_UNLIKE_BEAMS}, and `no_repeat_ngram_size` hides when a beam ends"
        hiding = ["min_length", "min_new_tokens", "no_repeat_ngram_size", *IN_THE_GRAPH]
        harmless = ("forced_bos_token_id", "remove_invalid_values")
        for name in [] if self["renormalize_logits"] else hiding:
            if self[name] and name not in harmless:
                reason = f"the runtime scores beams after `{name}`, as with `renormalize_logits`"
                yield "num_beams", reason
