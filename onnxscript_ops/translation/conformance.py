"""Holds each result against PyTorch's fake tensor, and learns which dynamic sizes are equal."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Dim, Size, Tensor, constant, convert, item
from onnxscript_ops.graph.context import current
from onnxscript_ops.torch_adapter import SYMBOLS, expression

SYMBOL_DTYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
}
MEND_THE_TRANSLATION = "mend the translation, or report this if it is one of ours"


def conform(value: Any, fake: Any, *, cast: bool = False) -> Any:
    """The value as the rest of the graph is to see it. With `cast` it takes the fake's dtype."""
    if isinstance(fake, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(fake):
            raise Refusal(
                "", f"its translation does not give {len(fake)} results", MEND_THE_TRANSLATION
            )
        return [conform(*pair, cast=cast) for pair in zip(value, fake)]
    if fake is None:
        return None
    if isinstance(fake, torch.Tensor):
        return _conform_tensor(value, fake, cast)
    if isinstance(fake, torch.SymInt) and isinstance(value, Tensor | Size):
        size = _known(fake)
        return _learn(fake, item(value)) if size is None else size
    if isinstance(fake, SYMBOLS) and isinstance(value, Tensor | Size):
        return convert(value, SYMBOL_DTYPES[type(fake)]).weakened()
    return fake if isinstance(value, Tensor | Size) else value


def _conform_tensor(value: Any, fake: torch.Tensor, cast: bool) -> Any:
    if fake.layout != torch.strided:
        raise Refusal("", f"ONNX has no {fake.layout} tensors", "use dense tensors")
    if value is None:
        raise Refusal("", "its translation gives no tensor", MEND_THE_TRANSLATION)
    if cast or not isinstance(value, Tensor | Complex) or getattr(value, "weak", False):
        value = convert(value, fake.dtype)
    if value.dtype != fake.dtype:
        raise Refusal(
            "", f"its translation gives {value.dtype}, not {fake.dtype}", MEND_THE_TRANSLATION
        )
    parts = (value.real, value.imag) if isinstance(value, Complex) else (value,)
    try:
        parts[0].refine([_known(size) for size in fake.shape])
        shape = [_learn(*sizes) for sizes in zip(fake.shape, parts[0].shape)]
        for part in parts:
            part.refine(shape)
    except ValueError:
        reason = f"its translation gives {value!r}, not the shape {list(fake.shape)}"
        raise Refusal("", reason, MEND_THE_TRANSLATION) from None
    return value


def _known(size: Any) -> Dim | None:
    formula = expression(size)
    return formula if isinstance(formula, int) else current().memo.get(formula)


def _learn(size: Any, ours: Dim) -> Dim:
    formula = expression(size)
    return formula if isinstance(formula, int) else current().memo.setdefault(formula, ours)


def arriving(node_value: ir.Value, fake: Any) -> Any:
    """Our value for an ONNX value that comes from outside, and holds what `fake` describes."""
    builder = current()
    if not isinstance(fake, torch.Tensor):
        dtype = SYMBOL_DTYPES[type(fake)]
        return conform(builder.wrap(node_value, dtype, ()), fake)
    shape = [_known(size) for size in fake.shape] + [2] * fake.is_complex()
    tensor = builder.wrap(node_value, fake.dtype.to_real(), shape)
    tensor.refine(
        [*(_learn(*sizes) for sizes in zip(fake.shape, tensor.shape)), *shape[fake.ndim :]]
    )
    return Complex.unpack(tensor) if fake.is_complex() else tensor


def leaving(value: Any) -> Tensor:
    """A value as one ONNX tensor."""
    return value.pack() if isinstance(value, Complex) else constant(value)


def stand_in(fake: Any) -> Any:
    """A value of the right kind in the place of one that was refused, so that the walk goes on."""
    if isinstance(fake, list | tuple):
        return [stand_in(element) for element in fake]
    try:
        return arriving(ir.Value(), fake) if isinstance(fake, (torch.Tensor, *SYMBOLS)) else fake
    except Refusal:
        return None
