"""LSTM, GRU and Elman networks, and their cells."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from onnxscript_ops.graph import (
    Tensor,
    composite,
    concat,
    constant,
    flatten,
    flip,
    is_static,
    loop,
    narrow,
    op,
    positions,
    reshape,
    stack,
    take,
    transpose,
    where,
    wide,
)
from onnxscript_ops.numerics.contraction import project
from onnxscript_ops.numerics.facts import is_zero
from onnxscript_ops.numerics.moments import affine
from onnxscript_ops.ops.dropout import dropout as drop
from onnxscript_ops.registry import RESULT, WIDE, AsIs, aten, implements, when_defined

State = Sequence[Tensor]  # the hidden state and, for an LSTM, the cell's


class _Weights(NamedTuple):
    """One direction of one layer."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [narrow(x, -1, gate * width, width) for gate in range(count)]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = _gates(from_input + from_hidden, 4)
    cell = op.Sigmoid(forget) * state[1] + op.Sigmoid(admit) * op.Tanh(candidate)
    return op.Sigmoid(emit) * op.Tanh(cell), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = op.Sigmoid(x[0] + h[0]), op.Sigmoid(x[1] + h[1])
    candidate = op.Tanh(x[2] + reset * h[2])
    return [candidate + update * (state[0] - candidate)]


