"""What becomes of each field of `generation_config`, without an export."""

import pytest
import torch
import transformers

from benchmarks import generation_sweep as sweep
from onnxscript_ops import ExportError
from onnxscript_ops.generation import parts, settings, trials


def decoder(architecture="llama", **fields):
    model = sweep.shrunk(architecture)
    vars(model.generation_config).update(fields)
    return parts.decoder_of(parts.of(model, False, False, {}))


@pytest.fixture(scope="module")
def llama():
    return sweep.shrunk("llama")


def of(model, **fields):
    model.generation_config = transformers.GenerationConfig(pad_token_id=1, eos_token_id=1)
    vars(model.generation_config).update(fields)
    found = settings.Settings(model, 128, all_logits=False)
    found.refuse_what_is_lost(has_state=False)
    return found


def test_the_tables_name_real_fields_once():
    named = [
        *settings.SEARCH,
        *settings.TRANSLATED,
        *settings.IN_THE_GRAPH,
        *settings.WITHOUT_EFFECT,
    ]
    assert len(named) == len(set(named)) and set(named) <= set(
        vars(transformers.GenerationConfig())
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words_ids": [[4], [5, 6]]},
        {"sequence_bias": [[[5, 6], 2.0]]},
        {"max_new_tokens": 5},
        {"min_new_tokens": 5},
        {"forced_eos_token_id": 1},
        {"stop_strings": ["."]},
        {"guidance_scale": 0.0},
        {"exponential_decay_length_penalty": (3, 1.5)},
        {"encoder_no_repeat_ngram_size": 2},
        {"cache_implementation": "quantized"},
        {"return_timestamps": True},
        {"min_p": 0.1, "do_sample": True},
        {"num_return_sequences": 2, "do_sample": True},
        {"early_stopping": "never", "num_beams": 2},
        {"do_sample": True, "num_beams": 2},
        {"repetition_penalty": 1.2, "num_beams": 2},
        {"no_repeat_ngram_size": 3, "num_beams": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_field_is_refused_by_name(llama, fields):
    with pytest.raises(ExportError, match=f"`{next(iter(fields))}`"):
        of(llama, **fields)


def test_neutral_and_idle_fields_pass(llama):
    fields = {"min_p": 0.1, "typical_p": 1.0, "guidance_scale": 1, "use_cache": False, "own": 3}
    assert of(llama, **fields).search() == of(llama).search()


def test_a_vocabulary_may_be_smaller_than_the_example():
    model = sweep.shrunk("llama")
    model.resize_token_embeddings(8)
    assert parts.Decoder(model, False, []).arguments()["args"][0].max() < 8


def test_beams_get_transformers_defaults_and_a_length_that_fits_in_memory(llama, monkeypatch):
    monkeypatch.setattr(llama.config, "max_position_embeddings", 131072)
    search = of(llama, num_beams=4, num_return_sequences=2, top_k=500).search()
    wanted = {"early_stopping": False, "num_return_sequences": 2, "max_length": 2048, "top_k": 128}
    assert {name: search[name] for name in wanted} == wanted


def test_an_encoder_decoder_counts_from_its_start_token():
    search = of(
        sweep.shrunk("t5"), min_new_tokens=3, max_new_tokens=9, forced_eos_token_id=1
    ).search()
    assert (search["min_length"], search["max_length"]) == (4, 9)


def test_the_end_token_is_not_taken_for_padding_unless_the_model_says_so(llama):
    assert of(llama).tokens()["pad_token_id"] == 1
    assert of(llama, pad_token_id=None).tokens()["pad_token_id"] == 128
    assert of(llama, repetition_penalty=1.1).tokens()["pad_token_id"] == 128


@pytest.mark.parametrize(
    "fields, is_right",
    [
        ({"length_penalty": 0.0}, True),
        ({"eos_token_id": None}, True),
        ({}, False),
        ({"length_penalty": 0.0, "early_stopping": False}, False),
        ({"length_penalty": 0.0, "eos_token_id": [1, 2]}, False),
    ],
)
def test_where_the_runtime_ranks_ended_beams_alike(llama, fields, is_right):
    assert of(llama, **{"num_beams": 3, "early_stopping": True} | fields).beams_may_end == is_right


def test_beams_are_refused_with_a_recurrent_state():
    with pytest.raises(ExportError, match="does not reorder a recurrent state"):
        decoder("lfm2", num_beams=2)


@pytest.mark.parametrize("prompt", [[5], [5, 9, 33]])
def test_the_graphs_part_equals_transformers_processors(prompt):
    step = decoder(
        suppress_tokens=[7, 8],
        begin_suppress_tokens=[9, 10],
        bad_words_ids=[[11], [1]],
        sequence_bias=[[[12], 2.5]],
        forced_bos_token_id=13,
    )
    answer = trials.answer(step, trials.Trial("", [prompt]), 3)
    seen, count = 0, len(prompt)
    for logits, scores in zip(answer.logits.unbind(1), answer.scores.unbind(1), strict=True):
        torch.testing.assert_close(step.scores(logits[:, None], seen, count, None)[:, 0], scores)
        seen, count = seen + count, 1
