"""torch.ao's dynamic layers, which choose the scale of their input in each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.quantized.packed import Cell, Layer, decomposed
from onnxscript_ops.errors import ExportError

State = Sequence[torch.Tensor]
#: Computes the next state from the projections of the input and of the hidden state, and the state.
Gates = Callable[[torch.Tensor, torch.Tensor, State], State]

SMALLEST_SCALE = 6.1e-5


def rounded(x: torch.Tensor, reduce_range: bool) -> torch.Tensor:
    limits = 0, 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    grid = decomposed.choose_qparams.tensor(x, *limits, SMALLEST_SCALE, torch.uint8)
    levels = decomposed.quantize_per_tensor.tensor(x, *grid, *limits, torch.uint8)
    return decomposed.dequantize_per_tensor.tensor(levels, *grid, *limits, torch.uint8)


def linear(x: torch.Tensor, layer: Layer, reduce_range: bool = False) -> torch.Tensor:
    if not layer.weight.levels.is_floating_point():
        x = rounded(x, reduce_range)
    return F.linear(x, layer.weight.dequantize(), layer.bias)


def lstm_gates(from_input: torch.Tensor, from_hidden: torch.Tensor, state: State) -> State:
    write, forget, candidate, read = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * memory.tanh(), memory


def gru_gates(from_input: torch.Tensor, from_hidden: torch.Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return ((state[0] - candidate) * (x[1] + h[1]).sigmoid() + candidate,)


def cell(gates: Gates) -> Callable[..., Any]:
    def step(x: torch.Tensor, hx: Any, first: Layer, second: Layer, *biases: Any) -> Any:
        state = [hx] if isinstance(hx, torch.Tensor) else hx
        after = gates(linear(x, first, True), linear(state[0], second, True), state)
        return after[0] if isinstance(hx, torch.Tensor) else tuple(after)

    return step


def network(gates: Gates) -> Callable[..., Any]:
    def run(x: torch.Tensor, hx: Any, cells: Any, *settings: Any, **unused: object) -> Any:
        if len(settings) != 6:
            raise ExportError("A quantized LSTM or GRU cannot take a PackedSequence: pad it.")
        _, _, dropout, training, bidirectional, batch_first = settings
        states, directions = [hx] if isinstance(hx, torch.Tensor) else hx, 1 + bidirectional
        x = x.transpose(0, 1) if batch_first else x
        finals = []
        for first in range(0, len(cells), directions):
            x, outputs = F.dropout(x, dropout, training) if first else x, []
            for index in range(first, first + directions):
                state = [part[index] for part in states]
                final, y = _sweep(gates, cells[index], x, state, backward=index > first)
                finals.append(final)
                outputs.append(y)
            x = torch.cat(outputs, -1)
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))

    return run


def _sweep(
    gates: Gates, cell: Cell, x: torch.Tensor, state: State, backward: bool
) -> tuple[State, torch.Tensor]:
    """Run one direction of a layer.

    As in PyTorch's kernel, the input has one scale, and the hidden state one for each step.
    """
    is_quantized, count = not cell.hidden.weight.levels.is_floating_point(), len(state)
    weight, bias = cell.hidden.weight.dequantize(), cell.hidden.bias

    def step(*operands: torch.Tensor) -> list[torch.Tensor]:
        state, (from_input, *parameters) = operands[:count], operands[count:]
        hidden = rounded(state[0], cell.reduce_range) if is_quantized else state[0]
        after = gates(from_input, F.linear(hidden, *parameters), state)
        return [*after, after[0].clone()]

    inputs = linear(x, cell.input, cell.reduce_range)
    *final, y = torch_compat.scan(
        step,
        [part.contiguous().clone() for part in state],
        [inputs.flip(0) if backward else inputs],
        (weight,) if bias is None else (weight, bias),
    )
    return final, y.flip(0) if backward else y
