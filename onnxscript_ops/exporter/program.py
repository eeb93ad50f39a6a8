"""The ONNXProgram that `export` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.state import State
from onnxscript_ops.exporter import saving
from onnxscript_ops.exporter.binding import Binding, Call
from onnxscript_ops.exporter.ledger import Assumption
from onnxscript_ops.exporter.replacing import replace_weights
from onnxscript_ops.lowering.target import Rearranged
from onnxscript_ops.precision.report import PrecisionReport


class Program(torch.onnx.ONNXProgram):
    """The `torch.onnx.ONNXProgram` that `export` returns.

    `assumptions` lists what the graph checks. `initial_state` is filled by `state=True`.
    `precision` is the report of an export with that option.
    """

    def __init__(
        self,
        model: ir.Model,
        captured: torch.export.ExportedProgram,
        weights: dict[str, Rearranged],
        just_captured: bool,
        state: State | None = None,
        example: Call | None = None,
    ) -> None:
        super().__init__(model, captured)
        # torch.onnx.testing.assert_onnx_program accepts no other strategy.
        self._capture_strategy = "TorchExportNonStrictStrategy" if just_captured else None
        self._captured, self._weights = captured, weights
        #: The conditions that the graph checks, and stops at.
        self.assumptions: list[Assumption] = []
        #: With `precision`: the error, the size, and what stayed wide.
        self.precision: PrecisionReport | None = None
        #: The call that was captured, for `verify`. Its objects are copied, since the user may
        #: change them.
        self._example = example and objects.closed(example, objects.opened(example))
        self._binding = Binding(captured, example or ((), {}))
        self._state = state
        #: With `state=True`: the first value of each input that carries state.
        self.initial_state: dict[str, torch.Tensor] = state.initial() if state else {}
        self._carried = self.initial_state

    def __call__(self, *args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
        """Run the graph on the model's arguments, or on its own inputs, and carry the state on."""
        names = [str(x.name) for x in self.model.graph.inputs if x.name not in self._carried]
        inputs = self._binding.inputs(args, kwargs, names)
        results = super().__call__(*inputs, *self._carried.values())
        count = len(results) - len(self._carried)
        self._carried = dict(zip(self._carried, results[count:]))
        return results[:count]

    def reset_state(self) -> None:
        """The next call starts from `initial_state`."""
        self._carried = self.initial_state

    def save(self, destination: saving.Destination, **options: Any) -> None:
        """Save to a path, which holds a whole model at every instant, or to an open binary file."""
        saving.save(self.model, destination, **options)

    def optimize(self) -> None:
        """Does nothing: `export` has made the exact changes, and the stock ones are not exact."""

    def apply_weights(self, state_dict: dict[str, torch.Tensor]) -> None:
        """Replace weights by name. If one is folded or quantized, it raises and changes nothing."""
        weights = {name: x for name, x in state_dict.items() if name not in self.initial_state}
        if self.precision is not None and weights:
            raise ValueError(
                f"The graph was held to its tolerance in {self.precision.precision} with the "
                "weights that it has: load the weights before you export."
            )
        replace_weights(self.model.graph, self._captured, self._weights, weights)
        for name in self.initial_state.keys() & state_dict.keys():
            self.initial_state[name] = state_dict[name].detach().clone()
        self.release()
