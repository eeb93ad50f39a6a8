"""Lets the tracer's fake weights pass for the model's real ones."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.control_flow.conversion import TracingFault, current, is_converting
from onnxscript_ops.capture.tracer import regions
from onnxscript_ops.torch_compat import frames, is_traced
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import FakeTensor
from onnxscript_ops.torch_compat.redirection import class_attribute, replaced

_PLAIN = {torch.Tensor, torch.nn.Parameter}


@contextlib.contextmanager
def adapting(model: torch.nn.Module) -> Iterator[None]:
    kinds = set(map(type, (*model.parameters(), *model.buffers())))
    with (
        attributes_of_weights(),
        classes_of_weights() if kinds - _PLAIN else contextlib.nullcontext(),
        optimizers_on_fakes(),
        conversions_of_modules(),
    ):
        yield


def real_behind(x: object) -> torch.Tensor | None:
    """The weight or the input that a fake stands for."""
    return current().recording.real.get(id(x), (None, None))[1] if is_converting() else None


@patch("A fake lacks the attributes of its tensor, and the methods of its class.")
def attributes_of_weights() -> Iterator[None]:
    def of_real(x: FakeTensor, name: str) -> Any:
        real = real_behind(x)
        if real is None or frames.model_behind(sys._getframe(1)) is None:
            return object.__getattribute__(x, name)
        if name in vars(real):
            return vars(real)[name]
        found = inspect.getattr_static(type(real), name)
        return found.__get__(x, type(real)) if hasattr(found, "__get__") else found

    with replaced(FakeTensor, "__getattr__", of_real):
        yield


@patch("A fake is no instance of its weight's class.")
def classes_of_weights() -> Iterator[None]:
    def apparent_class(x: FakeTensor) -> type:
        frame: Any = sys._getframe(1)
        frame = frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame
        real = real_behind(x)
        return type(x if real is None or frames.model_behind(frame) is None else real)

    with class_attribute(FakeTensor, apparent_class):
        yield


@patch("An optimizer holds the real parameters, so that its step would miss the traced ones.")
def optimizers_on_fakes() -> Iterator[None]:
    zero_grad, step = Optimizer.zero_grad, contextlib.ExitStack()

    def zeroed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        with _holding_fakes(optimizer):
            zero_grad(optimizer, *args, **kwargs)

    with (
        step,
        register_optimizer_step_pre_hook(lambda x, *_: step.enter_context(_holding_fakes(x))),
        register_optimizer_step_post_hook(lambda *_: step.close()),
        replaced(Optimizer, "zero_grad", zeroed),
    ):
        yield


@contextlib.contextmanager
def _holding_fakes(optimizer: Optimizer) -> Iterator[None]:
    def exchange(others: dict[int, torch.Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [others.get(id(x), x) for x in group["params"]]
        state = [(others.get(id(x), x), held) for x, held in optimizer.state.items()]
        optimizer.state.clear()
        optimizer.state.update(state)

    held = {id(x) for group in optimizer.param_groups for x in group["params"] if not is_traced(x)}
    weights = current().recording.weights if is_converting() else []
    pairs = [(x, real) for x in weights if id(real := real_behind(x)) in held and real is not None]
    exchange({id(real): fake for fake, real in pairs})
    try:
        yield
    finally:
        exchange({id(fake): real for fake, real in pairs})


@patch("`Module.to` fails on fake weights, even where it has nothing to convert.")
def conversions_of_modules() -> Iterator[None]:
    plain = torch.nn.Module._apply

    def converted(module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
        weights = [*module.parameters(recurse), *module.buffers(recurse)]
        if not any(map(is_traced, module.parameters(recurse))):
            return plain(module, convert, recurse)
        with regions.untraced(), torch._C.DisableTorchFunction():
            if all(convert(x) is x for x in weights):
                return module
        what, way_out = "it converts its own weights", "convert them before the export"
        raise TracingFault(failures.refusal(frames.deciding_line(), what, way_out))

    with replaced(torch.nn.Module, "_apply", converted):
        yield
