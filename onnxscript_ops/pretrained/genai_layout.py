"""The folder that onnxruntime-genai loads. `generation` writes it, and the runtime checks it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import export_for_generation, media
from onnxscript_ops.generation.scores import Scores
from onnxscript_ops.generation.settings import Settings
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained import decoders, inputs
from onnxscript_ops.pretrained.calling import first_call
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.options import Options
from onnxscript_ops.pretrained.parts import Call, held_to
from onnxscript_ops.pretrained.samples import Samples
from onnxscript_ops.pretrained.summary import Row
from onnxscript_ops.verifier.errors import one_line

CONFIG = "genai_config.json"
#: A graph may hide the tokens that the generation settings forbid, with logits below this.
_HIDDEN = -1e9
#: The ways out that `export_for_generation` names, and what stands for each here.
_ADVICE = {
    "text_only=True": "that is --task text-generation",
    "model.generation_config.": "take it out of generation_config.json in a local copy",
}


class GenaiLayout:
    def __init__(self, checkpoint: Checkpoint, samples: Samples) -> None:
        if not checkpoint.generates:
            raise CheckpointError(
                f"That layout is for models that generate, and {checkpoint.architecture} does not."
            )
        self._calls = _calls(checkpoint, samples)
        processors = checkpoint.processors
        owned = {media.IMAGE: processors.images, media.AUDIO: processors.audio}
        towers = [x for x in checkpoint.towers if owned[x] is not None]
        made = inputs.for_towers(checkpoint, samples, towers) if checkpoint.towers else {}
        self._example = {name: x for each in made.values() for name, x in each[0].items()}

    def write(self, checkpoint: Checkpoint, goal: Goal, folder: Path, options: Options) -> None:
        if goal.precision != "float32":
            given: list[object] = [
                next(iter(x.inputs.values())) for x in held_to(self._calls, goal)
            ]
            options = options | Options(
                precision=goal.precision, tolerance=goal.tolerance, samples=given
            )
        model, text_only = checkpoint.model, checkpoint.is_for_text
        try:
            with warnings.catch_warnings(record=True) as warned:
                export_for_generation(
                    model,
                    folder,
                    text_only=text_only,
                    example_inputs=self._example,
                    metadata=False,
                    **options,
                )
        except ExportError as error:
            if not (advice := [y for x, y in _ADVICE.items() if x in str(error)]):
                raise
            raise CheckpointError(f"{error} For a checkpoint, {advice[0]}.") from error
        checkpoint.notes += [str(x.message) for x in warned if x.category is UserWarning]

    def release_model(self) -> None:
        """Does nothing, since this layout holds no model."""

    def check(self, folder: Path, goal: Goal) -> list[Row]:
        return [_check(folder, held_to(self._calls, goal), goal.tolerance)]


@torch.no_grad()
def _calls(checkpoint: Checkpoint, samples: Samples) -> list[Call]:
    """For each sample, the decoder's `tokens` and any source, and the logits that follow them."""
    if not checkpoint.is_encoder_decoder and len(inputs.kinds_taken(checkpoint)) > 1:
        checkpoint.notes.append("The error is that for text alone.")
        batches, count = inputs.for_text(checkpoint, samples)
    else:
        batches = inputs.batches(checkpoint, samples)
        count = inputs.sample_count(checkpoint, samples, batches)
    decoders.require_trained(checkpoint, batches[0])
    model, calls = checkpoint.model, []
    for index, batch in enumerate(batches):
        for row in inputs.rows_of(batch):
            if checkpoint.is_encoder_decoder:
                encoded = first_call(model.get_encoder(), **row).last_hidden_state
                tokens, logits = decoders.greedy(model, {"encoder_hidden_states": encoded})
            else:
                tokens, row = row["input_ids"], {}
                logits = first_call(model, input_ids=tokens, use_cache=False).logits
            last = {"logits": _biased(checkpoint, logits[0, -1])}
            calls.append(Call(row | {"tokens": tokens}, last, index < count))
    return calls


def _biased(checkpoint: Checkpoint, logits: Tensor) -> Tensor:
    """The logits with the biases of the generation settings, which the graph adds too."""
    bias = Scores(Settings(checkpoint.model, len(logits), all_logits=False)).bias
    return logits.clone() if bias is None else logits + bias


def _check(folder: Path, calls: Sequence[Call], tolerance: float) -> Row:
    """Check all the graphs as one row, since the runtime runs them together."""
    graphs = sorted(folder.glob("*.onnx"))
    size = sum(x.stat().st_size for x in folder.glob("*.onnx*"))
    tolerance *= 1 + (len(calls[0].inputs) > 1)  # an encoder's error adds to its decoder's
    try:
        errors = list(map(_error, _logits(folder, calls), calls))
    except Exception as failure:  # the two runtimes' errors have no narrower base
        error, fault = math.inf, f"it does not run: {one_line(failure)}"
    else:
        error = max(errors)
        fault = f"the logits for sample {errors.index(error) + 1} differ" * (error > tolerance)
    return Row(" + ".join(x.name for x in graphs) or CONFIG, size, error, tolerance, fault)


def _error(logits: Tensor, call: Call) -> float:
    expected = call.outputs["logits"]
    if len(logits) == len(expected) + 1 and logits[-1] < _HIDDEN:  # a spare end token
        logits = logits[:-1]
    is_shown = ~(logits < _HIDDEN)
    if not is_shown.any() or logits.shape != expected.shape:
        return math.inf
    return relative_error(logits[is_shown], expected[is_shown])


def _logits(folder: Path, calls: Sequence[Call]) -> list[Tensor]:
    """The runtime's logits for each call. The last token comes alone, so that it uses the cache."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # stops its reports over the network
    import onnxruntime_genai as genai

    runtime, found, encoder = genai.Model(str(folder)), [], None
    for call in calls:
        source = {name: x.numpy() for name, x in call.inputs.items()}
        tokens = source.pop("tokens").astype(np.int32)
        if source and "input_features" not in source:  # the one encoder that the runtime runs
            encoder = encoder or onnxruntime.InferenceSession(folder / "encoder.onnx")
            results = zip((x.name for x in encoder.get_outputs()), encoder.run(None, source))
            source = {f"encoder_{name}": x for name, x in source.items() if "mask" in name}
            source |= {name: x for name, x in results if name.startswith("cross.")}
        parameters = genai.GeneratorParams(runtime)
        parameters.set_search_options(
            max_length=tokens.shape[1] + 1, min_length=0, num_beams=1, num_return_sequences=1
        )
        generator = genai.Generator(runtime, parameters)
        for name, array in source.items():
            generator.set_model_input(name, array)
        is_whole = tokens.shape[1] == 1 or "input_features" in source  # Whisper takes one prompt
        for piece in [tokens] if is_whole else [tokens[:, :-1], tokens[:, -1:]]:
            generator.append_tokens(np.ascontiguousarray(piece))
        found.append(torch.tensor(generator.get_logits()).float()[0, -1])
    return found
