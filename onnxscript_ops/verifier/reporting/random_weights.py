"""Random numbers in place of a piece's weights, and the results that they should then give."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import onnx
import torch

from onnxscript_ops.runtimes.tensors import ONNX_TYPES, TORCH_TYPES, to_bytes
from onnxscript_ops.verifier.localization.blame import Verdict
from onnxscript_ops.verifier.onnx_graph.graph import all_nodes, all_tensors
from onnxscript_ops.verifier.references.pytorch import TorchReference
from onnxscript_ops.verifier.references.replay import map_tensors

_SETTINGS = {"Resize", "Upsample", "OneHot"}  # their further inputs are settings, though floats
Layout = Callable[[torch.Tensor], torch.Tensor]


class RandomWeights:
    """Replaces the weights in `model` and in `feeds`, where some arrive already reshaped."""

    def __init__(
        self, verdict: Verdict, model: onnx.ModelProto, feeds: dict[str, torch.Tensor]
    ) -> None:
        self._verdict, self._generator = verdict, torch.Generator().manual_seed(0)
        self._drawn: list[tuple[torch.Tensor, torch.Tensor]] = []
        graph = verdict.probe.graph
        self._learnt = self._torch_weights()
        settings = {
            name
            for node in all_nodes(model.graph.node)
            if node.op_type in _SETTINGS
            for name in node.input[1:]
        }
        for name, stored in all_tensors(model):
            if stored.data_type in TORCH_TYPES and name not in settings:
                tensor = graph.constant(stored)
                if self._is_weight(tensor):
                    store(stored, self._replacement(tensor))
        for name, tensor in feeds.items():
            if name not in settings and not graph.cone([name]).inputs and self._is_weight(tensor):
                feeds[name] = self._replacement(tensor)

    def __len__(self) -> int:
        return len(self._drawn)

    def pytorch_results(self) -> list[torch.Tensor] | None:
        """PyTorch's results with the random weights. None if one was folded with another."""
        reference, piece = self._verdict.probe.reference, self._verdict.piece
        if not isinstance(reference, TorchReference):
            return None
        used = set()

        def swap(tensor: torch.Tensor) -> torch.Tensor:
            for position, (real, replacement) in enumerate(self._drawn):
                for layout in _layouts(real, tensor):
                    used.add(position)
                    return layout(replacement).contiguous()
            return tensor

        calls = reference.calls(piece)
        sources = {source for node in calls for source in node.all_input_nodes} - set(calls)
        given = {node: map_tensors(swap, reference.recorded[node]) for node in sources}
        results = reference.recompute(piece, reference.recorded | given)
        return results if len(used) == len(self._drawn) else None

    def _torch_weights(self) -> list[Any] | None:
        """The program's stored tensors that the piece depends on. None without a program."""
        reference = self._verdict.probe.reference
        if not isinstance(reference, TorchReference):
            return None
        graph, piece, stored = reference.graph, self._verdict.piece, reference.replay.stored
        constant = [name for name in piece.inputs if not graph.cone([name]).inputs]
        calls = reference.calls(graph.cone(piece.outputs, set(piece.inputs) - set(constant)))
        return [stored[s] for node in calls for s in node.all_input_nodes if s in stored]

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        quantized = tensor.dtype in (torch.int8, torch.uint8)
        if not (tensor.is_floating_point() or quantized) or self._learnt == []:
            return False
        if tensor.numel() != 1:
            return tensor.numel() > 1
        known = (w for w in self._learnt or () if isinstance(w, torch.Tensor))
        return any(next(_layouts(tensor, weight), None) for weight in known)

    def _replacement(self, tensor: torch.Tensor) -> torch.Tensor:
        """Random numbers with the tensor's mean and spread, to one digit, and positive if it is."""
        for real, replacement in self._drawn:
            for layout in _layouts(real, tensor):
                return layout(replacement)
        values = tensor.double().nan_to_num(0, 0, 0)
        mean, spread = (float(f"{x:.0e}") for x in (values.mean(), values.std(correction=0)))
        noise = torch.randn(tensor.shape, generator=self._generator, dtype=torch.float64)
        drawn = mean + noise * (spread or abs(mean) / 10)
        drawn = drawn.abs() if values.min() >= 0 else drawn
        limits = (torch.finfo if tensor.is_floating_point() else torch.iinfo)(tensor.dtype)
        self._drawn.append((tensor, drawn.clamp(limits.min, limits.max).to(tensor.dtype)))
        return self._drawn[-1][1]


def store(stored: onnx.TensorProto, tensor: torch.Tensor) -> None:
    data = bytes(to_bytes(tensor))
    stored.CopyFrom(
        onnx.TensorProto(
            name=stored.name, data_type=ONNX_TYPES[tensor.dtype], dims=tensor.shape, raw_data=data
        )
    )


def _layouts(source: torch.Tensor, target: torch.Tensor) -> Iterator[Layout]:
    """The ways in which `target` is `source` reshaped, transposed or cast."""
    if source.numel() != target.numel() or source.is_floating_point() != target.is_floating_point():
        return
    layouts: list[Layout] = [lambda t: t.reshape(target.shape).to(target.dtype)]
    if source.dim() >= 2:
        layouts.append(lambda t: t.mT.reshape(target.shape).to(target.dtype))
    yield from (layout for layout in layouts if torch.equal(layout(source), target))
