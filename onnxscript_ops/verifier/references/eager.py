"""The user's own model, run as Python. Unlike its captured program, it assumes nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops.capture import reference
from onnxscript_ops.capture.effects import journal
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.tracer import session
from onnxscript_ops.torch_compat import pytree
from onnxscript_ops.verifier.difference import Tolerance, measure, worst
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.references.replay import Replay, autocasting, map_tensors


class EagerModel:
    """Takes the arguments that the captured program takes. `example` is `(args, kwargs)`."""

    def __init__(self, model: Any, replay: Replay, example: Any) -> None:
        if not callable(model) or isinstance(model, torch.onnx.ONNXProgram):
            raise InputError(f"model must be a module or a function, not {type(model).__name__}.")
        self._model = session.uncompiled(model)
        self._replay, self._example = replay, example
        self._autocast: torch.dtype | None = None

    def run(self, arguments: Sequence[Any], watcher: Any = None) -> list[Any]:
        """The results, flattened. The model, the arguments and the random generator are left as
        they were. `watcher` is a context manager to enter around the call itself."""
        try:
            return self._call(arguments, watcher, grad=False)
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
        return self._call(arguments, watcher, grad=True)  # it takes derivatives

    def follow_autocast(self, arguments: Sequence[Any]) -> None:
        """Find the autocast setting that fits the export, which does not record it."""
        if len(self._replay.possible_autocasts) == 1:
            return
        try:
            captured = _tensors(self._replay.run(arguments))
        except Exception:
            return  # the check itself reports that

        def distance(dtype: torch.dtype | None) -> tuple[bool, float]:
            self._autocast = dtype
            try:
                pairs = zip(_tensors(self.run(arguments)), captured, strict=True)
                return False, worst([measure(*pair, Tolerance()) for pair in pairs]).relative
            except Exception:
                return True, 0

        self._autocast = min(self._replay.possible_autocasts, key=distance)

    def _call(self, arguments: Sequence[Any], watcher: Any, grad: bool) -> list[Any]:
        opened = self._replay.program.call_spec.in_spec.unflatten(map_tensors(_copy, arguments))
        args, kwargs = objects.closed(_in_order_of(self._example, opened), opened)
        with journal.undone(self._model):
            with (
                reference.uncompiled(grad),
                autocasting(self._replay.device, self._autocast),
            ):
                torch.default_generator.manual_seed(0)  # as the captured program is run
                with watcher or contextlib.nullcontext():
                    result = self._model(*args, **kwargs)
            leaves = pytree.tree_leaves(objects.opened_outputs(result))
            return [map_tensors(torch.clone, map_tensors(torch.detach, x)) for x in leaves]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _tensors(results: list[Any]) -> list[torch.Tensor]:
    return [x.cpu() for x in results if isinstance(x, torch.Tensor)]


def _in_order_of(example: Any, opened: Any) -> Any:
    """The example with its dicts in the order of `opened`, which is that of the export."""
    if type(example) is dict and type(opened) is dict:
        return {key: _in_order_of(example[key], opened[key]) for key in opened}
    if type(example) in (list, tuple):
        return type(example)(map(_in_order_of, example, opened))
    return example
