"""Export shrunk language models for generation, and hold them against `model.generate`.

A left-padded batch is decoded in ONNX Runtime, and each step's logits are compared. Then the folder
must give PyTorch's logits and tokens in onnxruntime-genai, also for a batch that is padded there.
"""

from __future__ import annotations

import argparse
import collections
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

import onnxscript_ops
from benchmarks import sweep
from benchmarks.case import apart, load, quieten
from onnxscript_ops.generation import parts, verification

DECODERS = """bloom codegen cohere cohere2 deepseek_v3 exaone4 falcon gemma gemma2 gemma3_text glm4
gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe llama mistral mixtral mpt nemotron olmo2
olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm""".split()
#: With recurrent or convolutional state, or with summaries of their keys.
STATEFUL = "deepseek_v32 falcon_h1 lfm2 mamba nemotron_h olmo_hybrid qwen3_next".split()
TEXT_TO_TEXT = "bart blenderbot m2m_100 marian mt5 pegasus t5".split()
SPEECH_TO_TEXT = ["whisper"]
ARCHITECTURES = [*DECODERS, *STATEFUL, *TEXT_TO_TEXT, *SPEECH_TO_TEXT]
#: Smaller than `sweep.SMALL`, for the tests' sake, and with heads that share their keys.
LIMITS = {
    r"(num_hidden|num|n|encoder|decoder|num_decoder)_layers?": 2,
    r"hidden_size|d_model|n_embd|word_embed_proj_dim": 32,
    r".*intermediate_size|.*ffn_dim|d_ff|ffn_hidden_size": 48,
    r"n_heads?|num_heads|.*attention_heads": 4,
    r"head_dim|d_kv|rotary_dim|qk_rope_head_dim|qk_nope_head_dim|v_head_dim|.*lora_rank": 8,
    r"num_local_experts|num_experts|n_routed_experts": 4,
    r"num_key_value_heads|num_experts_per_tok|n_group": 2,
    r"topk_group|first_k_dense_replace|(pad|bos|eos|decoder_start)_token_id": 1,
    r"vocab_size|decoder_vocab_size": sweep.VOCABULARY,
    r"sliding_window": 6,
    r"max_source_positions": 16,
}
#: The attention kernel rotates only heads whose width is a multiple of 16.
WIDE_HEADS = {name: {"head_dim": 16} for name in "gemma3_text llama mistral qwen2 qwen3".split()}
#: What the general rule leaves too large, or without a layer of each type.
SMALL = {
    "deepseek_v3": {"num_key_value_heads": 4},
    "deepseek_v32": {"index_topk": 4, "index_n_heads": 2, "num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
}
NEW_TOKENS, PADDING, START = 6, 1, 2
#: Longer than the shrunk sliding window, and a prompt of one token.
LENGTHS = (9, 4, 1)


def shrunk(architecture: str) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if architecture in TEXT_TO_TEXT:
        auto = transformers.AutoModelForSeq2SeqLM
    elif architecture in SPEECH_TO_TEXT:
        auto = transformers.AutoModelForSpeechSeq2Seq
    settings = (WIDE_HEADS | SMALL).get(architecture, {})
    model = sweep.shrunk(architecture, auto, LIMITS, use_cache=False, **settings)
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=PADDING, eos_token_id=PADDING, decoder_start_token_id=START, use_cache=True
    )
    return model


def prompts(model: Any) -> dict[str, torch.Tensor]:
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(LENGTHS), 80, 32)}
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, sweep.VOCABULARY, mask.shape).masked_fill(mask == 0, PADDING)
    return {"input_ids": ids, "attention_mask": mask}


def generated(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's new tokens, and the logits that each was chosen from."""
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    generate = transformers.GenerationMixin.generate  # Whisper's own would cut the audio up
    result = generate(
        model, **inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **options
    )
    return result.sequences[:, -NEW_TOKENS:], torch.stack(result.logits, 1)


def run(session: onnxruntime.InferenceSession, feed: dict[str, Any]) -> dict[str, np.ndarray]:
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feed)))


