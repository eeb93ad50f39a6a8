"""TorchScript's modules and functions, as ordinary ones."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from onnxscript_ops.capture.overrides.decompiler import as_python
from onnxscript_ops.torch_compat import on_real_tensors, torchscript


class Unscripted(torch.nn.Module):
    """An ordinary module with the weights, children, attributes and methods of a scripted one."""

    def __init__(self, compiled: Any, wrapper: Any = None) -> None:
        super().__init__()
        vars(self).update(_compiled=compiled, _wrapper=wrapper)
        parameters, buffers, children = torchscript.members(compiled)
        for name, x in parameters.items():
            with on_real_tensors():
                self._parameters[name] = torch.nn.Parameter(x.detach(), x.requires_grad)
        self._buffers.update(buffers)
        for name, child in children.items():
            self._modules[name] = Unscripted(child)
        self.training = getattr(compiled, "training", False)
        if wrapper is not None:  # the hooks of children are part of the graph
            self.forward = self.__getattr__("forward")
            self._forward_pre_hooks.update(wrapper._forward_pre_hooks)
            self._forward_hooks.update(wrapper._forward_hooks)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        compiled, wrapper = vars(self).get("_compiled"), vars(self).get("_wrapper")
        if compiled is not None and (method := torchscript.method(compiled, name)):
            return types.MethodType(as_python(method), self)
        found = getattr(compiled if wrapper is None else wrapper, name)
        return types.MethodType(found.__func__, self) if inspect.ismethod(found) else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in vars(self):  # a child, which Python code calls
            return self.__getattr__("forward")(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def unscripted(module: torch.jit.ScriptModule) -> Unscripted:
    return Unscripted(torchscript.compiled(module), module)


@contextlib.contextmanager
def adapting(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        ordinary: dict[Any, Unscripted] = {}
        for parent in [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]:
            for name, child in parent._modules.items():
                if isinstance(child, torch.jit.ScriptModule):
                    ordinary[child] = ordinary.get(child) or unscripted(child)
                    stack.enter_context(mock.patch.dict(parent._modules, {name: ordinary[child]}))
        stack.enter_context(torchscript.torchscript_calls(_call))
        yield


def _call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(compiled, torchscript.ScriptMethod):  # of a module that is not the model's
        args = Unscripted(compiled.owner), *args
    return as_python(compiled)(*args, **kwargs)
