"""Packed sequences. Beside each we keep its padded form, which is all that most graphs need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.weak import WeakTensorKeyDictionary

from onnxscript_ops.capture.control_flow import lists
from onnxscript_ops.capture.control_flow.lists import DynamicList
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.redirection import redirected, replaced

#: The lengths, and which steps of which sequences are real, by `batch_sizes`.
_layouts = WeakTensorKeyDictionary()
#: The version, the `batch_sizes` and the padded form of each packed `data` tensor.
_padded_forms = WeakTensorKeyDictionary()


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    with sequence_kernels(_pack, _pad_sequence), padded_forms():
        yield


@patch("A packed sequence can be padded, or go through a network, only if its lengths are known")
def padded_forms() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(redirected(rnn.pad_packed_sequence, _pad_packed))
        stack.enter_context(redirected(rnn.pack_padded_sequence, _pack_padded))
        stack.enter_context(redirected(rnn.pack_sequence, _pack_list))
        for network in (nn.LSTM, nn.GRU, nn.RNN):
            forward = _taking_packed(network.forward)
            stack.enter_context(replaced(network, "forward", forward))
        yield


@torch.library.custom_op("onnxscript_ops::recurrent", mutates_args=())
def recurrent(
    mode: str,
    x: Tensor,
    lengths: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """A recurrent network over padded sequences, time first and longest first."""
    packed = rnn.pack_padded_sequence(x, lengths)
    settings = params, has_biases, num_layers, dropout, train, bidirectional
    y, *final = getattr(torch, mode.lower())(*packed[:2], hx if hx[1:] else hx[0], *settings)
    return [rnn.pad_packed_sequence(packed._replace(data=y), total_length=x.shape[0])[0], *final]


@recurrent.register_fake
def _(mode: str, x: Tensor, lengths: Tensor, hx: Sequence[Tensor], *settings: Any) -> list[Tensor]:
    y = x.new_empty(*x.shape[:2], hx[0].shape[2] * (1 + settings[-1]))
    return [y, *(h.new_empty(h.shape) for h in hx)]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = x.transpose(0, 1) if batch_first else x
    is_real = torch.arange(padded.shape[0], device="cpu")[:, None] < lengths
    counts = is_real.sum(1)
    batch_sizes = counts[counts > 0]
    _layouts[batch_sizes] = lengths, is_real.to(x.device)
    return _data(padded, batch_sizes), batch_sizes


def _pack_padded(
    original: Callable[..., Any], input: Tensor, lengths: Any, *args: Any, **kwargs: Any
) -> Any:
    """`pack_padded_sequence` with a list of lengths as a tensor, so that they stay dynamic."""
    if (stacked := lists.as_tensor(lengths)) is not None:
        lengths = stacked
    elif isinstance(lengths, list | tuple):
        lengths = torch.tensor([n.item() if isinstance(n, Tensor) else n for n in lengths])
    return original(input, lengths, *args, **kwargs)


def _pack_list(original: Any, sequences: Sequence[Tensor], enforce_sorted: bool = True) -> Any:
    lengths = [x.shape[0] for x in sequences]
    return rnn.pack_padded_sequence(
        rnn.pad_sequence(list(sequences)), lengths, False, enforce_sorted
    )


def _layout(batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    if batch_sizes not in _layouts:  # the model was handed a sequence that is packed already
        is_real = torch.arange(batch_sizes[0].item(), device="cpu") < batch_sizes[:, None]
        _layouts[batch_sizes] = is_real.sum(0), is_real
    return _layouts[batch_sizes]


def _data(padded: Tensor, batch_sizes: Tensor) -> Tensor:
    data = padded[_layout(batch_sizes)[1]]
    _padded_forms[data] = _version(data), id(batch_sizes), padded.clone()
    return data


def _padded(sequence: rnn.PackedSequence) -> Tensor:
    """A packed sequence in padded form, time first. The padding's values are unspecified."""
    *made_for, padded = _padded_forms.get(sequence.data, [None])
    if made_for == [_version(sequence.data), id(sequence.batch_sizes)]:
        return padded
    is_real = _layout(sequence.batch_sizes)[1]
    return sequence.data[is_real.flatten().cumsum(0).view(is_real.shape) - 1]


