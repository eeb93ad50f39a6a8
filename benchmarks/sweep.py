"""Export many architectures of transformers, shrunk and randomly initialised, with dynamic shapes.

Each is traced at batch 1, and compared with PyTorch there and at three other sizes.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import inspect
import re
import sys
from typing import Any

import torch
import transformers

import onnxscript_ops
from benchmarks.case import Case, apart, quieten, tensors
from benchmarks.verdicts import axes_that_vary, judge

TEXT = """albert bert bloom camembert codegen cohere convbert dbrx deberta deberta-v2 deepseek_v3
distilbert electra ernie esm falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neox
gpt_oss gptj granite granitemoe llama mistral mixtral mobilebert modernbert mpnet mpt nemotron
olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta roformer smollm3 stablelm
starcoder2 xglm""".split()
TEXT_TO_TEXT = "bart blenderbot m2m_100 marian mt5 pegasus t5".split()
VISION = """beit convnext convnextv2 deit dinov2 efficientnet mobilenet_v2 mobilevit poolformer
regnet resnet segformer swin swinv2 vit yolos""".split()
AUDIO = "data2vec-audio hubert sew unispeech wav2vec2 wav2vec2-conformer wavlm".split()
SPEECH_TO_TEXT = ["whisper"]
MULTIMODAL = "clip siglip llava".split()
ARCHITECTURES = [*TEXT, *TEXT_TO_TEXT, *VISION, *AUDIO, *SPEECH_TO_TEXT, *MULTIMODAL]

VOCABULARY, IMAGE, IMAGE_TOKEN = 128, 64, 127
#: The batch, the length, and an image's height and width. The first is traced.
SIZES = [(1, 12, IMAGE, IMAGE), (3, 9, 96, 64), (2, 3, 64, 128), (1, 20, 32, 32)]
#: A pattern on a configuration's attribute, and the small value that it is given.
SMALL = {
    r"(num_hidden|num|n|encoder|decoder|num_decoder)_layers?": 2,
    r"hidden_size|d_model|n_embd|dim|embedding_size|word_embed_proj_dim|projection_(dim|size)": 32,
    r"pooler_hidden_size|true_hidden_size|intra_bottleneck_size": 32,
    r".*intermediate_size|.*ffn_dim|d_ff|hidden_dim|ffn_hidden_size": 48,
    r"num_attention_heads|n_heads?|num_heads|.*attention_heads": 4,
    r"num_key_value_heads": 2,
    r"head_dim|d_kv|rotary_dim|qk_rope_head_dim|qk_nope_head_dim|v_head_dim|.*lora_rank": 8,
    r"num_local_experts|num_experts|n_routed_experts": 4,
    r"num_experts_per_tok|n_group|num_conv_pos_embedding_groups": 2,
    r"topk_group|first_k_dense_replace|(pad|bos|eos|cls|sep|mask|decoder_start)_token_id": 1,
    r"vocab_size|decoder_vocab_size": VOCABULARY,
    r"image_size": IMAGE,
    r"patch_size": 8,
    r"sliding_window|local_attention": 6,
    r"max_source_positions": 16,
}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 40, 64]}
CONVOLUTIONS = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}
SPECIAL: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["c2p", "p2c"],
    },
    "deepseek_v3": {"num_key_value_heads": 4},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "llava": {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"patch_size": 2, "hidden_sizes": [16, 16, 16]},
    "nemotron": {"num_key_value_heads": 2},
    "swin": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "swinv2": {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
    "yolos": {"image_size": [96, 96], "num_detection_tokens": 4},
    **dict.fromkeys(("convnext", "convnextv2", "poolformer", "resnet", "segformer"), STAGES),
    "regnet": {**STAGES, "hidden_sizes": [16, 32, 32, 64], "groups_width": 8},
    **dict.fromkeys(AUDIO, CONVOLUTIONS),
}


def small_settings(config: Any) -> dict[str, Any]:
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value:
            inner = getattr(config, name)
            settings[name] = small_settings(inner) | (
                {"model_type": inner.model_type} if inner.model_type else {}
            )
        for pattern, small in SMALL.items():
            if re.fullmatch(pattern, name) and isinstance(value, int):
                settings[name] = small
    return settings


def shrunk(
    architecture: str, auto: Any = transformers.AutoModel, **settings: Any
) -> torch.nn.Module:
    default = transformers.AutoConfig.for_model(architecture)
    config = type(default)(**small_settings(default) | SPECIAL.get(architecture, {}) | settings)
    with contextlib.suppress(AttributeError):
        config.use_cache = False
    model = auto.from_config(config).eval()
    # Their own initial weights are so small, or so regular, that faults would go unseen.
    for parameter in model.parameters():
        spread = 0.1 if parameter.ndim < 2 else parameter[0].numel() ** -0.5
        parameter.data.add_(spread * torch.randn_like(parameter))
    return model


def inputs(architecture: str, batch: int, length: int, *image: int) -> dict[str, torch.Tensor]:
    ids, mask = torch.randint(2, IMAGE_TOKEN, (batch, length)), torch.ones(batch, length).long()
    mask[1:, -2:] = 0
    text, pixels = {"input_ids": ids, "attention_mask": mask}, torch.randn(batch, 3, IMAGE, IMAGE)
    target = {"decoder_input_ids": torch.randint(2, VOCABULARY, (batch, max(length - 3, 1)))}
    if architecture == "llava":
        prompt = torch.cat([torch.full((batch, (IMAGE // 8) ** 2), IMAGE_TOKEN), ids], 1)
        return {"input_ids": prompt, "pixel_values": pixels}
    if architecture in MULTIMODAL:
        return text | {"pixel_values": pixels}
    if architecture in SPEECH_TO_TEXT:
        return {"input_features": torch.randn(batch, 80, 32)} | target
    if architecture in AUDIO:
        return {"input_values": torch.randn(batch, 40 * length)}
    if architecture in VISION:
        return {"pixel_values": torch.randn(batch, 3, *image)}
    return text | target if architecture in TEXT_TO_TEXT else text


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.eval()

    def forward(self, *args: torch.Tensor) -> list[torch.Tensor]:
        results = self.model(**dict(zip(self.names, args)), **self.options)
        if "llava" in self.model.config.model_type:  # its other results go image by image
            return [results.last_hidden_state]
        return tensors([x for name, x in results.items() if name != "past_key_values"])


def verdict(architecture: str) -> tuple[str, str]:
    def build() -> Case:
        feeds = [inputs(architecture, *sizes) for sizes in SIZES]
        example, *others = (tuple(feed.values()) for feed in feeds)
        axes = tuple(map(axes_that_vary, zip(example, *others)))
        model = Positional(shrunk(architecture), list(feeds[0]))
        return Case(model, example, others, (axes,), rtol=1e-3)

    return judge(build, onnxscript_ops.export)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, metavar="architecture")
    quieten()
    counts: collections.Counter[str] = collections.Counter()
    warm_up = inputs("bert", *SIZES[0])  # so that each process finds PyTorch's tracer imported
    onnxscript_ops.export(shrunk("bert"), kwargs=warm_up, verbose=False)
    for architecture in parser.parse_args().architectures:
        status, detail = apart(verdict, architecture)
        counts[status] += 1
        print(architecture, status, detail, sep="\t", flush=True)
    print("#", ", ".join(f"{count} {status}" for status, count in counts.items()))
    sys.exit(bool(set(counts) - {"ok"}))


if __name__ == "__main__":
    main()
