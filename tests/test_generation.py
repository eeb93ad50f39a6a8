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
from onnxscript_ops.generation import parts, rehearsal, verification

LONG, SHORT = [5, 9, 33, 7, 64, 11, 12, 13, 14], [8, 21]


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


def alone(model, prompts):
    inputs = ({"input_ids": torch.tensor([x])} for x in prompts)
    return [sweep.generated(model, x)[0][0].tolist() for x in inputs]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = sweep.shrunk("llama")
    return model, export(model, tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral", "deepseek_v3", "bart"])
@pytest.mark.slow
def test_an_architecture(architecture):
    status, detail = sweep.verdict(architecture, {})
    assert status == "ok", detail


@pytest.mark.slow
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
    names = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", *(f"past_key_values.{x}" for x in names)]
    assert [x.name for x in session.get_inputs()] == inputs
    assert [x.name for x in session.get_outputs()] == ["logits", *(f"present.{x}" for x in names)]
    assert session.get_outputs()[0].shape == ["batch_size", 1, 128]
    assert settings(folder)["search"]["past_present_share_buffer"]
    found = op_types(folder / "model.onnx")
    # The one branch moves a prompt's padding.
    assert (found["GroupQueryAttention"], found["MatMul"], found["If"]) == (2, 2 * 5 + 1, 1)


@pytest.mark.slow
def test_all_logits_of_several_tokens_after_a_past(tmp_path):
    model = sweep.shrunk("mistral")
    session = load(str(export(model, tmp_path, all_logits=True, verify=True) / "model.onnx"))
    ids, mask = torch.randint(3, 128, (1, 12)), (torch.arange(12) > 2).long()[None]
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1) * mask
        expected = model(ids, attention_mask=mask, position_ids=positions).logits
    feed = {x.name: np.zeros((1, 2, 0, x.shape[3]), np.float32) for x in session.get_inputs()[2:]}
    for start, stop in ((0, 1), (1, 5), (5, 12)):
        tokens = {"input_ids": ids[:, start:stop].numpy(), "attention_mask": mask[:, :stop].numpy()}
        logits, *present = session.run(None, feed | tokens)
        feed = dict(zip(feed, present))
        torch.testing.assert_close(
            torch.from_numpy(logits), expected[:, start:stop], rtol=1e-4, atol=1e-4
        )
    # The runtime would take the logits from before an end token that is also its padding.
    prompt = [5, 9, 33, sweep.PADDING]
    assert generated(tmp_path, [prompt]) == alone(model, [prompt])
    with pytest.raises(RuntimeError, match="prompts are padded on the right, with token 128"):
        generated(tmp_path, [[5, 9, 33, 7], [8, 21, sweep.PADDING, sweep.PADDING]])
    assert generated(tmp_path, [LONG, SHORT + [128] * 7]) == alone(model, [LONG, SHORT])


def test_a_batch_that_the_runtime_pads_on_the_right(llama):
    model, folder = llama
    assert generated(folder, [LONG, SHORT + [sweep.PADDING] * 7]) == alone(model, [LONG, SHORT])


def test_padding_that_the_runtime_does_not_mask_stops_it(llama):
    with pytest.raises(RuntimeError, match="assumption prompts are padded on the right"):
        generated(llama[1], [LONG, [sweep.PADDING] * 7 + SHORT])
    begun = [[sweep.PADDING, 5, 9], [sweep.PADDING, 8, 21]]  # as GPT-2's texts begin
    assert generated(llama[1], begun) == alone(llama[0], begun)


@pytest.mark.parametrize("width", [len(LONG) + 1, 32])
def test_a_mask_as_wide_as_the_buffer_stops_it(llama, width):
    session = load(str(llama[1] / "model.onnx"))
    feed = {x.name: np.ones((1, 2, width, 16), np.float32) for x in session.get_inputs()[2:]}
    mask = (np.arange(width) < len(LONG)).astype(np.int64)[None]
    with pytest.raises(Exception, match="the mask ends with the new tokens"):
        session.run(None, feed | {"input_ids": np.array([LONG]), "attention_mask": mask})


