"""A model that generates, as the graphs that Transformers.js runs in its loop."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from onnxscript_ops.generation import steps
from onnxscript_ops.generation.caches import History, Layout
from onnxscript_ops.pretrained.calling import first_call
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.inputs import Batch, rows_of
from onnxscript_ops.pretrained.parts import Axes, Call, Part, varying_axes
from onnxscript_ops.verifier.difference import Tolerance, measure

#: How many tokens each call after the first takes. The one of two tokens becomes the example.
_LATER = (2, 1)
#: The most logits that are kept for checking. They are large, and a call has those of each token.
_MOST_LOGITS = 40 << 20
_CACHED_AND_PLAIN = Tolerance(rtol=1e-3)
#: How many positions are compared at once, since a comparison takes several times their memory.
_COMPARED_AT_ONCE = 8
_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}
_SOURCE_AXES = {0: "batch_size", 1: "encoder_sequence_length"}


def parts(checkpoint: Checkpoint, batches: list[Batch], sample_count: int) -> list[Part]:
    require_trained(checkpoint, batches[0])
    if checkpoint.is_encoder_decoder:
        return _encoder_decoder(checkpoint.model, *_samples_unpadded(batches, sample_count))
    module = first_call(Decoder, checkpoint.model)
    calls = text_calls(checkpoint, module, batches, sample_count)
    return [Part("model", module, module.axes, calls, has_cache=True)]


def _samples_unpadded(batches: list[Batch], sample_count: int) -> tuple[list[Batch], int]:
    """The batches after new samples, which are the old ones' rows, and the count of those."""
    if "input_ids" not in batches[0]:
        return batches, sample_count
    # What a model gives at padding means nothing, and integers move it far more than the rest.
    first, *others = (row for batch in batches[:sample_count] for row in rows_of(batch))
    samples = [{name: x.repeat(2, 1) for name, x in first.items()}, *others]
    return samples + batches, len(samples)


def require_trained(checkpoint: Checkpoint, batch: Batch) -> None:
    if checkpoint.is_encoder_decoder:
        rows = len(next(iter(batch.values())))
        batch = batch | {"decoder_input_ids": torch.ones(rows, 2, dtype=torch.int64)}
    model = checkpoint.model
    checkpoint.trained(lambda: {"logits": first_call(model, **batch, use_cache=False).logits})


def _call(module: Decoder | MergedDecoder, inputs: Batch, is_sample: bool = True) -> Call:
    inputs = {name: inputs[name] for name in module.axes}
    results = first_call(module, list(inputs.values()))
    return Call(inputs, dict(zip(module.outputs, results)), is_sample)


def _next_past(module: Decoder | MergedDecoder, call: Call) -> Batch:
    return dict(zip(module.past, list(call.outputs.values())[1:], strict=True))


def difference(cached: Tensor, plain: Tensor) -> str:
    """How the logits of our calls with a cache differ from a plain call's, or "" if they agree."""
    for pair in zip(cached.split(_COMPARED_AT_ONCE, -2), plain.split(_COMPARED_AT_ONCE, -2)):
        if not (found := measure(*pair, _CACHED_AND_PLAIN)).agrees:
            return found.detail
    return ""


def _hold_to_plain(model: PreTrainedModel, cached: Tensor, plain: Tensor) -> None:
    """Refuse a model whose logits from its cache differ from those of a plain call."""
    if detail := difference(cached, plain):
        raise CheckpointError(
            f"{type(model).__name__} gives other logits from its cache than from the whole "
            f"text ({detail}), so it cannot be exported for generation."
        )