def encoded(folder: Path, inputs: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """What the decoder needs of the encoder."""
    feed = {name: x.numpy() for name, x in inputs.items()}
    results = run(load(str(folder / "encoder.onnx")), feed)
    del results["encoder_hidden_states"]
    masks = {f"encoder_{name}": x for name, x in feed.items() if name == "attention_mask"}
    return results | masks


def logits_of(folder: Path, inputs: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    """The graph's logits before each of `tokens`, starting from an empty past."""
    if (folder / "encoder.onnx").exists():
        session = load(str(folder / "decoder.onnx"))
        feed = encoded(folder, inputs) | {"input_ids": np.full((len(tokens), 1), START)}
    else:
        session = load(str(folder / "model.onnx"))
        feed = {name: x.numpy() for name, x in inputs.items()}
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    for x in pasts:
        sizes = (n if isinstance(n, int) else 0 for n in x.shape[1:])
        feed[x.name] = np.zeros((len(tokens), *sizes), np.float32)
    logits = []
    for column in tokens.T.numpy():
        results = run(session, feed)
        logits.append(torch.from_numpy(results["logits"][:, -1]))
        feed |= {x.name: results[x.name.replace("past_key_values", "present")] for x in pasts}
        feed["input_ids"] = column[:, None]
        if "attention_mask" in feed:
            feed["attention_mask"] = np.pad(feed["attention_mask"], [(0, 0), (0, 1)], "maximum")
    return torch.stack(logits, 1)


def genai_tokens(folder: Path, inputs: dict[str, torch.Tensor]) -> list[int]:
    """The new tokens for a batch of one."""
    import onnxruntime_genai as genai

    model, has_encoder = genai.Model(str(folder)), (folder / "encoder.onnx").exists()
    prompt = [START] if has_encoder else inputs["input_ids"][0].tolist()
    settings = genai.GeneratorParams(model)
    total = len(prompt) + NEW_TOKENS
    settings.set_search_options(min_length=total, max_length=total + 4)
    generator = genai.Generator(model, settings)
    if "input_features" in inputs:
        extra = {"input_features": inputs["input_features"].numpy()}
    else:
        extra = encoded(folder, inputs) if has_encoder else {}
    for name, array in extra.items():
        generator.set_model_input(name, array)
    generator.append_tokens(prompt)
    for _ in range(NEW_TOKENS):
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def check(model: Any, folder: Path) -> None:
    inputs = prompts(model)
    tokens, logits = generated(model, inputs)
    tolerance = 1e-4 * max(1.0, logits.square().mean().sqrt().item())
    torch.testing.assert_close(logits_of(folder, inputs, tokens), logits, rtol=1e-4, atol=tolerance)
    if "input_features" not in inputs:  # the runtime takes only Whisper's own 3,000 frames
        first = {name: x[:1] for name, x in inputs.items()}
        assert genai_tokens(folder, first) == tokens[0].tolist(), "other tokens in the runtime"
        verification.verify(folder, parts.of(model, False, False, {}))


def verdict(architecture: str, options: dict[str, Any]) -> tuple[str, str]:
    stage = "not built"
    try:
        model = shrunk(architecture)
        with tempfile.TemporaryDirectory() as place:
            stage = "refused"
            folder = onnxscript_ops.export_for_generation(model, place, verbose=False, **options)
            stage = "wrong"
            check(model, folder)
            shares = '_buffer": true' in (folder / "genai_config.json").read_text("utf-8")
    except Exception as error:
        return stage, " ".join(str(error).split())[:400]
    return "ok", "one buffer for past and present" * shares


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generation_sweep", description=__doc__
    )
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, metavar="architecture")
    parser.add_argument("--target", help="default: that of export_for_generation")
    arguments = parser.parse_args()
    options = {"target": arguments.target} if arguments.target else {}
    quieten()
    with tempfile.TemporaryDirectory() as place:  # so that each process finds the tracer imported
        onnxscript_ops.export_for_generation(shrunk("gpt2"), place, verbose=False, **options)
    counts: collections.Counter[str] = collections.Counter()
    for architecture in arguments.architectures:
        status, detail = apart(verdict, architecture, options)
        counts[status] += 1
        print(architecture, status, detail, sep="\t", flush=True)
    print("#", ", ".join(f"{count} {status}" for status, count in counts.items()))
    sys.exit(set(counts) != {"ok"})


if __name__ == "__main__":
    main()
