"""The towers of a model that takes images or audio beside its text.

A tower makes features, one for each placeholder token in the prompt. A second graph puts them in
those places, and the decoder takes them there instead of the tokens' embeddings. So the table of
embeddings, which the head often shares, stays in the decoder alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from onnxscript_ops.errors import ExportError
from onnxscript_ops.generation import steps
from onnxscript_ops.generation.checks import require, scalar


@dataclasses.dataclass(frozen=True)
class Medium:
    #: The medium's name in transformers, as in `get_image_features`, and in the runtime.
    name: str
    part: str
    #: A pattern for the argument of `forward` that carries the medium.
    argument: str
    #: The input that tells the runtime how many features there will be.
    count: str


IMAGE = Medium("image", "vision", r"(image_)?pixel_values|image_patches", "num_image_tokens")
AUDIO = Medium("audio", "speech", r"(audio_)?input_(features|values)", "audio_sizes")
WAY_OUT = "\n  What to do: pass text_only=True for a folder that takes text alone."


def refusal(model: PreTrainedModel, medium: Medium, reason: str) -> ExportError:
    return ExportError(
        f"{type(model).__name__} has a {medium.part} tower, which cannot be exported: {reason}"
        + WAY_OUT
    )


def taken_by(model: PreTrainedModel) -> list[Medium]:
    accepted = inspect.signature(model.forward).parameters
    configs = {IMAGE: "vision_config", AUDIO: "audio_config"}
    return [
        medium
        for medium, config in configs.items()
        if any(re.fullmatch(medium.argument, name) for name in accepted)
        and getattr(model.config, config, True) is not None
    ]


class _WholeBatch(torch.overrides.TorchFunctionMode):
    """Makes `list(features)` a list of one. An entry for each image would fix their number."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func in (Tensor.unbind, Tensor.__len__) and args[0].ndim == 3 and not any(args[1:]):
            return 1 if func is Tensor.__len__ else args[:1]
        return func(*args, **(kwargs or {}))


class Tower(steps.Step):
    def __init__(self, model: PreTrainedModel, medium: Medium, given: Mapping[str, Tensor]) -> None:
        super().__init__(model)
        self.medium, self.method = medium, f"get_{medium.name}_features"
        token = getattr(model.config, f"{medium.name}_token_id", None)
        if token is None or not hasattr(self._owner(), self.method):
            raise refusal(model, medium, "its features do not take the place of tokens.")
        self.token: int = token
        taken = inspect.signature(getattr(self._owner(), self.method)).parameters
        example = {name: x.to(model.device) for name, x in given.items() if name in taken}
        self.is_given = any(re.fullmatch(medium.argument, name) for name in example)
        self.varies = self.is_given
        self.example = example if self.is_given else self._made_up(taken)
        self.keeps_batch = False
        try:
            with torch.no_grad():
                found = self(list(self.example.values()))[0]
            self.count, self.width = found.shape
        except Exception as error:
            advice = "" if self.is_given else " Pass what its processor gives as example_inputs."
            reason = f"it fails on the example, with {type(error).__name__}: {error}.{advice}"
            raise refusal(model, medium, reason) from error
        with torch.no_grad(), contextlib.suppress(Exception), _WholeBatch():
            self.keeps_batch = torch.equal(self(list(self.example.values()))[0], found)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except ExportError as error:
            raise refusal(self.model, self.medium, str(error)) from error

    def _owner(self) -> torch.nn.Module:
        return self.model.base_model if hasattr(self.model.base_model, self.method) else self.model

    def _made_up(self, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Tensor]:
        taken = list(parameters)
        required = [name for name, x in parameters.items() if x.default is x.empty]
        config = self.model.config
        if self.medium is IMAGE and hasattr(getattr(config, "vision_config", None), "image_size"):
            return {taken[0]: steps.images(self.model, config.vision_config, steps.BATCH)}
        if self.medium is IMAGE and hasattr(config, "patch_size"):  # it takes patches as they are
            self.varies, width = True, config.patch_size**2 * config.num_channels
            return {taken[0]: steps.noise(self.model, steps.BATCH, steps.SOURCE, width)}
        hearing = getattr(config, "audio_config", config)
        if self.medium is AUDIO and hasattr(hearing, "max_source_positions"):
            sizes = steps.BATCH, hearing.num_mel_bins, 2 * hearing.max_source_positions
            mask = torch.ones(sizes[0], sizes[2], dtype=torch.int64, device=self.model.device)
            masks = [x for x in taken[1:] if x in required and x.endswith("mask")]
            return {taken[0]: steps.noise(self.model, *sizes)} | {x: mask.clone() for x in masks}
        reason = "its inputs are not known. Pass what its processor gives as example_inputs."
        raise refusal(self.model, self.medium, reason)

    def arguments(self) -> dict[str, Any]:
        auto = torch.export.Dim.AUTO
        axes = [
            dict.fromkeys(range(x.ndim), auto) if self.varies else {0: f"{self.medium.name}s"}
            for x in self.example.values()
        ]
        return {
            "args": (list(self.example.values()),),
            "dynamic_shapes": (axes,),
            "input_names": list(self.example),
            "output_names": [f"{self.medium.name}_features"],
        }

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _WholeBatch() if self.keeps_batch else contextlib.nullcontext():
            found = getattr(self._owner(), self.method)(**dict(zip(self.example, inputs)))
        if isinstance(found, ModelOutput):
            found = found.get("pooler_output", found[0])
        joined = found if isinstance(found, Tensor) else torch.cat(list(found))
        return [joined.flatten(0, -2).to(self.model.dtype)]