class Decoder(torch.nn.Module):
    """The step of `generation`, over one list of tensors. `first` names the tokens' input."""

    def __init__(self, model: PreTrainedModel, first: str = "input_ids") -> None:
        super().__init__()
        self.step, self.training = steps.Decoder(model, all_logits=True), False
        if first != "input_ids" and isinstance(self.step.layout, History):
            raise CheckpointError(f"{type(model).__name__} has no cache, which {first} needs.")
        arguments = self.step.arguments()
        past, (*token_axes, past_axes) = arguments["args"][2], arguments["dynamic_shapes"]
        pasts = [_as_on_the_hub(name, model) for name in arguments["input_names"][2:]]
        presents = [_as_on_the_hub(name, model) for name in arguments["output_names"][1:]]
        #: If so, Transformers.js carries a layer's keys and values as one tensor.
        self.joins = bool(getattr(model.config, "multi_query", False))
        if self.joins:
            pasts, presents = ([f"{x}_value" for x in names[::2]] for names in (pasts, presents))
            past, past_axes = _joined(past), past_axes[::2]
        self.axes: Axes = dict(zip([first, "attention_mask", *pasts], [*token_axes, *past_axes]))
        self.outputs = ["logits", *presents]
        self.past: Batch = dict(zip(pasts, past))

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tokens, mask, *past = tensors
        if not self.joins:
            return self.step(tokens, mask, past)
        logits, *present = self.step(tokens, mask, [half for x in past for half in x.chunk(2, 3)])
        return [logits, *_joined(present)]


def _joined(cache: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat(pair, 3) for pair in zip(cache[::2], cache[1::2])]


def _as_on_the_hub(name: str, model: PreTrainedModel) -> str:
    """A state's name on the hub: `present.3.conv_state` is `present_conv.3`.

    A Mamba layer's other state is `ssm`.
    """
    if not (found := re.fullmatch(r"(past|present)\w*\.(\d+)\.(conv|recurrent)_state", name)):
        return name
    time, layer, kind = found.groups()
    classes = " ".join(type(module).__name__ for module in model.modules())
    if kind == "recurrent" and re.search("Mamba|Mixer", classes):
        kind = "ssm"
    return f"{time}_{kind}.{layer}"


def _empty(past: Batch, axes: Axes, rows: int) -> Batch:
    """The first past as Transformers.js makes it: zeros, with no length along a dynamic axis."""
    return {
        name: x.new_zeros(rows, *(0 if i in axes[name] else x.shape[i] for i in range(1, x.ndim)))
        for name, x in past.items()
    }


def text_calls(
    checkpoint: Checkpoint,
    module: Decoder,
    batches: list[Batch],
    sample_count: int,
    embedded: Callable[[Tensor], Tensor] = lambda ids: ids,
) -> list[Call]:
    """The decoder's calls on the texts, the example first. `embedded` prepares their tokens."""
    model, calls = checkpoint.model, []
    batches, sample_count = _samples_unpadded(batches, sample_count)
    for index, batch in _within_memory(checkpoint, batches, sample_count):
        ids = batch["input_ids"]
        mask = batch.get("attention_mask", torch.ones_like(ids))
        # So that the prompt of the shortest text is not padding alone.
        ids = torch.cat(
            [ids, ids[:, -1:].repeat(1, max(0, sum(_LATER) + 2 - int(mask.sum(1).min())))], 1
        )
        mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
        # The search for a precision runs each sample many times, so those but the first are whole.
        is_whole = 0 < index < sample_count
        made = in_pieces(module, embedded(ids), mask, is_whole, index < sample_count)
        for row, is_token in enumerate(mask.bool()):
            plain = first_call(model, input_ids=ids[row, is_token][None], use_cache=False).logits[0]
            cached = torch.cat([call.outputs["logits"][row] for call in made])
            _hold_to_plain(model, cached[is_token], plain)
        calls += made
    return [calls.pop(1), *calls]


