"""The ONNXProgram that `export` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.capture.state import State
from onnxscript_ops.exporter import saving
from onnxscript_ops.exporter.binding import Binding
from onnxscript_ops.exporter.ledger import Assumption
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.lowering.weights import Rearranged


class Program(torch.onnx.ONNXProgram):
    """The `torch.onnx.ONNXProgram` that `export` returns.

    `assumptions` lists what the graph checks. `initial_state` is filled by `state=True`.
    """

    def __init__(
        self,
        model: ir.Model,
        captured: torch.export.ExportedProgram,
        weights: dict[str, Rearranged],
        just_captured: bool,
        state: State | None = None,
    ) -> None:
        super().__init__(model, captured)
        # torch.onnx.testing.assert_onnx_program fails on any other.
        self._capture_strategy = "TorchExportNonStrictStrategy" if just_captured else None
        self._weights = weights
        #: The conditions that the graph checks, and stops at.
        self.assumptions: list[Assumption] = []
        self._binding = Binding(captured)
        self._state = state
        #: With `state=True`: the first value of each input that carries state.
        self.initial_state: dict[str, torch.Tensor] = state.initial() if state else {}
        self._carried = self.initial_state

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Takes the model's own arguments, or the graph's inputs alone. It carries the state."""
        names = [x.name for x in self.model.graph.inputs if x.name not in self._carried]
        inputs = self._binding.inputs(args, kwargs, names)
        results = super().__call__(*inputs, *self._carried.values())
        count = len(results) - len(self._carried)
        self._carried = dict(zip(self._carried, results[count:]))
        return results[:count]

    def reset_state(self) -> None:
        """The next call starts from `initial_state`."""
        self._carried = self.initial_state

    def save(self, destination: saving.Destination, **options: Any) -> None:
        """To a path, which holds a whole model at every instant, or to an open binary file."""
        saving.save(super().save, destination, **options)

    def optimize(self) -> None:
        """Does nothing: `export` has made the exact changes, and the stock ones are not exact."""

    def apply_weights(self, state_dict: dict[str, torch.Tensor]) -> None:
        """Replace weights by name. One that was folded with others raises ValueError."""
        for name in self.initial_state.keys() & state_dict.keys():
            self.initial_state[name] = state_dict[name].detach().clone()
        state_dict = {name: x for name, x in state_dict.items() if name not in self.initial_state}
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
