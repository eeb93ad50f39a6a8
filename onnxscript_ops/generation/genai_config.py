"""`genai_config.json`, which tells onnxruntime-genai about the graphs of a folder."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_ops.lowering.rewriting import readers

_CONTEXT_NAMES = ("max_target_positions", "max_position_embeddings", "max_seq_len")
#: The runtime wants a limit, even for a model with relative positions.
_UNLIMITED_CONTEXT = 8192
#: The settings that transformers and the runtime share, with transformers' defaults.
_SEARCH = {
    "do_sample": False,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}


def of(model: Any, graphs: dict[str, ir.Graph]) -> dict[str, Any]:
    config, settings = model.config.get_text_config(decoder=True), model.generation_config
    file, graph = list(graphs.items())[-1]
    pasts = [x for x in graph.inputs if str(x.name).startswith("past_key_values.")]
    _, heads, _, width = _shape(pasts[0])
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    context = next((n for n in limits if n and n > 0), _UNLIMITED_CONTEXT)
    decoder: dict[str, Any] = {
        "filename": file,
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_hidden_layers": len(pasts) // 2,
        "num_key_value_heads": heads,
        "inputs": {"input_ids": "input_ids", **_names("past", "past_key_values")},
        "outputs": {"logits": "logits", **_names("present", "present")},
    }
    described = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": _shape(graph.outputs[0])[2],
        "decoder": decoder,
        **_special_tokens(settings),
    }
    if model.main_input_name == "input_features":  # the one kind of encoder that the runtime runs
        decoder["inputs"] |= _names("cross_past", "cross")
        described |= {"type": "whisper", "encoder": _audio_encoder(graphs["encoder.onnx"])}
    search = {
        name: default if (given := getattr(settings, name, None)) is None else given
        for name, default in _SEARCH.items()
    }
    shares = not model.config.is_encoder_decoder and all(map(_is_updated_in_place, pasts))
    search |= {"max_length": context, "past_present_share_buffer": shares}
    return {"model": described, "search": search}


def _shape(value: ir.Value) -> list[Any]:
    return list(value.shape or ())


def _names(role: str, prefix: str) -> dict[str, str]:
    return {f"{role}_{part}_names": f"{prefix}.%d.{part}" for part in ("key", "value")}


def _special_tokens(settings: Any) -> dict[str, Any]:
    ends = settings.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    padding = next((n for n in (settings.pad_token_id, *ends) if n is not None), None)
    tokens = {
        "bos_token_id": settings.bos_token_id,
        "eos_token_id": ends or None,
        "pad_token_id": padding,
    }
    return {name: token for name, token in tokens.items() if token is not None}


def _audio_encoder(graph: ir.Graph) -> dict[str, Any]:
    return {
        "filename": "encoder.onnx",
        "hidden_size": _shape(graph.outputs[0])[2],
        "inputs": {"audio_features": graph.inputs[0].name},
        "outputs": {"encoder_hidden_states": graph.outputs[0].name}
        | _names("cross_present", "cross"),
    }


def _is_updated_in_place(past: ir.Value) -> bool:
    """Whether only GroupQueryAttention reads it, which lets past and present be one buffer."""
    return [node.op_type for node in readers(past)] == ["GroupQueryAttention"]
