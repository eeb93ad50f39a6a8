"""The FakeQuantize modules of quantization-aware training, with their settings fixed."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from onnxscript_ops.capture.quantized import packed
from onnxscript_ops.errors import ExportError


class _Stored(torch.nn.Module):
    """Gives a weight that was quantized beforehand, so that the file holds integers."""

    def __init__(self, weight: packed.Weight) -> None:
        super().__init__()
        self.stored = weight

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return self.stored.dequantize()


def _is_fake_quantizer(module: Any) -> bool:
    """Whether the module is a plain FakeQuantize, of torch.ao or of torchao."""
    names = {kind.__name__ for kind in type(module).__mro__}
    forward = type(module).forward if "FakeQuantize" in names else None
    return forward is not None and forward.__module__.startswith(("torch.ao.", "torchao."))


def edits(modules: dict[str, torch.nn.Module], weights: packed.Weights) -> Iterator[packed.Edit]:
    for path, module in modules.items():
        if _is_fake_quantizer(module):
            yield module, "forward", _fixed(module, path)
    for module in modules.values():
        if (weight := _quantized_weight(module)) is not None:
            packed.define_operators()
            yield module, "weight_fake_quant", _Stored(packed.Weight(weight, weights))


def _fixed(module: Any, path: str) -> Any:
    """A FakeQuantize module's `forward`, without the branches on its flags."""
    if module.observer_enabled.item() and "FixedQParams" not in type(module).__name__:
        raise ExportError(
            f"The observer of `{path}` is on, even in eval mode, so its scale changes with every "
            "call. Call model.apply(torch.ao.quantization.disable_observer) first, or convert it."
        )
    if not module.fake_quant_enabled.item():
        return lambda x: x
    scale, zero = _parameters(module)
    observer = module.activation_post_process
    limits = {"quant_min": observer.quant_min, "quant_max": observer.quant_max}
    if module.is_per_channel:
        axis = module.ch_axis
        return lambda x: torch.fake_quantize_per_channel_affine(x, scale, zero, axis, **limits)
    return lambda x: torch.fake_quantize_per_tensor_affine(x, scale, zero, **limits)


def _parameters(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point.

    A fused module derives them in each call, from its observed range.
    """
    if "Fused" in type(module).__name__:
        module = copy.deepcopy(module)
        module(torch.zeros(module.activation_post_process.min_val.numel(), 1).to(module.scale))
    return module.scale.detach().clone(), module.zero_point.detach().clone()


@torch.no_grad()
def _quantized_weight(layer: Any) -> torch.Tensor | None:
    """What the quantizer of one of torch.ao's training layers makes of its weight."""
    quantizer, norm = getattr(layer, "weight_fake_quant", None), getattr(layer, "bn", None)
    if quantizer is None or not _is_fake_quantizer(quantizer):
        return None
    if not layer.forward.__module__.startswith("torch.ao.nn.") or (norm and norm.training):
        return None
    if not quantizer.fake_quant_enabled.item() or layer.weight.dtype != torch.float32:
        return None
    scale, zero = _parameters(quantizer)
    if quantizer.dtype not in packed.STORAGE or zero.is_floating_point():
        return None
    weight = layer.weight
    if norm is not None:
        factors = norm.weight / torch.sqrt(norm.running_var + norm.eps)
        weight = weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
    weight = _fixed(quantizer, "")(weight)
    if quantizer.is_per_channel:
        return torch.quantize_per_channel(weight, scale, zero, quantizer.ch_axis, quantizer.dtype)
    return torch.quantize_per_tensor(weight, scale.item(), int(zero), quantizer.dtype)
