"""What a sentence-transformers checkpoint does after its transformer, read from its files."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.source import Json, Source

#: Each mode, with its switch in older files. Those join their results in this order.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}
_DENSE_SETTINGS = {"in_features", "out_features", "bias", "activation_function"}


@dataclasses.dataclass(frozen=True)
class Modules:
    """The entries of `modules.json`: each one's kind, and where its files are."""

    kinds: list[str]
    places: list[Source]

    @classmethod
    def of(cls, source: Source) -> Modules:
        entries = source.json("modules.json") or []
        if not isinstance(entries, list) or not all(
            isinstance(x, dict) and {"type", "path"} <= x.keys() for x in entries
        ):
            raise CheckpointError(
                f"The modules.json of {source.name} is not a list of entries with type and path."
            )
        kinds = [
            x["type"].rpartition(".")[2]
            if x["type"].startswith("sentence_transformers.")
            else x["type"]
            for x in entries
        ]
        return cls(kinds, [source.inside(entry["path"]) for entry in entries])

    @property
    def pools(self) -> bool:
        is_known = set(self.kinds[2:]) <= _AFTER_POOLING
        return self.kinds[:2] == ["Transformer", "Pooling"] and is_known

    def files(self, source: Source) -> dict[str, Path]:
        """What sentence-transformers needs of the checkpoint, beside the graph."""
        names = ["modules.json", "config_sentence_transformers.json"]
        found = {name: source.file(name) for name in names}
        found["sentence_bert_config.json"] = self.places[0].file("sentence_bert_config.json")
        for kind, place in zip(self.kinds[1:], self.places[1:]):
            if kind != "Normalize" and place.subfolder:
                found[f"{place.subfolder}/config.json"] = place.file("config.json")
            if kind in ("Dense", "LayerNorm"):
                weights = _weights_file(place)
                found[f"{place.subfolder}/{weights.name}"] = weights
        return {name: path for name, path in found.items() if path}


class Pooling(nn.Module):
    """Turns the embeddings of the tokens into that of the sentence."""

    def __init__(self, modules: Modules) -> None:
        super().__init__()
        place = modules.places[1]
        settings = _settings(place)
        modes = settings.get("pooling_mode") or [x for x in _MODES if settings.get(_MODES[x])]
        self.modes = [modes] if isinstance(modes, str) else modes
        if not self.modes or set(self.modes) - set(_MODES):
            raise CheckpointError(f"{place.name} pools by {self.modes}, not by {list(_MODES)}.")
        self.includes_prompt = settings.get("include_prompt", True)
        self.layers = nn.ModuleList(map(_layer, modules.kinds[2:], modules.places[2:]))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = torch.cat([_pooled(mode, tokens, mask) for mode in self.modes], 1)
        return functools.reduce(lambda x, layer: layer(x), self.layers, pooled)


def _pooled(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    weights = mask[..., None].to(tokens.dtype)
    places = torch.arange(mask.shape[1])
    if mode in ("cls", "lasttoken"):  # the padding may be on either side
        index = mask.argmax(1) if mode == "cls" else (places * mask).amax(1)
        return tokens.gather(1, index[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, -torch.inf).amax(1)
    if mode == "weightedmean":
        weights = weights * (places[:, None] + 1)
    count = weights.sum(1).clamp(min=1e-9)
    return (tokens * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


def _layer(kind: str, place: Source) -> nn.Module:
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else nn.Identity()
    settings, path = _settings(place), _weights_file(place)
    with place.explained():
        is_pickle = path.suffix == ".bin"
        weights = (
            torch.load(path, "cpu", weights_only=True)
            if is_pickle
            else safetensors.torch.load_file(path)
        )
        layer = nn.Sequential()
        if kind == "LayerNorm":
            layer.add_module("norm", nn.LayerNorm(settings["dimension"]))
        else:
            sizes = settings["in_features"], settings["out_features"]
            layer.add_module("linear", nn.Linear(*sizes, settings.get("bias", True)))
            layer.add_module("activation_function", _activation(place, settings))
        layer.load_state_dict(weights)
    return layer


def _activation(place: Source, settings: Json) -> nn.Module:
    """A dense layer's activation.

    The file may name any object, but only PyTorch's layers are taken.
    """
    for name in settings.keys() - _DENSE_SETTINGS:
        if settings[name] not in (None, False, "sentence_embedding"):
            raise CheckpointError(f"A dense layer of {place.name} sets {name}, which is not known.")
    path = settings.get("activation_function", "torch.nn.Tanh")
    found = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise CheckpointError(f"A dense layer of {place.name} calls {path}, not one of torch.nn.")
    return found()


def _settings(place: Source) -> Json:
    if (settings := place.json("config.json")) is None:
        raise CheckpointError(f"{place.name} lacks {place.subfolder}/config.json.")
    return settings


def _weights_file(place: Source) -> Path:
    if path := place.file("model.safetensors") or place.file("pytorch_model.bin"):
        return path
    raise CheckpointError(f"{place.name} lacks the weights of {place.subfolder}.")
