"""A checkpoint, loaded: the model in float32, its processors, and any pooling."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import cast

import torch
import transformers
from torch import Tensor

from onnxscript_ops.generation import media
from onnxscript_ops.pretrained import tasks
from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.pooling import Modules, Pooling
from onnxscript_ops.pretrained.processors import Processors
from onnxscript_ops.pretrained.source import Json, Source


@dataclasses.dataclass
class Checkpoint:
    name: str
    model: transformers.PreTrainedModel
    processors: Processors
    #: The weights that the class has and the checkpoint lacks.
    missing: list[str]
    #: Whether the task asks for text alone, of a model that may take more.
    is_for_text: bool = False
    pooling: Pooling | None = None
    #: Other files for the folder, by their names there.
    files: dict[str, Path] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def architecture(self) -> str:
        return type(self.model).__name__

    @property
    def accepted(self) -> Collection[str]:
        return inspect.signature(self.model.forward).parameters

    @property
    def generates(self) -> bool:
        return self.model.can_generate()

    @property
    def towers(self) -> list[media.Medium]:
        """What a decoder takes beside text, whether or not the task asks for it."""
        is_decoder = self.generates and not self.is_encoder_decoder
        return media.taken_by(self.model) if is_decoder else []

    @property
    def is_encoder_decoder(self) -> bool:
        return getattr(self.model.config, "is_encoder_decoder", False)

    def fill_missing(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        tensors = self.model.state_dict()
        for name in self.missing:
            if tensors[name].is_floating_point():
                tensors[name].uniform_(0, 0.1, generator=generator)

    def trained(self, compute: Callable[[], Mapping[str, Tensor]]) -> list[str]:
        """The results that do not depend on missing weights. The first must be among them."""
        results = compute()

        def repeated() -> list[str]:
            again = compute()
            return [
                x for x in results if torch.allclose(results[x], again[x], 0, 0, equal_nan=True)
            ]

        if not results or repeated() != list(results):
            reason = "draws random numbers at each call" if results else "gives no tensor"
            raise CheckpointError(f"{self.architecture} {reason}, so it cannot be checked.")
        if not self.missing:
            return list(results)
        self.fill_missing(seed=1)
        kept = repeated()
        self.fill_missing(seed=0)
        if next(iter(results)) not in kept:
            more = f" and {len(self.missing) - 1} more" * (len(self.missing) > 1)
            raise CheckpointError(
                f"{self.name} lacks weights that {self.architecture} needs ({self.missing[0]}"
                f"{more}), so its results would be random: choose the task that it was trained for."
            )
        if lost := ", ".join(name for name in results if name not in kept):
            self.notes.append(f"The graph leaves out {lost}: the checkpoint lacks weights for it.")
        return kept

    def save_settings(self, folder: Path) -> None:
        """Write all that a folder has beside its graphs."""
        self.processors.save(folder)
        if self.processors.tokenizer is not None and not (folder / "tokenizer.json").exists():
            self.notes.append(
                "The tokenizer exists only in Python, so the folder has no tokenizer.json."
            )
        for name, path in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        settings = json.loads(self.model.config.to_json_string())
        settings["architectures"] = [self.architecture]
        settings.pop("transformers.js_config", None)  # it is about other graphs than these
        (folder / "config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        if self.generates:
            self.model.generation_config.to_json_file(folder / "generation_config.json")

    def fingerprint(self) -> str:
        """A digest that is equal for two loads of the same class, settings and weights."""
        settings = self.model.config.to_diff_dict() | {"transformers_version": None}
        digest = hashlib.sha256(f"{self.architecture} {sorted(settings.items())}".encode())
        for module in filter(None, (self.model, self.pooling)):
            for tensor in module.state_dict().values():
                if type(tensor) is Tensor:  # a quantized one has no plain bytes
                    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def load(source: Source, task: str | None) -> Checkpoint:
    modules = Modules.of(source)
    home = modules.places[0] if modules.kinds[:1] == ["Transformer"] else source
    home.require_readable()
    config = tasks.configuration(home)
    pools = modules.pools and task in (None, "feature-extraction", "sentence-similarity")
    left_out = "" if pools else ", ".join(modules.kinds[1:])
    if pools:
        loader = tasks.for_embeddings(config)
    elif task:
        loader = tasks.for_task(task, config)
    elif left_out:
        raise CheckpointError(
            f"{source.name} passes its transformer's results through {left_out}, which cannot be "
            "exported: name a --task, such as feature-extraction, for the transformer alone."
        )
    else:
        loader = tasks.named_by(home, config)
    processors = Processors.of(home, config.model_type)  # before the long download
    model, missing = _model(loader, home, config)
    checkpoint = Checkpoint(source.name, model.eval(), processors, missing)
    checkpoint.is_for_text = task in tasks.OF_TEXT_ALONE
    checkpoint.fill_missing(seed=0)
    if pools:
        checkpoint.pooling, checkpoint.files = Pooling(modules).eval(), modules.files(source)
        if not checkpoint.pooling.includes_prompt:
            checkpoint.notes.append(
                "sentence_embedding pools every token. With a prompt, which this checkpoint leaves "
                "out of the pooling, pool last_hidden_state yourself."
            )
    elif left_out:
        checkpoint.notes.append(f"The graph ends before the checkpoint's {left_out}.")
    if source.unknown:
        checkpoint.notes.append(
            "The hub could not be reached, so the checkpoint is taken to lack what the cache "
            f"lacks: {', '.join(sorted(source.unknown))}."
        )
    return checkpoint


def _model(
    loader: tasks.Loader, source: Source, config: transformers.PreTrainedConfig
) -> tuple[transformers.PreTrainedModel, list[str]]:
    """The loaded model, and the names of its missing weights."""
    with source.explained():
        loaded = loader.from_pretrained(
            source.name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # its own error points to a log, which is silenced
            **source.options,
        )
    model, found = cast(tuple[transformers.PreTrainedModel, Json], loaded)
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise CheckpointError(
            f"The config.json of {source.name} does not fit its weights: {name} is {list(stored)}, "
            f"and {type(model).__name__} would have {list(wanted)}."
        )
    return model, sorted(found["missing_keys"])
