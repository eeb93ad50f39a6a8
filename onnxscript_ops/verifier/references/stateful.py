"""A model whose state is among the inputs and outputs of its graph, as a reference."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops import capture
from onnxscript_ops.capture.state import KEYWORD, State
from onnxscript_ops.capture.state.attributes import Attribute
from onnxscript_ops.torch_compat import pytree


class Stateful(torch.nn.Module):
    """Takes the state by keyword, and returns `(output, next state)`.

    With `calls`, it ignores that state: the model is called so many times, and keeps its own.
    """

    def __init__(self, model: Any, state: State, calls: int = 0) -> None:
        super().__init__()
        self.model = model = capture.as_module(model)
        self.calls = calls
        self.state = State(model)
        self.state.tells_first_call = state.tells_first_call
        for (_, name, path), held in state.held.items():
            module = model.get_submodule(path.removesuffix(name).removesuffix("."))
            self.state.held[Attribute(module, name, path)] = held

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.calls:
            with self.state.carried():
                return self.model(*args, **kwargs)
        del kwargs[KEYWORD]
        self.state.load(self.state.initial())
        for _ in range(self.calls):
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            output = self.model(*copies[0], **copies[1])
        return output, self.state.current()
