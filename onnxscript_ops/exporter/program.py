"""The ONNXProgram that `export` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.exporter import saving
from onnxscript_ops.exporter.binding import Binding
from onnxscript_ops.exporter.ledger import Assumption
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.lowering.weights import Rearranged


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
        #: The conditions that the graph checks, and stops at.
        self.assumptions: list[Assumption] = []
        self._binding = Binding(captured)

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Takes the model's own arguments, or the graph's inputs alone."""
        names = [value.name for value in self.model.graph.inputs]
        return super().__call__(*self._binding.inputs(args, kwargs, names))

    def save(self, destination: saving.Destination, **options: Any) -> None:
        saving.save(super().save, destination, **options)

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