def in_pieces(
    module: Decoder, text: Tensor, mask: Tensor, is_whole: bool = False, is_sample: bool = True
) -> list[Call]:
    """Feed tokens, or their embeddings, as a prompt and as the tokens that follow it."""
    later = () if is_whole else _LATER if module.step.resumes else (1,) * sum(_LATER)
    past, seen, calls = _empty(module.past, module.axes, len(text)), 0, []
    for piece in text.split([text.shape[1] - sum(later), *later], 1):
        seen += piece.shape[1]
        inputs = dict(zip(module.axes, (piece.clone(), mask[:, :seen].clone())))
        calls.append(_call(module, inputs | past, is_sample))
        past = _next_past(module, calls[-1])
    return calls


def _within_memory(
    checkpoint: Checkpoint, batches: list[Batch], sample_count: int
) -> Iterator[tuple[int, Batch]]:
    """The batches to check, with their indices.

    They are three samples, three padded batches, the longest text, and as many more as fit in
    memory.
    """
    left = _MOST_LOGITS // checkpoint.model.config.get_text_config().vocab_size
    longest, dropped = max(batches, key=lambda x: x["input_ids"].shape[1]), 0
    for index, batch in enumerate(batches):
        if index < 3 or 0 <= index - sample_count < 3 or batch["input_ids"].numel() <= left:
            left -= batch["input_ids"].numel()
            yield index, batch
        elif batch is longest:
            yield index, max(rows_of(batch), key=lambda row: row["input_ids"].numel())
        else:
            dropped += index < sample_count
    if dropped:
        checkpoint.notes.append(f"{dropped} texts were left out, since their logits are too large.")


class Encoder(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self.inputs, self.training = model.get_encoder(), list(inputs), False

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.encoder(**dict(zip(self.inputs, tensors)), return_dict=True).last_hidden_state]


