"""The ONNXProgram that `export` returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from onnxscript_ops.exporter import saving
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.lowering.weights import Rearranged
from onnxscript_ops.torch_adapter import pytree


class Program(torch.onnx.ONNXProgram):
    """It saves atomically, knows what became of each weight, and keeps the stock optimizer away."""

    def __init__(
        self,
        model: ir.Model,
        captured: torch.export.ExportedProgram,
        weights: dict[str, Rearranged],
        just_captured: bool,
    ) -> None:
        super().__init__(model, captured)
        # torch.onnx.testing.assert_onnx_program fails on any other.
        self._capture_strategy = "TorchExportNonStrictStrategy" if just_captured else None
        self._weights = weights
        specs = captured.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Takes the model's own arguments, or the graph's inputs alone."""
        given = pytree.tree_leaves((args, self._in_captured_order(kwargs)))
        if len(given) != len(self._arguments):
            return super().__call__(*given)
        inputs = []
        for value, argument in zip(given, self._arguments):
            if not isinstance(argument, ConstantArgument):
                inputs.append(value)
            elif isinstance(value, torch.Tensor) or value != argument.value:
                raise ValueError(
                    f"`{argument.name}` is a constant of the graph, which was exported with "
                    f"{argument.value!r}: pass it as a tensor when you export, if it is to vary."
                )
        return super().__call__(*inputs)

    def _in_captured_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        examples = self.exported_program and self.exported_program.example_inputs
        order = [name for name in (examples[1] if examples else ()) if name in kwargs]
        return {name: kwargs[name] for name in (*order, *kwargs)}

    def save(self, destination: str | os.PathLike[str], **options: Any) -> None:
        write = super().save
        saving.atomically(destination, lambda path: write(path, **options))

    def optimize(self) -> None:
        """Does nothing: `export` has made the exact changes, and the stock ones are not exact."""

    def apply_weights(self, state_dict: dict[str, torch.Tensor]) -> None:
        changed = {name: self._weights[name] for name in state_dict if name in self._weights}
        if folded := [name for name, weight in changed.items() if weight.remake is None]:
            raise ValueError(
                f"{folded[0]} was folded with other weights: load the weights before you export, "
                "or export with optimize=False."
            )
        super().apply_weights({name: x for name, x in state_dict.items() if name not in changed})
        for name, (value, remake) in changed.items():
            value.const_value = StoredTensor(remake(state_dict[name]))  # type: ignore[misc]
        self.release()
