"""`export_for_generation`: a transformers language model as a folder for onnxruntime-genai."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from onnxscript_ops import errors
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter.narrowing import Narrowing
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.lowering.contrib import drop_query_counts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_TARGET = "onnxruntime-contrib"
#: The default opset for the default target: the first with RMSNormalization and RotaryEmbedding.
_DEFAULT_OPSET = 23
_OLDEST_TRANSFORMERS = (5, 27)
#: Arguments of `export` that follow from the model.
_FIXED = """args kwargs f input_names output_names dynamic_shapes dynamic_axes state export_params
keep_initializers_as_inputs""".split()


def export_for_generation(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    all_logits: bool = False,
    target: str = DEFAULT_TARGET,
    external_data: bool = True,
    text_only: bool = False,
    example_inputs: Mapping[str, torch.Tensor] | None = None,
    samples: Iterable[object] | None = None,
    **options: Any,
) -> Path:
    """Export a transformers language model, with its cache, to a folder for onnxruntime-genai.

    A decoder becomes `model.onnx`, which serves the prompt and each later token. An encoder-decoder
    becomes `encoder.onnx` and `decoder.onnx`. A tower for images or audio gets a graph of its own.
    Returns the folder.

    Args:
        model: As `from_pretrained` gave it, or quantized since.
        folder: It is made if need be. Its other files are left alone.
        all_logits: Give logits for every position, and not for each row's last token alone.
        target: As for `export`. The default uses ONNX Runtime's own operators.
        external_data: Whether weights go in files beside the graphs.
        text_only: Leave out the model's towers for images and audio.
        example_inputs: What the model's processor gives for some images or audio. A tower needs it
            if its inputs do not follow from the configuration.
        samples: For `precision`: prompts, or an encoder's inputs, each as a tensor or as the
            tokenizer returns it. By default the model writes a text of its own.
        options: Passed to `export`, such as `precision` or `opset_version`. `verify` also decodes
            in onnxruntime-genai, beside `model.generate`.
    """
    if fixed := [name for name in _FIXED if name in options]:
        raise TypeError(f"export_for_generation sets `{fixed[0]}` itself: use export to choose it.")
    if not all(hasattr(model, name) for name in ("config", "generate", "generation_config")):
        raise TypeError(
            f"{type(model).__name__} is not a transformers model that generates: load it with "
            "AutoModelForCausalLM, AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq."
        )
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot write into {folder}: it is not a folder.")
    goal = Narrowing.goal(options.pop("precision", None), samples, options.pop("tolerance", None))
    _require_transformers()
    from onnxscript_ops.generation import (
        caches,
        genai_config,
        parts,
        prompts,
        rehearsal,
        verification,
    )
    from onnxscript_ops.generation import folder as saving  # these import transformers

    if options.get("verify"):
        verification.require_the_runtime()
    _warn_of_half_precision(model, target)
    if target == DEFAULT_TARGET and options.get("opset_version") is None:
        options["opset_version"] = _DEFAULT_OPSET
    graphs = parts.of(cast("PreTrainedModel", model), all_logits, text_only, example_inputs or {})
    parts.decoder_of(graphs).settings.announce_beams(is_narrowed=goal is not None)
    rehearsal.hold(graphs)
    if isinstance(parts.decoder_of(graphs).layout, caches.History):
        errors.warn(
            f"{type(model).__name__} gives back no transformers Cache, so the graph reads the "
            "whole text again for each token, as model.generate does with use_cache=False. That is "
            "slow for long texts."
        )
    programs, measured = {}, prompts.options(graphs, goal, samples) if goal else {}
    for file, step in graphs.items():
        arguments: dict[str, Any] = step.arguments() | measured.get(file, {})
        with step.explaining():
            programs[file] = export(step, **arguments, target=target, **options)
    _refuse_if_it_cannot_decode(model, list(programs.values())[-1])
    for program in programs.values():
        drop_query_counts(program.model.graph)  # Node and browsers have ONNX Runtime 1.30
    config = genai_config.of(
        parts.decoder_of(graphs), {file: x.model.graph for file, x in programs.items()}
    )

    with saving.replacing(folder) as drafts:
        saving.write_graphs({file: x.model for file, x in programs.items()}, drafts, external_data)
        (drafts / saving.CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        if options.get("verify"):
            verification.verify(drafts, graphs, verification.tolerance_for(model, goal))
    return folder


def _require_transformers() -> None:
    import transformers

    found = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise ExportError(
            f"export_for_generation needs transformers 5, from {oldest}, but {found} is installed: "
            f"pip install 'transformers>={oldest}'."
        )


def _refuse_if_it_cannot_decode(model: torch.nn.Module, decoder: torch.onnx.ONNXProgram) -> None:
    """Refuse a decoder whose checks rule out a single token, as the example has several."""
    for entry in getattr(decoder, "assumptions", ()):
        if not entry.raises and entry.condition in ("sequence_length != 1", "sequence_length > 1"):
            raise ExportError(
                f"{type(model).__name__} takes another path for a single token, at {entry.source}, "
                "and one graph cannot hold both. Use export on each path."
            )


def _warn_of_half_precision(model: Any, target: str) -> None:
    if model.dtype in (torch.bfloat16, torch.float16) and "cuda" not in target:
        name = str(model.dtype).removeprefix("torch.")
        errors.warn(
            f"The model is in {name}, and so is its graph. ONNX Runtime computes in float32 on a "
            "CPU, so it widens the weights when it loads them and casts around each operator: that "
            "is slower than float32, and saves no memory. For a CPU, load the model with "
            "from_pretrained(..., dtype=torch.float32), and quantize it if it is to be small."
        )