class MergedDecoder(steps.Step):
    """A decoder that serves the first token and the later ones, without a branch.

    It projects those of the encoder's positions that the past lacks: at first all, and then none.
    """

    def __init__(self, model: PreTrainedModel, source: Batch, tokens: Tensor) -> None:
        super().__init__(model)
        cache = self.own_cache(**_as_keywords(source, tokens))[1]
        self.own = Layout(getattr(cache, "self_attention_cache", cache))
        self.cross = Layout(getattr(cache, "cross_attention_cache", None))
        own, cross = self._names(self.own, "decoder"), self._names(self.cross, "encoder")
        inner = getattr(model.config, "decoder", None)
        if getattr(inner, "add_cross_attention", False) and not hasattr(inner, "decoder_layers"):
            # Of a decoder that was made to stand alone, Transformers.js carries only its own past.
            own, cross = self.own.names("past_key_values"), []
        self.past: Batch = dict(zip(own + cross, self.own.example(1, 0) + self.cross.example(1, 0)))
        self.axes: Axes = {
            "input_ids": _TOKEN_AXES,
            **dict.fromkeys(source, _SOURCE_AXES),
            **dict.fromkeys(own, {0: "batch_size", 2: "past_decoder_sequence_length"}),
            **dict.fromkeys(cross, {0: "batch_size", 2: "past_encoder_sequence_length"}),
        }
        self.outputs = ["logits", *(x.replace("past_key_values", "present") for x in self.past)]

    @staticmethod
    def _names(layout: Layout, side: str) -> list[str]:
        return [f".{side}.".join(x.rsplit(".", 1)) for x in layout.names("past_key_values")]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = dict(zip(self.axes, tensors))
        tokens, hidden = inputs["input_ids"], inputs["encoder_hidden_states"]
        source = {name: x for name, x in inputs.items() if name.startswith("encoder_")}
        own = [inputs[name] for name in self.past if ".encoder." not in name]
        rows, cross = hidden.shape[0], [inputs[name] for name in self.past if ".encoder." in name]
        cache = EncoderDecoderCache(self.own.cache(own, rows, own[0].shape[2]), DynamicCache())
        if cross:
            cross = self._completed(cross, hidden, tokens)
            cache.cross_attention_cache = self.cross.cache(cross, rows, hidden.shape[1])
        cache.is_updated = dict.fromkeys(range(len(cross) // 2), True)
        logits = self.call(cache, **_as_keywords(source, tokens)).logits
        return [logits, *self.own.tensors(cache.self_attention_cache), *cross]

    def _completed(self, known: list[Tensor], hidden: Tensor, tokens: Tensor) -> list[Tensor]:
        """The known keys and values of the source, with those of its other positions appended."""
        count, fresh = known[0].shape[2], EncoderDecoderCache(DynamicCache(), DynamicCache())
        # One position to spare, since many models cannot reshape an empty tensor.
        rest = torch.cat([hidden.narrow(1, count, hidden.shape[1] - count), hidden[:, :1]], 1)
        self.call(fresh, **_as_keywords({"encoder_hidden_states": rest}, tokens))
        added = self.cross.tensors(fresh.cross_attention_cache)
        return [torch.cat([x, y[:, :, :-1]], 2) for x, y in zip(known, added)]


def _as_keywords(source: Batch, tokens: Tensor) -> dict[str, object]:
    masks = {name.removeprefix("encoder_"): x for name, x in source.items() if "mask" in name}
    hidden = BaseModelOutput(cast(torch.FloatTensor, source["encoder_hidden_states"]))
    return {"encoder_outputs": hidden, "decoder_input_ids": tokens, **masks}


def _encoder_decoder(model: PreTrainedModel, batches: list[Batch], sample_count: int) -> list[Part]:
    main = next(iter(batches[0]))
    # Transformers.js gives a mask with text alone, so other inputs must need none.
    names = [x for x in batches[0] if x == main or (x, main) == ("attention_mask", "input_ids")]
    batches = [{name: batch[name] for name in names} for batch in batches]
    encoder = Encoder(model, names)
    encoded = [
        Call(x, {"last_hidden_state": first_call(encoder, list(x.values()))[0]}, i < sample_count)
        for i, x in enumerate(batches)
    ]

    module: MergedDecoder | None = None
    calls: list[Call] = []
    for call in encoded:
        source = {"encoder_hidden_states": call.outputs["last_hidden_state"]}
        if "attention_mask" in names:
            source["encoder_attention_mask"] = call.inputs["attention_mask"]
        tokens, plain = greedy(model, source)
        module = module or first_call(MergedDecoder, model, source, tokens)
        past, made = _empty(module.past, module.axes, len(tokens)), []
        pieces = [2, *_LATER] if not calls else [tokens.shape[1]] if call.is_sample else [1, 3, 1]
        for piece in tokens.split(pieces, 1):
            made.append(_call(module, {"input_ids": piece.clone()} | source | past, call.is_sample))
            past = _next_past(module, made[-1])
        _hold_to_plain(model, torch.cat([x.outputs["logits"] for x in made], 1), plain)
        calls += made
    assert module is not None
    # In the example, neither the known positions nor the others are empty.
    halved = {
        x: y[:, :, : y.shape[2] // 2].clone()
        for x, y in calls[1].inputs.items()
        if ".encoder." in x
    }
    example = _call(module, calls[1].inputs | halved)
    return [
        Part("encoder_model", encoder, varying_axes(batches), encoded),
        Part("decoder_model_merged", module, module.axes, [example, *calls], has_cache=True),
    ]


def greedy(model: PreTrainedModel, source: Batch) -> tuple[Tensor, Tensor]:
    """The first tokens of an answer, and their logits, from calls that use no cache."""
    settings = model.generation_config
    starts = settings.decoder_start_token_id, settings.bos_token_id, 0
    start = next(x for x in starts if isinstance(x, int))
    tokens = torch.full((len(source["encoder_hidden_states"]), 1), start)
    while True:
        logits = first_call(model, **_as_keywords(source, tokens), use_cache=False).logits
        if tokens.shape[1] == 2 + sum(_LATER):
            return tokens, logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
