"""transformers' cache, to and from the flat list of tensors that a graph has."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import cache_utils

from onnxscript_ops.errors import ExportError
from onnxscript_ops.graph import Dim, Tensor
from onnxscript_ops.numerics.cache import sized
from onnxscript_ops.registry import AsIs, implements


@torch.library.custom_op("onnxscript_ops::with_sizes", mutates_args=())
def with_sizes(past: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """The past itself, with the sizes that the graph is to take it to have.

    A runtime may pass one long buffer as both past and present, so its own length says nothing.
    """
    return past.reshape(batch, past.shape[1], length, past.shape[3]).clone()


@with_sizes.register_fake
def _(past: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    return past.new_empty(batch, past.shape[1], length, past.shape[3])


@implements(with_sizes)
def _translated(past: AsIs, batch: Dim, length: Dim) -> Tensor:
    return sized(past, batch=batch, length=length)


class _Attention(cache_utils.DynamicLayer):
    """A layer's cache that keeps every position, and leaves a sliding window to the mask."""

    keys: torch.Tensor
    #: How many tokens came before this call.
    seen: int

    def get_seq_length(self) -> int:  # the original has a branch for an empty past
        return self.seen if self.keys is None else self.keys.shape[-2]


class _Recurrent(cache_utils.LinearAttentionLayer):
    """A recurrent layer's cache that starts from zeros, where transformers' starts from None."""

    seen: int
    conv_states: dict[int, torch.Tensor]  # type: ignore[assignment]
    recurrent_states: dict[int, torch.Tensor]  # type: ignore[assignment]

    def get_seq_length(self) -> int:
        return self.seen

    def increase_count(self, state_idx: int) -> None:
        """Does nothing, since the mask says how many tokens there have been."""

    def update_conv_state(  # type: ignore[override]
        self, new: torch.Tensor, state_idx: int = 0, **_: object
    ) -> torch.Tensor:
        earlier = self.conv_states[state_idx]
        joined = torch.cat([earlier, new], -1)
        self.conv_states[state_idx] = joined.narrow(-1, new.shape[-1], earlier.shape[-1])
        return joined

    def update_recurrent_state(  # type: ignore[override]
        self, new: torch.Tensor, state_idx: int = 0, **_: object
    ) -> torch.Tensor:
        self.recurrent_states[state_idx] = new.to(self.recurrent_states[state_idx].dtype)
        return self.recurrent_states[state_idx]


class _Hybrid(_Attention, _Recurrent):  # type: ignore[misc]
    pass


