"""The folder that Transformers.js and fastembed load."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained import checking, decoders, encoders, graphs, inputs, towers
from onnxscript_ops.pretrained.checkpoint import Checkpoint
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.options import Options
from onnxscript_ops.pretrained.parts import Part, held_to
from onnxscript_ops.pretrained.samples import Samples
from onnxscript_ops.pretrained.source import Json
from onnxscript_ops.pretrained.summary import Row


class HubLayout:
    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint, samples: Samples) -> None:
        self._parts = _parts(checkpoint, samples)

    def write(self, checkpoint: Checkpoint, goal: Goal, folder: Path, options: Options) -> None:
        for part in self._parts:
            with towers.explaining(part):
                checkpoint.notes += graphs.write(part, goal, folder, options)
        if any(name.startswith("past_ssm.") for part in self._parts for name in part.axes):
            _name_mamba_layers(folder)

    def release_model(self) -> None:
        for part in self._parts:
            for each in filter(None, (part, part.plainer)):
                each.module = torch.nn.Module()

    def check(self, folder: Path, goal: Goal) -> list[Row]:
        rows = []
        for part in self._parts:
            file = graphs.file_of(part.name, goal.precision)
            calls = held_to(graphs.as_written(part, folder / file).calls, goal)
            bounded = 1 if part.has_cache and goal.precision != "float32" else None
            rows.append(checking.check(folder, file, calls, goal, bounded))
        return rows


def _parts(checkpoint: Checkpoint, samples: Samples) -> list[Part]:
    # Transformers.js goes by the class's name, even for text alone.
    is_split = checkpoint.architecture.endswith("ForConditionalGeneration")
    if checkpoint.towers and (is_split or not checkpoint.is_for_text):
        return towers.parts(checkpoint, samples)
    is_decoder = checkpoint.generates and not checkpoint.is_encoder_decoder
    if is_decoder and "input_ids" in checkpoint.accepted:
        inputs.refuse_untaken(checkpoint, samples, ["texts"])
        return decoders.parts(checkpoint, *inputs.for_text(checkpoint, samples))
    if checkpoint.generates and len(kinds := inputs.kinds_taken(checkpoint)) > 1:
        raise CheckpointError(
            f"The encoder of {checkpoint.architecture} takes {' and '.join(kinds)} together, which "
            "the hub's layout is not written for: give onnxscript_ops.export an example."
        )
    batches = inputs.batches(checkpoint, samples)
    count = inputs.sample_count(checkpoint, samples, batches)
    if checkpoint.generates:
        return decoders.parts(checkpoint, batches, count)
    return [encoders.part(checkpoint, batches, count)]


@contextlib.contextmanager
def _editing_settings(folder: Path) -> Iterator[Json]:
    settings = json.loads((folder / "config.json").read_text("utf-8"))
    yield settings
    (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _name_mamba_layers(folder: Path) -> None:
    """Give layers the older names, by which Transformers.js finds a Mamba layer's state."""
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    with _editing_settings(folder) as settings:
        for key in settings.keys() & {"layer_types", "layers_block_type"}:
            settings[key] = settings[key] and [older.get(kind, kind) for kind in settings[key]]


def declare_external_data(folder: Path, files: set[str]) -> None:
    """Count the data files in the configuration, since Transformers.js fetches only those."""
    counts = {
        Path(name).name: sum(other.startswith(f"{name}_data") for other in files)
        for name in sorted(files)
        if f"{name}_data" in files
    }
    if counts:
        with _editing_settings(folder) as settings:
            settings["transformers.js_config"] = {"use_external_data_format": counts}
