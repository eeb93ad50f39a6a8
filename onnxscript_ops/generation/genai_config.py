"""`genai_config.json`, which tells onnxruntime-genai about the graphs of a folder."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxscript_ops.generation import parts
from onnxscript_ops.lowering.rewriting import readers

#: The runtime computes the cache again after these short contexts, for a model of that type.
_RECOMPUTING_TYPES = {4096: "phi3", 8192: "phi3small"}


def of(step: parts.Decoder | parts.CrossDecoder, graphs: dict[str, ir.Graph]) -> dict[str, Any]:
    config, settings = step.model.config.get_text_config(decoder=True), step.settings
    file, graph = list(graphs.items())[-1]
    pasts = [x for x in graph.inputs if str(x.name).startswith("past_key_values.")]
    pasts = [x for x in pasts if str(x.name).endswith((".key", ".value"))]
    _, heads, _, width = _shape(pasts[0])
    query_heads = getattr(config, "num_attention_heads", heads)
    decoder: dict[str, Any] = {
        "filename": file,
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": query_heads if isinstance(query_heads, int) else heads,
        "num_hidden_layers": len(pasts) // 2,
        "num_key_value_heads": heads,
        "inputs": {"input_ids": "input_ids", **_names("past", "past_key_values")},
        "outputs": {"logits": "logits", **_names("present", "present")},
    }
    described = {
        "type": "decoder",
        "context_length": settings.context,
        "vocab_size": _shape(graph.outputs[0])[2],
        "decoder": decoder,
        **settings.tokens(),
    }
    shares = False
    if isinstance(step, parts.Decoder):
        described["type"] = _RECOMPUTING_TYPES.get(step.short_context or 0, "decoder")
        attended = pasts[:-2] if step.packing.has_state else pasts
        shares = all(map(_is_updated_in_place, attended))
    elif step.model.main_input_name == "input_features":  # the one encoder that the runtime runs
        decoder["inputs"] |= _names("cross_past", "cross")
        described |= {"type": "whisper", "encoder": _audio_encoder(graphs["encoder.onnx"])}
    if "embedding.onnx" in graphs:
        decoder["hidden_size"] = _shape(graphs["embedding.onnx"].outputs[0])[2]
        described |= _towers(graphs)
    return {"model": described, "search": settings.search() | {"past_present_share_buffer": shares}}


def _shape(value: ir.Value) -> list[Any]:
    return list(value.shape or ())


def _names(role: str, prefix: str) -> dict[str, str]:
    return {f"{role}_{part}_names": f"{prefix}.%d.{part}" for part in ("key", "value")}


def _towers(graphs: dict[str, ir.Graph]) -> dict[str, Any]:
    """The towers' configuration, under a model type for which the runtime has its plain loop."""
    described = {
        "type": "gemma3",
        "vision": {"filename": "vision.onnx"},
        "embedding": {"filename": "embedding.onnx"},
    }
    if "speech.onnx" in graphs:
        speech = {"filename": "speech.onnx", "config_filename": "audio_processor_config.json"}
        described |= {"type": "phi4mm", "speech": speech}
    return described


def _audio_encoder(graph: ir.Graph) -> dict[str, Any]:
    return {
        "filename": "encoder.onnx",
        "hidden_size": _shape(graph.outputs[0])[2],
        "inputs": {"audio_features": graph.inputs[0].name},
        "outputs": {"encoder_hidden_states": graph.outputs[0].name}
        | _names("cross_present", "cross"),
    }


def _is_updated_in_place(past: ir.Value) -> bool:
    """Whether GroupQueryAttention extends the past, which lets past and present be one buffer.

    The model reads it only through a Reshape, so a Slice is our check of its last token.
    """
    return [x.op_type for x in readers(past) if x.op_type != "Slice"] == ["GroupQueryAttention"]