class _Compressed(_Attention, cache_utils.DynamicCompressedLayer):
    """A cache that also keeps a summary of each group of tokens, in a place for each token."""

    def update_compressed_states(  # type: ignore[override]
        self,
        states: torch.Tensor,
        counts: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if tail is not None:
            self.compression_tails[name] = tail
        capacity = (self.seen + query_length + group_size - 1) // group_size
        earlier = F.pad(self.compressed_states[name], (0, 0, 0, query_length))
        first = counts.narrow(1, counts.shape[1] - query_length - 1, 1) // group_size
        places = first + torch.arange(states.shape[1], device=states.device)
        whole = earlier.scatter(1, places[..., None].expand_as(states), states)
        self.compressed_states[name] = whole
        return whole.narrow(1, 0, capacity)


_STAND_INS = {
    cache_utils.DynamicLayer: _Attention,
    cache_utils.DynamicSlidingWindowLayer: _Attention,
    cache_utils.LinearAttentionLayer: _Recurrent,
    cache_utils.LinearAttentionAndFullAttentionLayer: _Hybrid,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: _Hybrid,
    cache_utils.DynamicCompressedLayer: _Compressed,
    cache_utils.DynamicSlidingWindowCompressedLayer: _Compressed,
    cache_utils.DummyLayer: cache_utils.DummyLayer,
}
#: The attributes of a layer that hold tensors, and our word for each.
_KINDS = {
    "keys": "key",
    "values": "value",
    "compressed_states": "compressed",
    "conv_states": "conv_state",
    "recurrent_states": "recurrent_state",
    "compression_tails": "tail",
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """One tensor of a cache."""

    layer: int
    kind: str
    #: The shape in the graph, without the batch axis. That of a tensor that grows is (heads, 0,
    #: width).
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The tensor's key, if the layer's attribute holds several.
    entry: int | str | None = None

    @property
    def grows(self) -> bool:
        """Whether the tensor has a place for each token."""
        return self.kind in ("key", "value", "compressed")

    @property
    def axes(self) -> dict[int, str]:
        return {0: "batch_size"} | ({2: "past_sequence_length"} if self.grows else {})

    def name(self, prefix: str) -> str:
        return f"{prefix}.{self.layer}.{self.kind}" + (f".{self.entry}" if self.entry else "")

    def sizes(self, batch: int, length: int) -> tuple[int, ...]:
        return (batch, self.shape[0], length, self.shape[2]) if self.grows else (batch, *self.shape)


def _contents(cache: Any) -> Iterator[tuple[int, str, int | str | None, torch.Tensor]]:
    """Each tensor of a cache, as (layer, attribute, key, tensor)."""
    for index, layer in enumerate(cache.layers):
        for attribute in _KINDS:
            held = getattr(layer, attribute, None)
            for entry, x in held.items() if isinstance(held, dict) else [(None, held)]:
                if x is not None and (attribute not in ("keys", "values") or x.ndim > 1):
                    yield index, attribute, entry, x
    for attribute, held in vars(cache).items():  # a subclass may have a state for each layer
        for index, x in enumerate(held if isinstance(held, list) else ()):
            if isinstance(x, torch.Tensor):
                yield index, attribute, None, x


class Layout:
    """The tensors of one cache, from the model's own after a call."""

    def __init__(self, cache: Any) -> None:
        is_dynamic = isinstance(cache, cache_utils.DynamicCache)
        others = {
            type(x).__name__ for x in getattr(cache, "layers", ()) if type(x) not in _STAND_INS
        }
        if others or not is_dynamic or not (contents := list(_contents(cache))):
            raise ExportError(
                "export_for_generation needs a cache of keys and values, or of recurrent state, "
                f"but this model gives back {', '.join(sorted(others)) or type(cache).__name__}. "
                "Use export, and pass the model's state in and out."
            )
        self._own, self.device = cache, contents[0][3].device
        self._attributes = [attribute for _, attribute, _, _ in contents]
        self._widths = [x.shape[-1] for *_, x in contents]
        self.slots = [self._slot(*content) for content in contents]

    def _slot(self, index: int, attribute: str, entry: int | str | None, x: torch.Tensor) -> Slot:
        kind, shape = _KINDS.get(attribute, "recurrent_state"), tuple(x.shape[1:])
        if kind in ("key", "value"):
            # onnxruntime-genai wants keys and values of one width, so the narrower are padded.
            layer = self._own.layers[index]
            shape = (x.shape[1], 0, max(layer.keys.shape[3], layer.values.shape[3]))
        elif kind == "compressed":
            shape = (1, 0, x.shape[2])
        return Slot(index, kind, shape, x.dtype, entry)

    def names(self, prefix: str) -> list[str]:
        return [slot.name(prefix) for slot in self.slots]

    def example(self, batch: int, length: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [
            torch.randn(slot.sizes(batch, length), generator=generator).to(self.device, slot.dtype)
            for slot in self.slots
        ]

    def cache(self, tensors: Sequence[torch.Tensor], batch: int, length: int) -> Any:
        cache = copy.copy(self._own)
        vars(cache).update({k: list(x) for k, x in vars(cache).items() if isinstance(x, list)})
        cache.layers = [_stand_in(layer, length) for layer in cache.layers]
        for slot, attribute, width, x in zip(self.slots, self._attributes, self._widths, tensors):
            if slot.grows:
                x = with_sizes(x, batch, length)[..., :width]
            else:
                # A runtime may pass one buffer as past and present. This reads it before any write.
                x = x.reshape(slot.sizes(batch, length)) * x.new_full((), torch.sym_min(length, 1))
            if attribute not in _KINDS:
                getattr(cache, attribute)[slot.layer] = x
            elif slot.entry is None:
                setattr(cache.layers[slot.layer], attribute, x)
            else:
                held = getattr(cache.layers[slot.layer], attribute)
                held[slot.entry] = x[:, 0] if slot.kind == "compressed" else x
        return cache

    def tensors(self, cache: Any) -> list[torch.Tensor]:
        found = []
        for slot, (*_, x) in zip(self.slots, _contents(cache), strict=True):
            if slot.kind == "compressed":
                x = x[:, None]
            elif slot.grows and (missing := slot.shape[2] - x.shape[3]):
                x = F.pad(x, (0, missing))
            found.append(x)
        return found


class History(Layout):
    """The tokens so far, as the cache of a model that reads its whole text at each step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slots = [Slot(0, kind, (1, 0, 1), torch.float32) for kind in ("key", "value")]

    def example(self, batch: int, length: int) -> list[torch.Tensor]:
        return [torch.ones(slot.sizes(batch, length), device=self.device) for slot in self.slots]

    def extended(self, past: Sequence[torch.Tensor], ids: torch.Tensor, seen: int) -> torch.Tensor:
        return torch.cat([with_sizes(past[0], ids.shape[0], seen)[:, 0, :, 0].long(), ids], 1)

    def holding(self, ids: torch.Tensor) -> list[torch.Tensor]:
        keys = ids[:, None, :, None].float()
        return [keys, torch.zeros_like(keys)]


def _stand_in(own: Any, seen: int) -> Any:
    """A layer of ours with the settings of the model's own, and none of its tensors."""
    layer: Any = object.__new__(_STAND_INS[type(own)])
    vars(layer).update(
        {k: copy.copy(x) if isinstance(x, dict) else x for k, x in vars(own).items()}
    )
    if hasattr(layer, "keys"):
        layer.keys = layer.values = None
    layer.seen = seen
    return layer
