"""What generation must know about a model's rotary embeddings."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from onnxscript_ops.generation.lending import lent


def _parameters(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The rotary parameters: one set, or one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [x for x in given.values() if isinstance(x, dict)] or [given]


def _kinds(config: PreTrainedConfig) -> set[str]:
    return {x.get("rope_type", "default") for x in _parameters(config)}


def scaled_context(config: PreTrainedConfig, context: int) -> int:
    """The context with what scaling adds, which `max_position_embeddings` often leaves out."""
    scaled = [
        int((x.get("original_max_position_embeddings") or context) * (x.get("factor") or 1))
        for x in _parameters(config)
        if x.get("rope_type") in ("linear", "dynamic", "yarn")
    ]
    return max([context, *scaled])


def short_context(model: PreTrainedModel) -> int | None:
    """The length past which `model.generate` computes the cache again, with the long factors."""
    config = model.config.get_text_config(decoder=True)
    prepare = getattr(type(model), "prepare_inputs_for_generation", None)
    if _kinds(config) == {"default"} or prepare is GenerationMixin.prepare_inputs_for_generation:
        return None
    return getattr(config, "original_max_position_embeddings", None)


def modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [
        module
        for module in model.modules()
        if hasattr(module, "rope_type")
        and "position_ids" in inspect.signature(module.forward).parameters
    ]


def depends_on_length(model: PreTrainedModel) -> bool:
    return bool(_kinds(model.config.get_text_config(decoder=True)) & {"dynamic", "longrope"})


@contextlib.contextmanager
def at(embeddings: list[torch.nn.Module], positions: Tensor) -> Iterator[None]:
    """Have the embeddings rotate every row by the one row of `positions`."""

    def shared(x: object) -> object:
        if isinstance(x, Tensor) and not x.is_floating_point() and x.ndim == 2:
            return positions
        return x

    def replace(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        return tuple(map(shared, args)), {name: shared(x) for name, x in kwargs.items()}

    with contextlib.ExitStack() as stack:
        for module in embeddings:
            stack.enter_context(module.register_forward_pre_hook(replace, with_kwargs=True))
        yield


@contextlib.contextmanager
def without_memory(embeddings: list[Any], positions: Tensor) -> Iterator[None]:
    """Give each embedding that scales with the length its frequencies for this call.

    Left to themselves they store the frequencies, and a graph keeps nothing between calls.
    """
    with contextlib.ExitStack() as stack:
        for module in embeddings:
            if module.rope_type not in ("dynamic", "longrope"):
                continue
            compute, length = ROPE_INIT_FUNCTIONS[module.rope_type], positions.max() + 1
            if module.rope_type == "dynamic":
                frequencies = compute(module.config, positions.device, seq_len=length)[0]
            else:
                short = module.config.rope_parameters["original_max_position_embeddings"]
                long = compute(module.config, positions.device, seq_len=short + 1)[0]
                frequencies = torch.where(length > short, long, module.original_inv_freq)
            stack.enter_context(lent(module, "inv_freq", frequencies))
            stack.enter_context(lent(module, "rope_type", "default"))
        yield