def _elman_step(activation: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return [getattr(op, activation)(from_input + from_hidden)]


@dataclasses.dataclass(frozen=True)
class _Kind:
    op_type: str
    #: PyTorch's gates in ONNX's order.
    gate_order: tuple[int, ...]
    step: Callable[[Tensor, Tensor, State], State]
    #: The node's attributes, given the number of directions.
    attributes: Callable[[int], dict[str, Any]]


def _elman(activation: str) -> _Kind:
    step = functools.partial(_elman_step, activation)
    return _Kind("RNN", (0,), step, lambda directions: {"activations": [activation] * directions})


_LSTM = _Kind("LSTM", (0, 3, 1, 2), _lstm_step, lambda _: {})
_GRU = _Kind("GRU", (1, 0, 2), _gru_step, lambda _: {"linear_before_reset": 1})
_ELMAN_TANH, _ELMAN_RELU = _elman("Tanh"), _elman("Relu")


def _layer_as_node(
    kind: _Kind, x: Tensor, lengths: Tensor | None, state: State, directions: list[_Weights]
) -> tuple[Tensor, State]:
    count, width = len(directions), int(directions[0].hidden.shape[1])
    gates = len(kind.gate_order)

    def reordered(parts: list[Any], shape: list[Any]) -> Tensor:
        joined = concat(parts, 0)
        if gates > 1:
            rows = torch.arange(len(parts) * gates * width, device="cpu").view(-1, gates, width)
            joined = take(joined, constant(rows[:, list(kind.gate_order)].flatten()), 0)
        return reshape(joined, [count, *shape])

    biases = [b for w in directions for b in (w.input_bias, w.hidden_bias) if b is not None]
    y, *final = getattr(op, kind.op_type)(
        x,
        reordered([w.input for w in directions], [gates * width, x.shape[2]]),
        reordered([w.hidden for w in directions], [gates * width, width]),
        reordered(biases, [2 * gates * width]) if biases else None,
        None if lengths is None else lengths.to(torch.int32),
        # OpenCV needs the state spelled out to learn a dynamic batch.
        *(None if is_zero(part) and is_static(x.shape[1]) else part for part in state),
        hidden_size=width,
        direction="bidirectional" if count == 2 else "forward",
        **kind.attributes(count),
        outputs=1 + len(state),
        shape=[x.shape[0], count, x.shape[1], width],
    )
    return flatten(transpose(y, 1, 2), 2), final


def _scan(
    kind: _Kind, x: Tensor, is_real: Tensor | None, state: State, weights: _Weights
) -> tuple[Tensor, State]:
    from_input = project(x, weights.input, weights.input_bias)
    recurrent = weights.hidden.mT
    projection = None if weights.projection is None else weights.projection.mT

    def step(time: Tensor, *state: Tensor) -> list[Tensor]:
        from_hidden = affine(state[0] @ recurrent, None, weights.hidden_bias)
        hidden, *rest = kind.step(from_input[time], from_hidden, state)
        hidden = hidden if projection is None else hidden @ projection
        if is_real is not None:
            hidden, *rest = (where(is_real[time], *pair) for pair in zip([hidden, *rest], state))
        return [hidden, *rest, hidden]

    *final, y = loop(x.shape[0], step, state)
    y.refine([x.shape[0], *state[0].shape])
    return y, final


def _layer_as_loops(
    kind: _Kind, x: Tensor, lengths: Tensor | None, state: State, directions: list[_Weights]
) -> tuple[Tensor, State]:
    outputs, finals = [], []
    for index, weights in enumerate(directions):
        time = [0] * index  # the second direction runs backwards
        is_real = None if lengths is None else flip(positions(x.shape, 0) < lengths[:, None], time)
        y, final = _scan(kind, flip(x, time), is_real, [part[index] for part in state], weights)
        outputs.append(flip(y, time))
        finals.append(final)
    return concat(outputs, 2), [stack(parts, 0) for parts in zip(*finals)]


def _layer(
    kind: _Kind, x: Tensor, lengths: Tensor | None, state: State, directions: list[_Weights]
) -> tuple[Tensor, State]:
    first = directions[0]
    if first.projection is not None or not is_static(*first.hidden.shape):
        return _layer_as_loops(kind, x, lengths, state, directions)
    if x.dtype != torch.float64 and kind is not _ELMAN_RELU:
        return _layer_as_node(kind, x, lengths, state, directions)
    y, *final = _unusual_layer(kind)(x, lengths, *state, *(w for each in directions for w in each))
    return y, final


@functools.cache
def _unusual_layer(kind: _Kind) -> Callable[..., list[Tensor]]:
    """The composite for a layer that may have no sound kernel, and then takes a Loop."""
    states, fields = 1 + (kind is _LSTM), len(_Weights._fields)

    def kinds(x: Tensor, lengths: Any, *rest: Tensor) -> Any:
        count, batch, width = rest[0].shape
        shapes = [[x.shape[0], batch, count * width], *(part.shape for part in rest[:states])]
        return [(x.dtype, shape) for shape in shapes]

    def unpacked(form: Callable[..., Any], x: Tensor, lengths: Any, *rest: Any) -> list[Tensor]:
        starts = range(states, len(rest), fields)
        y, final = form(
            kind, x, lengths, rest[:states], [_Weights(*rest[i : i + fields]) for i in starts]
        )
        return [y, *final]

    layer = composite(f"{kind.op_type}Layer", kinds)(functools.partial(unpacked, _layer_as_node))
    layer.without(kind.op_type)(functools.partial(unpacked, _layer_as_loops))
    return layer


def _grouped(params: Sequence[Tensor], groups: int, has_biases: bool) -> list[_Weights]:
    size = len(params) // groups
    rows: list[list[Any]] = [list(params[at : at + size]) for at in range(0, len(params), size)]
    return [_Weights(*(row if has_biases else [*row[:2], None, None, *row[2:]])) for row in rows]


def _network(
    kind: _Kind,
    x: Tensor,
    lengths: Tensor | None,
    hx: State,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    dtype = x.dtype if x.dtype == torch.float16 else wide(x.dtype)  # few kernels take bfloat16
    initial, count = [part.to(dtype) for part in hx], 1 + bidirectional
    weights = _grouped([p.to(dtype) for p in params], num_layers * count, has_biases)
    x, finals = x.to(dtype), []
    for first in range(0, len(weights), count):
        x = drop(x, dropout, train) if first else x
        state = [narrow(part, 0, first, count) for part in initial]
        x, final = _layer(kind, x, lengths, state, weights[first : first + count])
        finals.append(final)
    return [x, *(concat(parts, 0) for parts in zip(*finals))]


def _register(kind: _Kind, network_op: Any, cell_op: Any) -> None:
    @implements(network_op, compute=RESULT)
    def network(
        x: Tensor,
        hx: Tensor | Sequence[Tensor],
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        x, initial = (
            transpose(x, 0, 1) if batch_first else x,
            [hx] if isinstance(hx, Tensor) else hx,
        )
        settings = has_biases, num_layers, dropout, train, bidirectional
        y, *final = _network(kind, x, None, initial, params, *settings)
        return [transpose(y, 0, 1) if batch_first else y, *final]

    @implements(cell_op, compute=WIDE)
    def cell(
        x: Tensor,
        hx: Tensor | Sequence[Tensor],
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None,
        b_hh: Tensor | None,
    ) -> Tensor | State:
        state = [hx] if isinstance(hx, Tensor) else hx
        new = kind.step(project(x, w_ih, b_ih), project(state[0], w_hh, b_hh), state)
        return new[0] if isinstance(hx, Tensor) else new


_register(_LSTM, aten.lstm.input, aten.lstm_cell.default)
_register(_GRU, aten.gru.input, aten.gru_cell.default)
_register(_ELMAN_TANH, aten.rnn_tanh.input, aten.rnn_tanh_cell.default)
_register(_ELMAN_RELU, aten.rnn_relu.input, aten.rnn_relu_cell.default)


@when_defined("onnxscript_ops::recurrent")
def _register_packed(packet: Any) -> None:
    kinds = {"LSTM": _LSTM, "GRU": _GRU, "RNN_TANH": _ELMAN_TANH, "RNN_RELU": _ELMAN_RELU}

    @implements(packet, compute=RESULT)
    def over_packed_sequences(
        mode: str,
        x: Tensor,
        lengths: AsIs,
        hx: Sequence[Tensor],
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
    ) -> list[Tensor]:
        settings = has_biases, num_layers, dropout, train, bidirectional
        y, *final = _network(kinds[mode], x, lengths, hx, params, *settings)
        return [where(positions(y.shape, 0) < lengths[:, None], y, 0), *final]
