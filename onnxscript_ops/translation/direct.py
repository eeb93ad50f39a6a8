"""One translation calls another: on values of the graph, with no captured node behind the call."""

from __future__ import annotations

import re
from typing import Any

import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Size, Tensor, dtypes, item
from onnxscript_ops.graph.context import current
from onnxscript_ops.importer.foreign import Untyped
from onnxscript_ops.registry import declarations
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.torch_compat import direct_calls
from onnxscript_ops.translation.conformance import SYMBOL_DTYPES, conform
from onnxscript_ops.translation.slots import Slot, fakes, values
from onnxscript_ops.translation.translator import Translator


def call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Our own translation of an overload, or of the one of a packet that takes these arguments."""
    if any(isinstance(x, Untyped) for x in leaves((args, kwargs))):
        reason = f"{operator} is called on a value of unknown type"
        raise Refusal("", reason, "call its `typed(dtype, shape)` first")
    op = direct_calls.overload_for(operator, *map_leaves(_likeness, (args, kwargs)))
    types = {argument.name: str(argument.real_type) for argument in op._schema.arguments}
    args = [_as_declared(x, kind) for x, kind in zip(args, types.values())]
    kwargs = {name: _as_declared(x, types.get(name, "")) for name, x in kwargs.items()}
    mode = direct_calls.separate_fake_mode()
    symbols: dict[Size, Any] = {}

    def symbol(size: Any) -> Any:
        if isinstance(size, Size) and size not in symbols:
            symbols[size] = direct_calls.new_size(mode)
            current().scope.symbols[torch_compat.expression(symbols[size])] = size
        return symbols.get(size, size)

    def slot(x: Any) -> Any:
        if isinstance(x, Size):
            return Slot(x, symbol(x))
        if isinstance(x, Tensor) and x.weak:
            kind = next(kind for kind, dtype in SYMBOL_DTYPES.items() if _same_kind(dtype, x.dtype))
            return Slot(x, direct_calls.new_number(mode, kind))
        if not isinstance(x, Tensor | Complex):
            return x
        shape = [symbol(size) for size in x.shape]
        with torch_compat.faking(mode):
            fake = torch.empty(shape, dtype=x.dtype, device="cpu")
        return Slot(conform(x, fake), fake)

    args, kwargs = map_leaves(slot, (args, kwargs))
    with torch_compat.faking(mode):
        fake = op(*fakes(args), **fakes(kwargs))
    with declarations.only_our_own(op):
        results = values(Translator(current(), mode).call(op, args, kwargs, fake))
    return tuple(results) if isinstance(fake, tuple) else results


def _same_kind(a: torch.dtype, b: torch.dtype) -> bool:
    return (a.is_floating_point, a == torch.bool) == (b.is_floating_point, b == torch.bool)


def _likeness(x: Any) -> Any:
    if isinstance(x, Tensor | Complex):
        likeness = torch.ones([1] * min(x.ndim, 1), dtype=x.dtype, device="cpu")
        return likeness.item() if getattr(x, "weak", False) else likeness
    return 1 if isinstance(x, Size) else x


def _as_declared(x: Any, kind: str) -> Any:
    """An argument in the type that its schema declares.

    Scripts and the stock exporter hold numbers and sizes in tensors, and a dtype as ONNX's.
    """
    if "ScalarType" in kind and isinstance(x, int):
        return dtypes.FROM_ONNX.get(x)  # type: ignore[call-overload]
    if "Tensor" in kind:
        return x
    if isinstance(x, list | tuple):
        return [_as_declared(element, kind.replace("List", "")) for element in x]
    if not isinstance(x, Tensor):
        return bool(x) if "bool" in kind and isinstance(x, int) else x
    if x.value is not None:
        return x.value.tolist()
    if "List" in kind:
        return [item(x[index]) for index in range(x.shape[0])]
    return item(x) if re.search(r"\b(Sym)?[iI]nt\b", kind) else x.weakened()