def _pad_packed(
    original: Any,
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    padded, (lengths, _) = _padded(sequence), _layout(sequence.batch_sizes)
    longest = lengths.max().item()
    if total_length is not None:
        torch._check(longest <= total_length, lambda: "total_length is below the longest length")
    steps = torch.arange(longest if total_length is None else total_length, device="cpu")
    is_padding = (steps[:, None] >= lengths).to(padded.device)
    padded = padded.index_select(0, steps.clamp(max=padded.shape[0] - 1).to(padded.device))
    padded = padded.masked_fill(is_padding[(..., *[None] * (padded.ndim - 2))], padding_value)
    if (order := sequence.unsorted_indices) is not None:
        padded, lengths = padded.index_select(1, order), lengths[order.cpu()]
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def on_either(self: Any, input: Any, hx: Any = None) -> Any:
        if not isinstance(input, rnn.PackedSequence):
            return forward(self, input, hx)
        batch = _layout(input.batch_sizes)[0].shape[0]
        if hx is None:
            rows = self.num_layers * (1 + self.bidirectional)
            hx = input.data.new_zeros(rows, batch, self.proj_size or self.hidden_size)
            hx = (hx, hx.new_zeros(rows, batch, self.hidden_size)) if self.mode == "LSTM" else hx
        else:
            hx = self.permute_hidden(hx, input.sorted_indices)
        params = [weight for layer in self.all_weights for weight in layer]
        settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        data, *final = _network(self.mode, input.data, input.batch_sizes, hx, params, *settings)
        hidden = tuple(final) if final[1:] else final[0]
        return input._replace(data=data), self.permute_hidden(hidden, input.unsorted_indices)

    return on_either


def _network(mode: str, data: Tensor, batch_sizes: Tensor, hx: Any, *settings: Any) -> list[Tensor]:
    x, (lengths, _) = _padded(rnn.PackedSequence(data, batch_sizes)), _layout(batch_sizes)
    y, *final = recurrent(mode, x, lengths, [hx] if isinstance(hx, Tensor) else [*hx], *settings)
    return [_data(y, batch_sizes), *final]


def _pad_sequence(
    original: Callable[..., Tensor],
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    if isinstance(sequences, DynamicList) and padding_side in ("left", "right"):
        rows = sequences.padded(padding_value, padding_side == "left")
        return rows if batch_first else rows.transpose(0, 1).contiguous()
    if not sequences or padding_side not in ("left", "right"):
        return original(sequences, batch_first, padding_value, padding_side)
    longest = functools.reduce(torch.sym_max, (x.shape[0] for x in sequences))

    def padded(x: Tensor) -> Tensor:
        missing = longest - x.shape[0]
        ends = (missing, 0) if padding_side == "left" else (0, missing)
        x = x.to(sequences[0].dtype)
        return nn.functional.pad(x, (0, 0) * (x.ndim - 1) + ends, value=padding_value)

    return torch.stack([padded(x) for x in sequences], 0 if batch_first else 1)


def _pad_data(data: Tensor, batch_sizes: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _pad_packed(None, rnn.PackedSequence(data, batch_sizes), *settings)


_aten: Any = torch.ops.aten
#: The forms of the operators themselves, which TorchScript's graphs call directly.
OPERATORS: dict[Any, Callable[..., Any]] = {
    _aten._pack_padded_sequence.default: _pack,
    _aten._pad_packed_sequence.default: _pad_data,
    _aten.pad_sequence.default: functools.partial(_pad_sequence, _aten.pad_sequence),
    **{
        getattr(_aten, mode.lower()).data: functools.partial(_network, mode)
        for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
    },
}


@patch("The kernels that pack and pad sequences read their lengths")
def sequence_kernels(pack: Callable[..., Any], pad: Callable[..., Any]) -> Iterator[None]:
    pad = functools.partial(pad, torch._C._nn.pad_sequence)
    with (
        replaced(torch._VF, "_pack_padded_sequence", pack),
        replaced(torch._C._nn, "pad_sequence", pad),
    ):
        yield
