"""Whatever the user calls a model, as an nn.Module."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops import torch_adapter
from onnxscript_ops.errors import ExportError


class _Function(torch.nn.Module):
    """A plain function as a module, with the function's own signature."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function
        self.eval()


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ExportError(
            "torch.export cannot capture TorchScript: pass the nn.Module that it was made from."
        )
    if not callable(model):
        raise TypeError(
            f"model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if isinstance(model, torch.nn.Module):
        return torch_adapter.uncompiled(model)
    return _Function(model)
