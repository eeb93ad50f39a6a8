"""Export every architecture that transformers registers, shrunk and with random weights.

An architecture counts if one rule shrinks it, and PyTorch then runs it on plain inputs. It is
traced at batch 1, and compared with PyTorch there and at two other batches and lengths.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks import verdicts
from benchmarks.case import Case, Wrapped, tensors

MOST_WEIGHTS, VOCABULARY = 2e7, 128
#: The batch and the length. The first is traced.
SIZES = [(1, 12), (3, 9), (2, 17)]
#: A pattern on a configuration's attribute, and the most that it may be.
SMALL = {
    r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers?|depth": 4,
    r"hidden_size|d_model|n_embd|dim|emb(ed)?_dim|embedding_size|projection_(dim|size)": 64,
    r".*intermediate_size.*|.*ffn_dim|d_ff|ffn_hidden_size|dim_ff|d_inner": 96,
    r"num_attention_heads|n_heads?|num_heads|.*_attention_heads|num_key_value_heads": 4,
    r".*head_dim|d_kv|d_head|rotary_dim|.*lora_rank|kv_channels|mamba_d_head|mamba_d_state": 16,
    r"mamba_n_heads|mamba_num_heads|linear_num_(key|value)_heads": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|n_group": 2,
    r"topk_group|first_k_dense_replace|(mamba_)?n_groups|(pad|bos|eos)_token_id": 1,
    r"(decoder_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window|(mamba_)?chunk_size": 6,
    r"image_size": 64,
}


def small_settings(config: Any, limits: Mapping[str, int]) -> dict[str, Any]:
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and value:
            inner = getattr(config, name)
            settings[name] = small_settings(inner, limits)
            settings[name] |= {"model_type": inner.model_type} if inner.model_type else {}
        for pattern, most in limits.items():
            if re.fullmatch(pattern, name) and type(value) is int and value > most:
                settings[name] = most
    return settings


def shrunk(
    architecture: str,
    auto: Any = transformers.AutoModel,
    limits: Mapping[str, int] = SMALL,
    **settings: Any,
) -> Any:
    default = transformers.AutoConfig.for_model(architecture)
    config = type(default)(**small_settings(default, limits) | settings)
    with torch.device("meta"):
        count = sum(x.numel() for x in auto.from_config(config).parameters())
    assert count < MOST_WEIGHTS, "the rule does not shrink it"
    torch.manual_seed(0)
    model = auto.from_config(config).float().eval()
    # Their own initial weights are so small, or so regular, that faults would go unseen.
    for weight in model.parameters():
        if weight.is_floating_point():
            spread = 0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5
            weight.data.add_(spread * torch.randn_like(weight))
    return model


def inputs(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    ids, mask = torch.randint(3, 30, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -1:] = 0
    side = getattr(getattr(config, "vision_config", config), "image_size", 64)
    known = {
        "input_ids": ids,
        "pixel_values": torch.randn(batch, 3, *([side] * 2 if isinstance(side, int) else side)),
        "input_values": torch.randn(batch, 500 * length),
    }
    given = {model.main_input_name: known[model.main_input_name]}
    if "input_ids" in given and "attention_mask" in takes:
        given["attention_mask"] = mask
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.randint(3, 30, (batch, length - 2))
    if hasattr(model, "logit_scale"):  # it matches texts with images
        given |= {name: known[name] for name in ("input_ids", "pixel_values")}
    return given


def build(architecture: str, **settings: Any) -> Case:
    model = shrunk(architecture, **settings)
    feeds = [inputs(model, *sizes) for sizes in SIZES]
    names = list(feeds[0])
    called = Wrapped(model, lambda model, *args: tensors(model(**dict(zip(names, args)))[0]))
    example, *others = (tuple(feed.values()) for feed in feeds)
    with torch.no_grad():
        torch.testing.assert_close(called(*example), called(*example))  # some are random
        for args in others:
            called(*args)
    axes = tuple(map(verdicts.axes_that_vary, zip(example, *others)))
    return Case(called, example, others, (axes,), rtol=1e-3, rms_tol=1e-4)


def main() -> None:
    options = verdicts.sweep_parser("benchmarks.sweep", __doc__).parse_args()
    models = {name: functools.partial(build, name) for name in MODEL_MAPPING_NAMES}
    verdicts.sweep(models, options, first=models["llama"])


if __name__ == "__main__":
    main()
