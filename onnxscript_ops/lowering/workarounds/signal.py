"""Fourier transforms, attention and rotary embeddings, where the kernel is missing or wrong."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from onnxscript_ops.graph import (
    Complex,
    Dim,
    Tensor,
    arange,
    bilinear,
    concat,
    constant,
    flatten,
    full,
    is_static,
    move_axis,
    narrow,
    op,
    opset,
    replaced,
    reshape,
    size_max,
    stack,
    take,
)
from onnxscript_ops.lowering.forms import steps_in_native_types
from onnxscript_ops.lowering.legalization import kernel, workaround
from onnxscript_ops.numerics import attention

_DFT_SINCE = 17


@workaround("DFT", torch.float32, torch.float64)
def dft(x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, **options: int) -> Any:
    if length is not None or axis is None or axis.literal is None:
        return NotImplemented
    if options.get("inverse"):  # translations conjugate instead
        return NotImplemented
    n = x.shape[axis.literal]
    bins = n // 2 + 1 if options.get("onesided") else n
    if opset() < _DFT_SINCE:
        return _by_matrix(x, axis.literal % x.ndim, bins)
    exact = x if isinstance(n, int) and n.bit_count() == 1 else x.to(torch.float64)
    shape = [*replaced(x.shape, axis.literal, bins)[:-1], 2]
    return kernel("DFT", exact, None, axis, **options, shape=shape).to(x.dtype)


def _by_matrix(pairs: Tensor, axis: int, bins: Dim) -> Tensor:
    """A Fourier transform by its definition, with a matrix that is built when the graph runs."""
    x = Complex.unpack(pairs) if pairs.shape[-1] == 2 else pairs[..., 0]
    n = constant(x.shape[axis])
    steps = (arange(x.shape[axis])[:, None] * arange(bins) % n).to(torch.float64)
    angle = steps * (-2 * math.pi / n.to(torch.float64))
    basis = Complex(op.Cos(angle), op.Sin(angle)).to(pairs.dtype)
    spectrum = bilinear(Tensor.__matmul__, move_axis(x, axis, -1), basis)
    return move_axis(spectrum, -1, axis).pack()


@workaround("Attention", torch.float16, torch.float32)
def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *cache: Any, **options: Any
) -> Any:
    causal, scale = options.get("is_causal"), options.get("scale")
    if (
        cache
        or q.ndim != 4
        or (causal and mask is not None)
        or set(options) - {"is_causal", "scale"}
    ):
        return NotImplemented
    # Besides its faults, the kernel reads a key head once for each query head that shares it.
    sound = is_static(*q.shape, *k.shape) and (mask is None or not mask.is_float)
    if sound and q.shape[1] == k.shape[1]:
        return kernel("Attention", q, k, v, mask, **options, shape=[*q.shape[:3], v.shape[3]])
    scale = attention.default_scale(q) if scale is None else scale
    return steps_in_native_types(q, k, v, mask, causal=bool(causal), scale=scale, grouped=True)


def _recurrent(op_type: str, x: Tensor, *inputs: Tensor | None, **options: Any) -> list[Tensor]:
    """A recurrent kernel, with an empty batch padded to one item."""
    steps, batch, _ = x.shape
    weights, states, peepholes = inputs[:4], inputs[4:6], inputs[6:]
    filler = 0 if isinstance(batch, int) and batch else size_max(1 - batch, 0)

    def filled(part: Tensor) -> Tensor:
        return concat([part, full(replaced(part.shape, 1, filler), 0, part.dtype)], 1)

    padded = [None if state is None else filled(state) for state in states]
    directions, width = 1 + (options.get("direction") == "bidirectional"), options["hidden_size"]
    outputs = 3 if op_type == "LSTM" else 2
    shape = [steps, directions, batch + filler, width]
    y, *final = kernel(
        op_type, filled(x), *weights, *padded, *peepholes, **options, outputs=outputs, shape=shape
    )
    for state in final:
        state.refine(shape[1:])
    return [narrow(result, -2, 0, batch) for result in (y, *final)]


for _op_type in ("LSTM", "GRU"):
    workaround(_op_type, torch.float16, torch.float32)(functools.partial(_recurrent, _op_type))


@workaround("RNN", torch.float16, torch.float32)
def elman(*inputs: Tensor | None, **options: Any) -> Any:
    if "Relu" in options.get("activations", ()):
        return NotImplemented
    return kernel("RNN", *inputs, **options, outputs=2)


@workaround("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if position_ids is not None:
        cos, sin = take(cos, position_ids, 0), take(sin, position_ids, 0)
    if x.ndim == 3:
        heads = reshape(x, [*x.shape[:2], num_heads, x.shape[2] // num_heads])
        cos, sin = cos[:, :, None], sin[:, :, None]
    else:
        heads, cos, sin = x, cos[:, None], sin[:, None]
    width = rotary_embedding_dim or heads.shape[3]
    if interleaved:
        a, b = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        a, b = heads[..., : width // 2], heads[..., width // 2 : width]
    turned = [a * cos - b * sin, a * sin + b * cos]
    parts = [flatten(stack(turned, -1), -2)] if interleaved else turned
    return reshape(concat([*parts, heads[..., width:]], -1), x.shape)