class Blind(steps.Step):
    """An empty tower for images, which the runtime wants even if a model takes only audio."""

    def __init__(self, model: PreTrainedModel, width: int) -> None:
        super().__init__(model)
        self.width = width

    def arguments(self) -> dict[str, Any]:
        example = torch.zeros(1, dtype=torch.int64)
        names = {"input_names": ["num_image_tokens"], "output_names": ["image_features"]}
        return {"args": (example,), **names}

    def forward(self, counts: Tensor) -> list[Tensor]:
        counts = require(counts, counts.sum() == 0, "no image is given to a model of audio")
        return [counts.to(self.model.dtype).expand(1, self.width)[:0]]


class Placer(steps.Step):
    """Gives each placeholder token its features, and the other tokens zeros."""

    def __init__(self, model: PreTrainedModel, towers: Sequence[Tower]) -> None:
        super().__init__(model)
        self.width = towers[0].width
        tokens = {tower.medium: tower.token for tower in towers}
        self.placeholders = {IMAGE: -1} | tokens
        video = getattr(model.config, "video_token_id", None)
        self.video = None if video in tokens.values() else video

    def arguments(self) -> dict[str, Any]:
        ids, features = torch.zeros_like(self.tokens(steps.PAST + steps.SOURCE)), []
        for row, token in enumerate(self.placeholders.values()):
            ids[row, : steps.TOKENS + row] = token
            features.append(steps.noise(self.model, steps.TOKENS + row, self.width))
        names = [f"{medium.name}_features" for medium in self.placeholders]
        axes = [{0: f"{medium.name}_tokens"} for medium in self.placeholders]
        return {
            "args": (ids, features),
            "dynamic_shapes": ({0: "batch_size", 1: "sequence_length"}, axes),
            "input_names": ["input_ids", *names],
            "output_names": ["inputs_embeds"],
        }

    def forward(self, ids: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        if self.video is not None:
            holds = (scalar(ids.shape[1]) == 1) | (ids != self.video).all()
            ids = require(ids, holds, "the prompt has no video")
        rows, start = torch.zeros_like(ids), 1
        for (medium, token), given in zip(self.placeholders.items(), features):
            is_place = is_placeholder(ids, [token]).long()
            condition = f"the first prompt has a placeholder token for each {medium.name} feature"
            is_place = require(is_place, is_place.sum() == given.shape[0], condition)
            rows = rows + is_place * (is_place.flatten().cumsum(0).view_as(ids) + (start - 1))
            start += given.shape[0]
        table = torch.cat([features[0].new_zeros(1, self.width), *features])
        return [torch.nn.functional.embedding(rows, table)]


def is_placeholder(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    """Which ids are placeholders. A token that comes alone was generated, and is never one."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    for token in tokens:
        found = found | (ids == token)
    return found & (scalar(ids.shape[1]) > 1)


def marks(step: steps.Step, ids: Tensor, towers: Mapping[Medium, int]) -> dict[str, Tensor]:
    """What a processor adds to say where the images are, for a model that attends across them."""
    if IMAGE not in towers:
        return {}
    # Gemma 3 marks them so. Elsewhere `token_type_ids` tells a prompt from its answer.
    is_gemmas = hasattr(step.model.config, "mm_tokens_per_image")
    name = "token_type_ids" if is_gemmas else "mm_token_type_ids"
    if name in step.accepted:
        return {name: is_placeholder(ids, [towers[IMAGE]]).long()}
    if "token_type_ids" in step.accepted:
        raise refusal(step.model, IMAGE, "the runtime does not give `token_type_ids`.")
    return {}
