"""`export_for_generation`. `nox -s generation_sweep` tries many more architectures."""

import collections
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch
import transformers

import onnxscript_ops
from benchmarks import generation_sweep as sweep
from benchmarks.case import load


def export(model, folder, **options):
    return onnxscript_ops.export_for_generation(model, folder, verbose=False, **options)


def op_types(path):
    return collections.Counter(x.op_type for x in onnx.load(path).graph.node)


def settings(folder):
    return json.loads((folder / "genai_config.json").read_text("utf-8"))


def generated(folder, prompts, **search):
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    length = len(prompts[0]) + sweep.NEW_TOKENS
    parameters.set_search_options(
        batch_size=len(prompts), min_length=length, max_length=length, **search
    )
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(i)[-sweep.NEW_TOKENS :].tolist() for i in range(len(prompts))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = sweep.shrunk("llama")
    return model, export(model, tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral", "deepseek_v3", "bart"])
def test_an_architecture(architecture):
    status, detail = sweep.verdict(architecture, {})
    assert status == "ok", detail


def test_standard_operators_alone(tmp_path):
    model = sweep.shrunk("mistral")
    sweep.check(model, export(model, tmp_path, target="onnxruntime"))
    assert {x.domain for x in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    assert not settings(tmp_path)["search"]["past_present_share_buffer"]
    session, one = load(str(tmp_path / "model.onnx")), np.ones((1, 1), np.int64)
    past = {x.name: np.zeros((1, 2, 3, 16), np.float32) for x in session.get_inputs()[2:]}
    with pytest.raises(Exception, match="cannot be reshaped"):  # the mask leaves the past out
        session.run(None, {"input_ids": one, "attention_mask": one} | past)


def test_a_decoder_has_the_conventional_names_and_extends_its_cache_in_place(llama):
    model, folder = llama
    sweep.check(model, folder)
    session = load(str(folder / "model.onnx"))
    parts = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", *(f"past_key_values.{x}" for x in parts)]
    assert [x.name for x in session.get_inputs()] == inputs
    assert [x.name for x in session.get_outputs()] == ["logits", *(f"present.{x}" for x in parts)]
    assert session.get_outputs()[0].shape == ["batch_size", 1, 128]
    assert settings(folder)["search"]["past_present_share_buffer"]
    found = op_types(folder / "model.onnx")
    assert (found["GroupQueryAttention"], found["MatMul"], found["If"]) == (2, 2 * 5 + 1, 0)


def test_all_logits_of_several_tokens_after_a_past_under_any_mask(tmp_path):
    model = sweep.shrunk("mistral")
    session = load(str(export(model, tmp_path, all_logits=True, verify=True) / "model.onnx"))
    ids, mask = torch.randint(3, 128, (3, 12)), (torch.rand(3, 12) > 0.3).long()
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1) * mask
        expected = model(ids, attention_mask=mask, position_ids=positions).logits
    feed = {x.name: np.zeros((3, 2, 0, x.shape[3]), np.float32) for x in session.get_inputs()[2:]}
    for start, stop in ((0, 1), (1, 5), (5, 12)):
        tokens = {"input_ids": ids[:, start:stop].numpy(), "attention_mask": mask[:, :stop].numpy()}
        logits, *present = session.run(None, feed | tokens)
        feed = dict(zip(feed, present))
        torch.testing.assert_close(
            torch.from_numpy(logits), expected[:, start:stop], rtol=1e-4, atol=1e-4
        )


def test_a_batch_that_the_runtime_pads_on_the_right(llama):
    model, folder = llama
    prompts = [[5, 9, 33, 7, 64], [8, 21]]
    alone = [sweep.generated(model, {"input_ids": torch.tensor([x])})[0][0] for x in prompts]
    padded = [x + [sweep.PADDING] * (5 - len(x)) for x in prompts]
    assert generated(folder, padded) == [x.tolist() for x in alone]


def test_beam_search(llama):
    model, folder = llama
    limits = {"min_new_tokens": sweep.NEW_TOKENS, "max_new_tokens": sweep.NEW_TOKENS}
    expected = model.generate(torch.tensor([[5, 9, 33]]), num_beams=3, **limits)
    assert generated(folder, [[5, 9, 33]], num_beams=3) == expected[:, 3:].tolist()


def test_a_quantized_model_runs_on_the_runtimes_kernels(tmp_path):
    from torchao import quantization as Q

    model = sweep.shrunk("qwen2")
    config = Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(16), Q.MappingType.ASYMMETRIC)
    Q.quantize_(model, config, lambda m, _: isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    found = op_types(export(model, tmp_path) / "model.onnx")
    assert (found["MatMulNBits"], found["GatherBlockQuantized"], found["MatMul"]) == (11, 1, 0)
    inputs = sweep.prompts(model)
    tokens, logits = sweep.generated(model, inputs)
    assert (sweep.logits_of(tmp_path, inputs, tokens) - logits).norm() < 0.03 * logits.norm()


def test_the_decoder_does_not_project_the_source_again(tmp_path):
    export(sweep.shrunk("t5"), tmp_path)
    stored = {
        part: " ".join(x.name for x in onnx.load(tmp_path / f"{part}.onnx").graph.initializer)
        for part in ("encoder", "decoder")
    }
    assert "EncDecAttention.k" in stored["encoder"] and "EncDecAttention.q" not in stored["encoder"]
    assert "EncDecAttention.k" not in stored["decoder"] and "EncDecAttention.q" in stored["decoder"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gets_a_warning_and_still_runs(dtype, tmp_path):
    model = sweep.shrunk("llama").to(dtype)
    with pytest.warns(UserWarning, match=r"float16.*on a CPU.*dtype=torch.float32"):
        export(model, tmp_path)
    expected = sweep.generated(model, {"input_ids": torch.tensor([[5, 9, 33]])})[0]
    assert generated(tmp_path, [[5, 9, 33]])[0][0] == expected[0, 0]


def test_a_refusal_leaves_the_folder_as_it_was(llama):
    before = {file: file.read_bytes() for file in llama[1].iterdir()}
    config = transformers.MambaConfig(vocab_size=128, hidden_size=16, num_hidden_layers=1)
    with pytest.raises(onnxscript_ops.ExportError, match="needs a cache of keys and values"):
        export(transformers.MambaForCausalLM(config).eval(), llama[1])
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        export(llama[0].model, llama[1])
    with pytest.raises(TypeError, match="sets `input_names` itself"):
        export(llama[0], llama[1], input_names=["ids"])
    assert {file: file.read_bytes() for file in llama[1].iterdir()} == before


def test_transformers_stays_optional():
    script = (
        "import sys, onnxscript_ops; sys.exit(bool({'transformers', 'torchao'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
