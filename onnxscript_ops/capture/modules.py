"""Whatever the user calls a model, as an nn.Module."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from onnxscript_ops.capture.overrides import decompiler, torchscript
from onnxscript_ops.capture.tracer import session


class _Function(torch.nn.Module):
    """A plain function as a module, with the function's own signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        self.eval()


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.jit.ScriptModule):
        return torchscript.unscripted(model)
    if isinstance(model, torch.jit.ScriptFunction):
        return _Function(decompiler.as_python(model))
    if not callable(model):
        raise TypeError(
            f"model must be an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    if isinstance(model, torch.nn.Module):
        return session.uncompiled(model)
    return _Function((lambda *args: model(*args)) if inspect.isbuiltin(model) else model)


@contextlib.contextmanager
def keywords_spelled_out(module: torch.nn.Module, keywords: Iterable[str]) -> Iterator[None]:
    """Give `forward` a parameter for each keyword: PyTorch 2.13 has no axes under `**kwargs`."""
    forward = module.forward
    signature = inspect.signature(forward)
    named = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    collected = [key for key in keywords if key not in {p.name for p in named}]
    if not collected or len(named) == len(signature.parameters):
        yield
        return

    def spelled_out(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    added = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in collected]
    spelled_out.__signature__ = signature.replace(parameters=named + added)  # type: ignore[attr-defined]
    with mock.patch.object(module, "forward", spelled_out):
        yield
