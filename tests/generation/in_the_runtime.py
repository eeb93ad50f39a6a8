"""Folders in onnxruntime-genai, beside `model.generate`. `nox -s generation_sweep` runs these."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
import transformers

import onnxscript_ops
from benchmarks import generation_sweep as sweep
from onnxscript_ops.generation import parts, verification

LONG, SHORT = [5, 9, 33, 7, 64, 11, 12, 13, 14], [8, 21]
END = sweep.PADDING
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TEXT = SIZES | {"vocab_size": 128, "num_key_value_heads": 1, "initializer_range": 0.3}
VISION = SIZES | {"image_size": 16, "patch_size": 4}


def built(auto, config, **settings):
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.generation_config = transformers.GenerationConfig(
        **{"pad_token_id": END, "eos_token_id": END, "decoder_start_token_id": 2} | settings
    )
    return model


def causal(kind="llama", settings=(), **changes):
    config = transformers.AutoConfig.for_model(kind, **TEXT | {"pad_token_id": END} | changes)
    return built(transformers.AutoModelForCausalLM, config, **dict(settings))


def exported(model, folder, **options):
    onnxscript_ops.export_for_generation(model, folder, verbose=False, **options)
    given = options.get("all_logits", False), False, options.get("example_inputs", {})
    verification.verify(folder, parts.of(model, *given))
    return folder


def ours(folder, prompts, count=8, **inputs):
    runtime = genai.Model(str(folder))
    parameters = genai.GeneratorParams(runtime)
    parameters.set_search_options(batch_size=len(prompts), max_length=len(prompts[0]) + count)
    generator = genai.Generator(runtime, parameters)
    for name, array in inputs.items():
        generator.set_model_input(name, array)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(i)[len(x) :].tolist() for i, x in enumerate(prompts)]


def theirs(model, prompt, count=8, **inputs):
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **inputs)
    return found[0, len(prompt) :].tolist()


def test_settings_in_the_graph_and_a_model_without_an_end_token(tmp_path):
    model = causal(settings={"eos_token_id": None})
    first, second, third = theirs(model, LONG, 3)
    fields = {
        "begin_suppress_tokens": [first],
        "suppress_tokens": [second],
        "bad_words_ids": [[third]],
    }
    model.generation_config.update(**fields, sequence_bias=[[[END], 4.0]], repetition_penalty=1.3)
    expected = theirs(model, LONG, 20)
    assert END in expected[:-1]
    assert ours(exported(model, tmp_path, verify=True), [LONG], 20) == [expected]


def test_prompts_of_a_model_without_a_padding_token_may_end_with_the_end_token(tmp_path):
    model, prompts = causal(settings={"pad_token_id": None}), [[*LONG, END], [*SHORT, END]]
    found = ours(exported(model, tmp_path), [prompts[0], prompts[1] + [128] * 7])
    assert found == [theirs(model, x) for x in prompts]


def long_factors(short):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    limit = {"original_max_position_embeddings": short}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **limit}
    return causal("phi3", **limit, rope_parameters=rope, max_position_embeddings=4 * short)


def test_long_rotary_factors_stop_where_the_runtime_keeps_its_cache(tmp_path):
    model = long_factors(8)
    onnxscript_ops.export_for_generation(model, tmp_path, verbose=False, verify=True)
    assert ours(tmp_path, [SHORT], 7) == [theirs(model, SHORT, 7)]
    assert ours(tmp_path, [LONG]) == [theirs(model, LONG)]
    with pytest.raises(RuntimeError, match="short context of 8 tokens"):
        ours(tmp_path, [SHORT], 8)


def test_long_rotary_factors_go_on_where_the_runtime_computes_its_cache_again(tmp_path):
    model, prompt = long_factors(4096), (LONG * 500)[:4093]
    assert ours(exported(model, tmp_path), [prompt]) == [theirs(model, prompt)]


def test_dynamic_rotary_scaling(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = causal(max_position_embeddings=8, rope_parameters=rope)
    assert ours(exported(model, tmp_path), [SHORT], 30) == [theirs(model, SHORT, 30)]


def test_a_recurrent_state_takes_a_second_prompt(tmp_path):
    model = sweep.shrunk("mamba")
    runtime = genai.Model(str(exported(model, tmp_path, verify=True)))
    generator = genai.Generator(runtime, genai.GeneratorParams(runtime))
    generator.append_tokens(LONG)
    generator.append_tokens(SHORT)
    expected = model(torch.tensor([LONG + SHORT])).logits[0, -1]
    found = torch.from_numpy(generator.get_logits())[0, -1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_model_without_a_cache(tmp_path):
    config = transformers.OpenAIGPTConfig(vocab_size=128, n_embd=32, n_layer=1, n_head=2)
    model = built(transformers.AutoModelForCausalLM, config)
    with pytest.warns(UserWarning, match="whole text again"):
        assert ours(exported(model, tmp_path), [LONG]) == [theirs(model, LONG)]


def seeing(kind):
    text = TEXT | {"head_dim": 16}
    config = {
        "llava": lambda: transformers.LlavaConfig(
            text_config=text | {"model_type": "llama"},
            vision_config=VISION | {"model_type": "clip_vision_model"},
            vision_feature_layer=-1,
            image_token_index=100,
        ),
        "gemma3": lambda: transformers.Gemma3Config(
            text_config=text, vision_config=VISION, image_token_index=100, mm_tokens_per_image=4
        ),
    }[kind]()
    return built(transformers.AutoModelForImageTextToText, config)


@pytest.mark.parametrize("kind, tokens", [("llava", 16), ("gemma3", 4)])
def test_images(kind, tokens, tmp_path):
    model, pixels = seeing(kind), torch.randn(3, 3, 16, 16)
    prompt = [*SHORT, *([100] * tokens + [7]) * 3, *LONG]
    marks = {"token_type_ids": (torch.tensor([prompt]) == 100).long()} if kind == "gemma3" else {}
    given = {"pixel_values": pixels.numpy(), "num_image_tokens": np.array([tokens] * 3)}
    found = ours(exported(model, tmp_path), [prompt], **given)
    assert found == [theirs(model, prompt, pixel_values=pixels, **marks)]
    with pytest.raises(RuntimeError, match="a placeholder token for each image feature"):
        ours(tmp_path, [prompt])


def test_a_tower_that_takes_what_its_processor_gives(tmp_path):
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama", "pad_token_id": END},
        vision_config=VISION,
        image_token_id=100,
        pad_token_id=END,
    )
    model = built(transformers.AutoModelForImageTextToText, config)
    with pytest.raises(onnxscript_ops.ExportError, match="example_inputs"):
        onnxscript_ops.export_for_generation(model, tmp_path, verbose=False)
    exported(model, tmp_path, example_inputs={"pixel_values": torch.randn(1, 2, 3, 16, 16)})
    pixels, prompt = torch.randn(1, 3, 3, 16, 16), [*SHORT, *[100] * 12, *LONG]
    found = ours(tmp_path, [prompt], pixel_values=pixels.numpy(), num_image_tokens=np.array([12]))
    assert found == [theirs(model, prompt, pixel_values=pixels)]


def test_a_tower_is_left_out_only_on_request(tmp_path):
    model = built(
        transformers.AutoModelForCausalLM, transformers.GitConfig(vision_config=VISION, **TEXT)
    )
    with pytest.raises(onnxscript_ops.ExportError, match="(?s)vision tower.*text_only=True"):
        onnxscript_ops.export_for_generation(model, tmp_path, verbose=False)
    onnxscript_ops.export_for_generation(model, tmp_path, verbose=False, text_only=True)
    assert ours(tmp_path, [LONG]) == [theirs(model, LONG)]


def test_audio(tmp_path):
    audio = SIZES | {"num_mel_bins": 8, "max_source_positions": 8, "model_type": "voxtral_encoder"}
    config = transformers.VoxtralConfig(
        audio_config=audio | {"intermediate_size": 64},
        text_config=TEXT | {"model_type": "llama", "head_dim": 16},
        audio_token_id=100,
    )
    model, features = built(transformers.AutoModelForSeq2SeqLM, config), torch.randn(1, 8, 16)
    prompt = [*SHORT, *[100] * 4, *LONG]
    given = {"input_features": features.numpy(), "audio_sizes": np.array([4])}
    found = ours(exported(model, tmp_path, verify=True), [prompt], **given)
    assert found == [theirs(model, prompt, input_features=features)]


def test_an_encoder_of_images(tmp_path):
    reading = transformers.TrOCRConfig(
        vocab_size=128, d_model=32, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION), reading
    )
    exported(built(transformers.AutoModelForImageTextToText, config), tmp_path)
    assert "encoder.onnx" in os.listdir(tmp_path)


def test_an_encoder_of_raw_audio(tmp_path):
    sizes = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    config = transformers.MoonshineConfig(
        vocab_size=128, hidden_size=64, intermediate_size=32, **sizes
    )
    exported(built(transformers.AutoModelForSpeechSeq2Seq, config), tmp_path)
    assert "encoder.onnx" in os.listdir(tmp_path)


ON_AN_OLDER_RUNTIME = """
import json, sys, numpy as np, onnxruntime as ort
assert ort.__version__.startswith("1.30.")
session, ids = ort.InferenceSession(sys.argv[1]), np.array([json.loads(sys.argv[2])])
past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in session.get_inputs()[2:]}
for start, stop in ((0, 8), (8, 9)):
    tokens = {"input_ids": ids[:, start:stop], "attention_mask": np.ones_like(ids[:, :stop])}
    logits, *present = session.run(None, past | tokens)
    past = dict(zip(past, present))
print(logits.ravel().tolist())
"""


def test_the_default_folder_in_onnx_runtime_1_30(tmp_path):
    model = causal()
    graph = onnxscript_ops.export_for_generation(model, tmp_path, verbose=False) / "model.onnx"
    command = [
        Path(os.environ["ONNXSCRIPT_OPS_ORT_1_30"]),
        "-c",
        ON_AN_OLDER_RUNTIME,
        graph,
        str(LONG),
    ]
    found = torch.tensor(json.loads(subprocess.check_output(command)))
    expected = model(torch.tensor([LONG])).logits[0, -1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
