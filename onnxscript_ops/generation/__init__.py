"""`export_for_generation`: a transformers language model as a folder for onnxruntime-genai."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from onnxscript_ops.exporter.pipeline import export

DEFAULT_TARGET = "onnxruntime-contrib"
#: For that target. It is the first opset with RMSNormalization and RotaryEmbedding.
_DEFAULT_OPSET = 23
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
    **options: Any,
) -> Path:
    """Export a transformers language model, with its cache, to a folder for onnxruntime-genai.

    A decoder becomes `model.onnx`, which serves the prompt and each later token. An encoder-decoder
    becomes `encoder.onnx` and `decoder.onnx`. Returns the folder.

    Args:
        model: As `from_pretrained` gave it, or quantized since.
        folder: It is made if need be. Its other files are left alone.
        all_logits: Give logits for every position, and not for each row's last token alone.
        target: As for `export`. The default uses ONNX Runtime's own operators.
        external_data: Whether weights go in a file beside each graph.
        options: Passed to `export`, such as `opset_version` or `verify`.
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
    from onnxscript_ops.generation import genai_config, steps  # they import transformers

    _warn_of_half_precision(model, target)
    if target == DEFAULT_TARGET and options.get("opset_version") is None:
        options["opset_version"] = _DEFAULT_OPSET
    programs = {
        file: export(step, **step.arguments(), target=target, **options)
        for file, step in steps.of(model, all_logits).items()
    }
    config = genai_config.of(model, {file: x.model.graph for file, x in programs.items()})

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as place:
        for file, program in programs.items():
            program.save(Path(place, file), external_data=external_data)
        Path(place, "genai_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        for written in Path(place).iterdir():
            os.replace(written, folder / written.name)
    return folder


def _warn_of_half_precision(model: Any, target: str) -> None:
    if model.dtype in (torch.bfloat16, torch.float16) and "cuda" not in target:
        name = str(model.dtype).removeprefix("torch.")
        warnings.warn(
            f"The model is in {name}, and so is its graph. ONNX Runtime computes in float32 on a "
            "CPU, so it widens the weights when it loads them and casts around each operator: that "
            "is slower than float32, and saves no memory. For a CPU, load the model with "
            "from_pretrained(..., dtype=torch.float32), and quantize it if it is to be small.",
            stacklevel=3,
        )
