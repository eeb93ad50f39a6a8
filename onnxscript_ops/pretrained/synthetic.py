"""Samples for a user who gives none. They have the statistics of real ones, and no meaning."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from torch import Tensor

_IMAGE_SIZES = [(240, 320), (240, 320), (300, 260), (256, 256), (256, 256), (256, 256)]
_SECONDS = [1.5, 1.5, 2.3, 0.9, 0.9, 0.9]


def texts() -> list[str]:
    return Path(__file__).with_name("texts.txt").read_text("utf-8").splitlines()


def images() -> list[Tensor]:
    """Pictures in bytes, as height by width by colour."""
    generator = torch.Generator().manual_seed(0)
    return [_discs(height, width, generator) for height, width in _IMAGE_SIZES]


def sounds(rate: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [_voice(seconds, rate, generator) for seconds in _SECONDS]


def _discs(height: int, width: int, generator: torch.Generator) -> Tensor:
    """A picture of overlapping discs, which has the edges and spectrum of a photograph."""
    y, x = torch.arange(height)[:, None] / width, torch.arange(width) / width
    image = torch.rand(3, generator=generator).repeat(height, width, 1)
    for count, (top, left, grey, slope, *tint) in enumerate(
        torch.rand(120, 7, generator=generator).tolist()
    ):
        radius = 0.5 / (1 + count) ** 0.7
        down = y - top * height / width
        inside = down**2 + (x - left) ** 2 < radius**2
        shade = (0.4 * (slope - 0.5) * down / radius)[..., None]
        image = torch.where(inside[..., None], 0.6 * grey + 0.4 * torch.tensor(tint) + shade, image)
    grain = 0.02 * torch.randn(height, width, 3, generator=generator)
    return (255 * (image + grain).clamp(0, 1)).to(torch.uint8)


def _voice(seconds: float, rate: int, generator: torch.Generator) -> Tensor:
    """The harmonics of a wandering pitch under three moving formants, in syllables, with breath."""
    count = int(seconds * rate)

    def wandering(low: float, high: float) -> Tensor:
        knots = low + (high - low) * torch.rand(1, 1, int(8 * seconds) + 2, generator=generator)
        return torch.nn.functional.interpolate(knots, count, mode="linear")[0, 0]

    pitch, harmonics = wandering(100, 180), torch.arange(1, 22)[:, None]
    formants = wandering(300, 800), wandering(900, 2200), wandering(2400, 3200)
    gains = torch.stack([1 / (1 + ((harmonics * pitch - x) / 90) ** 2) for x in formants]).sum(0)
    waves = torch.sin(2 * math.pi * harmonics * pitch.cumsum(0) / rate)
    voiced = (gains * waves / harmonics.sqrt()).sum(0) * wandering(-0.4, 1).relu()
    breath = torch.randn(count, generator=generator) * (0.002 + wandering(-0.1, 0.04).relu())
    return 0.3 * voiced + breath
