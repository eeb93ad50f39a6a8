"""Holds each result against PyTorch's fake tensor.

The dynamic sizes of a fake tensor hold only under what its kernel has assumed: that two sizes which
broadcast are equal, say. So after our own capture we keep to our own sizes. Any other program was
shaped by PyTorch's, and then we take them on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Dim, Size, Tensor, constant, convert, item
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.size import Read, only_atom
from onnxscript_ops.graph.values import counter
from onnxscript_ops.torch_compat import SYMBOLS, expression, symbols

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
        if (size := _known(fake) if _trusts_sizes() else None) is not None:
            return size
        if isinstance(value, Tensor) and (largest := symbols.bound_of(fake)) is not None:
            return _learn(fake, counter(value, largest))
        return _learn(fake, item(value, is_count=symbols.is_non_negative(fake)))
    if isinstance(fake, SYMBOLS) and isinstance(value, Tensor | Size):
        return convert(value, SYMBOL_DTYPES[type(fake)]).weakened()
    if isinstance(value, Tensor | Size) and not _trusts_sizes():
        return item(value) if type(fake) is int else value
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
    real = value.real if isinstance(value, Complex) else value
    try:
        real.refine(_to_take_on(real, fake))
        value.refine([_learn(*sizes) for sizes in zip(fake.shape, real.shape)])
    except ValueError:
        reason = f"its translation gives {value!r}, not the shape {list(fake.shape)}"
        raise Refusal("", reason, MEND_THE_TRANSLATION) from None
    return value


def keep_to_our_sizes() -> None:
    current().scope.trusts_sizes = False


def _trusts_sizes() -> bool:
    return current().scope.trusts_sizes


@contextlib.contextmanager
def doubting_constant_sizes(is_doubted: bool) -> Iterator[None]:
    """Doubt PyTorch's constant sizes during a call, if its kernel guessed or its arguments did."""
    scope = current().scope
    was_doubted = scope.doubts_constant_sizes
    scope.doubts_constant_sizes = is_doubted or was_doubted
    try:
        yield
    finally:
        scope.doubts_constant_sizes = was_doubted


def unproven_sizes(value: Any, fake: Any) -> dict[int, int]:
    """The axes that PyTorch takes to be constant and we do not, each with that size."""
    if not isinstance(value, Tensor | Complex) or not isinstance(fake, torch.Tensor):
        return {}
    sizes = enumerate(zip(value.shape, fake.shape))
    believed = {axis: expression(size) for axis, (ours, size) in sizes if isinstance(ours, Size)}
    return {axis: size for axis, size in believed.items() if isinstance(size, int)}


def _to_take_on(x: Tensor, fake: torch.Tensor) -> list[Dim | None]:
    if _trusts_sizes():
        return [_known(size) for size in fake.shape]
    is_doubted = current().scope.doubts_constant_sizes
    taken: list[Dim | None] = []
    for ours, size in zip(x.shape if x.has_shape else [None] * fake.ndim, fake.shape, strict=True):
        atom = None if ours is None else only_atom(ours)
        is_unknown = ours is None or (isinstance(atom, Read) and atom.source is x)
        is_kept = isinstance(ours, int) or (is_unknown and not is_doubted)
        taken.append(_constant(size) if is_kept else None)
    return taken


def _known(size: Any) -> Dim | None:
    formula = expression(size)
    return formula if isinstance(formula, int) else current().scope.symbols.get(formula)


def _learn(size: Any, ours: Dim) -> Dim:
    if not _trusts_sizes():
        return ours
    formula, known = expression(size), current().scope.symbols
    return formula if isinstance(formula, int) else known.setdefault(formula, ours)


def arriving(node_value: ir.Value, fake: Any, *, is_input: bool = False) -> Any:
    """Our value for an ONNX value that comes from outside, and holds what `fake` describes.

    The sizes of an input are its own, even where PyTorch has one symbol for several.
    """
    builder = current()
    if not isinstance(fake, torch.Tensor):
        number = builder.wrap(node_value, SYMBOL_DTYPES[type(fake)], ())
        if is_input and isinstance(fake, torch.SymInt) and _constant(fake) is None:
            _learn(fake, size := item(number, is_count=symbols.is_non_negative(fake)))
            return size
        return conform(number, fake)
    is_trusted = _trusts_sizes() and not is_input
    shape = [_known(size) if is_trusted else _constant(size) for size in fake.shape]
    shape += [2] * fake.is_complex()
    tensor = builder.wrap(node_value, fake.dtype.to_real(), shape)
    learnt = [_learn(*sizes) for sizes in zip(fake.shape, tensor.shape)]
    if is_trusted:
        tensor.refine([*learnt, *shape[fake.ndim :]])
    return Complex.unpack(tensor) if fake.is_complex() else tensor


def _constant(size: Any) -> int | None:
    return formula if isinstance(formula := expression(size), int) else None


def leaving(value: Any) -> Tensor:
    """A value as one ONNX tensor."""
    return value.pack() if isinstance(value, Complex) else constant(value)


def placeholder(fake: Any) -> Any:
    """A stand-in for the result of a refused call, so that the walk can go on."""
    if isinstance(fake, list | tuple):
        return [placeholder(element) for element in fake]
    try:
        return arriving(ir.Value(), fake) if isinstance(fake, (torch.Tensor, *SYMBOLS)) else fake
    except Refusal:
        return None