def test_appending_after_an_unfinished_answer(llama):
    model, folder = llama
    runtime = genai.Model(str(folder))

    def interrupted():
        generator = genai.Generator(runtime, genai.GeneratorParams(runtime))
        generator.append_tokens(LONG)
        generator.generate_next_token()
        return generator

    with pytest.raises(RuntimeError, match="call get_logits before append_tokens"):
        interrupted().append_tokens(SHORT)
    generator = interrupted()
    generator.get_logits()
    generator.append_tokens(SHORT)
    expected = model(torch.tensor([generator.get_sequence(0).tolist()])).logits[0, -1]
    found = torch.from_numpy(generator.get_logits())[0, -1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_attention_kernel_has_only_what_every_provider_reads(llama):
    """ONNX Runtime 1.30 takes 16 inputs, and WebGPU's kernel ignores the tenth, `position_ids`."""
    for node in onnx.load(llama[1] / "model.onnx").graph.node:
        if node.op_type == "GroupQueryAttention":
            assert len(node.input) <= 16 and node.input[7] and not node.input[9]


def test_verification_notices_another_model(llama):
    other = sweep.shrunk("llama")
    other.model.norm.weight.data *= 1.01
    with pytest.raises(onnxscript_ops.VerificationError, match="onnxruntime-genai against"):
        verification.verify(llama[1], parts.of(other, False, False, {}))


def test_convolutional_state(tmp_path):
    model = sweep.shrunk("lfm2")
    source = sys.modules[type(model).__module__]
    helper = source.create_recurrent_attention_mask
    sweep.check(model, export(model, tmp_path))
    assert source.create_recurrent_attention_mask is helper
    names = {x.name for x in load(str(tmp_path / "model.onnx")).get_inputs()}
    assert {"past_key_values.0.conv_state", "past_key_values.1.key"} <= names
    with pytest.raises(RuntimeError, match="as it does not among beams"):
        generated(tmp_path, [LONG], num_beams=3)


@pytest.mark.parametrize("architecture", ["deepseek_v32", "falcon_h1", "mamba", "qwen3_next"])
def test_the_step_of_a_stateful_model_follows_generate(architecture):
    """In PyTorch. The sweep exports them."""
    graphs = parts.of(sweep.shrunk(architecture), False, False, {})
    rehearsal.hold(graphs)
    assert graphs["model.onnx"].takes_padding and graphs["model.onnx"].resumes


def test_a_model_that_does_more_between_steps_is_refused(tmp_path):
    class Shifting(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids.clamp_max(20), **kwargs)

    with pytest.raises(onnxscript_ops.ExportError, match="differ from those of model.generate"):
        export(Shifting(sweep.shrunk("llama").config).eval(), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_transformers_4_is_told_what_it_needs(llama, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(onnxscript_ops.ExportError, match="needs transformers 5.*4.57.1"):
        export(*llama)


def test_beam_search(llama):
    model, folder = llama
    limits = {"min_new_tokens": sweep.NEW_TOKENS, "max_new_tokens": sweep.NEW_TOKENS}
    expected = model.generate(torch.tensor([[5, 9, 33]]), num_beams=3, **limits)
    assert generated(folder, [[5, 9, 33]], num_beams=3) == expected[:, 3:].tolist()


def test_beams_give_transformers_tokens_or_stop_where_one_may_end(tmp_path):
    model = sweep.shrunk("llama")
    model.generation_config.num_beams = 2
    with pytest.warns(UserWarning, match="stops when a beam is about to end"):
        runtime = genai.Model(str(export(model, tmp_path)))

    def answer(prompt, beams):
        parameters = genai.GeneratorParams(runtime)
        parameters.set_search_options(max_length=8, num_beams=beams)
        generator = genai.Generator(runtime, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0).tolist()

    prompts = torch.cartesian_prod(torch.arange(3, 40), torch.arange(3, 40))
    logits = model(prompts).logits[:, -1]
    ranks = (logits > logits[:, model.generation_config.eos_token_id, None]).sum(1)
    ending, open_ended = prompts[ranks == 1][0].tolist(), prompts[ranks.argmax()]
    expected = model.generate(open_ended[None], max_length=8)[0]
    assert answer(open_ended.tolist(), 2) == expected.tolist()
    with pytest.raises(RuntimeError, match="no beam is about to end, under num_beams=2"):
        answer(ending, 2)
    assert len(answer(ending, 1)) > len(ending)


def test_a_quantized_model_runs_on_the_runtimes_kernels(tmp_path):
    from torchao import quantization as Q

    model = sweep.shrunk("qwen2")
    config = Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(16), Q.MappingType.ASYMMETRIC)
    Q.quantize_(model, config, lambda m, _: isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    found = op_types(export(model, tmp_path) / "model.onnx")
    assert (found["MatMulNBits"], found["GatherBlockQuantized"], found["MatMul"]) == (11, 1, 0)
    inputs = sweep.prompts(model)
    tokens, logits = sweep.generated(model, inputs)
    assert (sweep.logits_of(tmp_path, inputs, tokens) - logits).norm() < 1e-4 * logits.norm()


def test_an_encoder_and_its_decoder_store_nothing_twice(tmp_path):
    export(model := sweep.shrunk("t5"), tmp_path)
    stored = {
        part: " ".join(x.name for x in onnx.load(tmp_path / f"{part}.onnx").graph.initializer)
        for part in ("encoder", "decoder")
    }
    assert "EncDecAttention.k" in stored["encoder"] and "EncDecAttention.q" not in stored["encoder"]
    assert "EncDecAttention.k" not in stored["decoder"] and "EncDecAttention.q" in stored["decoder"]
    table = model.get_input_embeddings().weight.detach().numpy().tobytes()
    assert sum(file.read_bytes().count(table) for file in tmp_path.iterdir()) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_half_precision_gets_a_warning_and_still_runs(dtype, tmp_path):
    model = sweep.shrunk("llama").to(dtype)
    with pytest.warns(UserWarning, match=r"float16.*on a CPU.*dtype=torch.float32"):
        export(model, tmp_path)
    expected = sweep.generated(model, {"input_ids": torch.tensor([[5, 9, 33]])})[0]
    assert generated(tmp_path, [[5, 9, 33]])[0][0] == expected[0, 0]


def test_a_refusal_leaves_the_folder_as_it_was(llama):
    before = {file: file.read_bytes() for file in llama[1].iterdir()}
    guided = sweep.shrunk("llama")
    guided.generation_config.guidance_scale = 2.0
    with pytest.raises(onnxscript_ops.ExportError, match="guidance_scale"):
        export(guided, llama[1])
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        export(llama[0].model, llama[1])
    with pytest.raises(TypeError, match="sets `input_names` itself"):
        export(llama[0], llama[1], input_names=["ids"])
    assert {file: file.read_bytes() for file in llama[1].iterdir()} == before


@pytest.mark.slow
def test_transformers_stays_optional():
    script = (
        "import sys, onnxscript_ops; sys.exit(bool({'transformers', 'torchao'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
