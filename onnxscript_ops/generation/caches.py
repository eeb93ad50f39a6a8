"""transformers' cache of keys and values, to and from the flat list that a graph has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import cache_utils

from onnxscript_ops.errors import ExportError
from onnxscript_ops.graph import Dim, Tensor
from onnxscript_ops.numerics.cache import sized
from onnxscript_ops.registry import AsIs, implements

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


@torch.library.custom_op("onnxscript_ops::with_sizes", mutates_args=())
def with_sizes(past: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """Says where the graph is to read the sizes of a past from, and computes nothing.

    A runtime may pass one long buffer as both past and present, so its own length says nothing.
    """
    return past.reshape(batch, past.shape[1], length, past.shape[3]).clone()


@with_sizes.register_fake
def _(past: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    return past.new_empty(batch, past.shape[1], length, past.shape[3])


@implements(with_sizes)
def _translated(past: AsIs, batch: Dim, length: Dim) -> Tensor:
    return sized(past, batch=batch, length=length)


class _Layer(cache_utils.DynamicLayer):
    """Keeps every position, even under a sliding window, which is then the mask's work."""

    keys: torch.Tensor

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values

    def get_seq_length(self) -> int:
        return self.keys.shape[-2]  # the original has a branch for an empty past


def _layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if getattr(layer, "keys", True) is not None]


class Layout:
    """The heads and widths of one cache, from the model's own after a call."""

    def __init__(self, cache: Any) -> None:
        layers = _layers(cache) if hasattr(cache, "layers") else []
        others = {type(layer).__name__ for layer in layers if type(layer) not in _PLAIN_LAYERS}
        if others or not layers or type(cache) is not cache_utils.DynamicCache:
            raise ExportError(
                "export_for_generation needs a cache of keys and values, but this model keeps "
                f"{', '.join(sorted(others)) or type(cache).__name__}. Use export, and pass the "
                "model's state in and out."
            )
        self.shapes = [x.shape for layer in layers for x in (layer.keys, layer.values)]
        self.dtype, self.device = layers[0].keys.dtype, layers[0].keys.device

    def names(self, prefix: str) -> list[str]:
        layers = range(len(self.shapes) // 2)
        return [f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value")]

    def _width(self, index: int) -> int:
        """onnxruntime-genai wants keys and values of one width, so the narrower are padded."""
        return max(self.shapes[index][3], self.shapes[index ^ 1][3])

    def example(self, batch: int, length: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        shapes = [(batch, shape[1], length, self._width(i)) for i, shape in enumerate(self.shapes)]
        return [torch.randn(x, generator=generator).to(self.device, self.dtype) for x in shapes]

    def cache(self, tensors: Sequence[torch.Tensor], batch: int, length: int) -> Any:
        tensors = [
            with_sizes(x, batch, length)[..., : shape[3]] for x, shape in zip(tensors, self.shapes)
        ]
        cache = cache_utils.DynamicCache()
        cache.layers = [_Layer(*pair) for pair in zip(tensors[::2], tensors[1::2])]
        return cache

    def tensors(self, cache: Any) -> list[torch.Tensor]:
        found = [x for layer in _layers(cache) for x in (layer.keys, layer.values)]
        missing = [self._width(index) - x.shape[3] for index, x in enumerate(found)]
        return [F.pad(x, (0, count)) if count else x for x, count in zip(found, missing)]
