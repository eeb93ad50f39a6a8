"""Every model builder of torchvision, at its full size."""

from __future__ import annotations

import functools

import torch
from torchvision import models

from benchmarks.case import Case
from benchmarks.libraries.building import IMAGE_SIZES, case, images

#: Models that take one size of image or clip, by the start of their names.
_FIXED = {"vit": (224, 224), "maxvit": (224, 224), "mvit": (16, 224, 224)}
_LARGER = [(1, 128, 160), (2, 160, 128)]


def _classifier(name: str) -> Case:
    size = _FIXED.get(name.split("_")[0])
    return case(models.get_model(name), images, [(1, *size), (2, *size)] if size else _LARGER)


def _quantized(name: str) -> Case:
    made = case(models.get_model(name, quantize=True), images, _LARGER)
    made.rtol = 0.05  # one step of int8
    return made


def _segmenter(name: str) -> Case:
    return case(models.get_model(name, weights_backbone=None), images, IMAGE_SIZES)


def _video(name: str) -> Case:
    size = _FIXED.get(name.split("_")[0])
    sizes = [(1, *size), (2, *size)] if size else [(1, 16, 224, 224), (2, 24, 256, 224)]
    is_small = not size and name != "s3d"
    return case(
        models.get_model(name), images, [(1, 4, 32, 64), (2, 8, 64, 32)] if is_small else sizes
    )


def _flow(name: str) -> Case:
    def call(model: torch.nn.Module, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return model(first, second, num_flow_updates=2)[-1]

    return case(models.get_model(name), lambda *size: images(*size) + images(*size), _LARGER, call)


def _detector(name: str) -> Case:
    """Random weights give scores that all but tie, so only the scores have a defined order."""
    limits = {} if name.startswith("ssd") else {"min_size": 96, "max_size": 128}
    model = models.get_model(name, weights_backbone=None, num_classes=3, **limits)

    def call(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return model([batch[0], batch[0].flip(2)])[0]["scores"][:5]

    return case(model, images, [(1, 72, 96), (1, 100, 60)], call)


_FAMILIES = {
    models: _classifier,
    models.quantization: _quantized,
    models.segmentation: _segmenter,
    models.video: _video,
    models.optical_flow: _flow,
    models.detection: _detector,
}
MODELS = {
    f"torchvision.{name}": functools.partial(build, name)
    for module, build in _FAMILIES.items()
    for name in models.list_models(module)
}
