"""Quantized modules and weights, in a form that torch.export can capture.

Each of PyTorch's ways to quantize is restated in what it calls the reference form: integer weights
in plain buffers, and float operators between quantize and dequantize calls. pt2e's models have that
form already.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from onnxscript_ops.capture.quantized import fake_quantization, kernels, packed, subclasses


class _Called(torch.nn.Module):
    """Wraps a GraphModule, whose graph torch.export would interpret without calling `forward`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.forward, self.training = model, model.forward, model.training


@contextlib.contextmanager
def capturable(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The model in the reference form. It is changed in place, and put back afterwards."""
    modules = dict(model.named_modules())
    weights = packed.Weights()
    edits = [
        *subclasses.edits(modules, weights),
        *fake_quantization.edits(modules, weights),
        *packed.edits(modules, weights),
    ]
    if any(map(packed.is_converted, modules.values())):
        model = _Called(model) if isinstance(model, torch.fx.GraphModule) else model
        edits.append((model, "forward", kernels.in_reference_form(model.forward)))
    with contextlib.ExitStack() as stack:
        for module, name, value in edits:
            stack.enter_context(_replaced(module, name, value))
        yield model


@contextlib.contextmanager
def _replaced(module: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    """Set an attribute, whether it was a parameter, a buffer, a submodule or none of them."""
    attributes = vars(module)
    before = dict(attributes)
    for registry in ("_parameters", "_buffers", "_modules"):
        attributes[registry] = {key: x for key, x in before[registry].items() if key != name}
    attributes.pop(name, None)
    try:
        if isinstance(value, torch.Tensor):
            module.register_buffer(name, value)
        else:
            setattr(module, name, value)
        yield
    finally:
        attributes.clear()
        attributes.update(before)
