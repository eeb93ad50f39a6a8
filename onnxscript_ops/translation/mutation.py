"""In-place operators as functional ones."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.translation.aliasing import overlaps_itself
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.conformance import conform
from onnxscript_ops.translation.slots import fakes

_FILLS = ("fill", "index_fill", "index_put", "masked_fill", "zero")
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def may_write(op: Any) -> bool:
    """Whether a call can matter although nothing uses its result."""
    if not hasattr(op, "_schema") or isinstance(op, torch_compat.HigherOrderOperator):
        return isinstance(op, torch_compat.HigherOrderOperator)
    # These update their running statistics, although their schemas do not say so.
    return op._schema.is_mutable or "batch_norm" in op.name() or "instance_norm" in op.name()


def written_arguments(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def functional_form(op: Any) -> Any:
    """The overload that returns what `op` writes in place or to `out=`, if there is one."""
    if op.namespace != "aten":  # elsewhere, a like name says nothing about what is written
        return None
    if op is aten.polygamma_.default:
        return aten.polygamma.default
    name = op._schema.name.split("::")[1]
    if name.startswith("__i"):
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")

    def kinds(overload: Any) -> list[str]:
        arguments = overload._schema.arguments
        return [str(a.type) for a in arguments if not a.is_out and a.name not in _TENSOR_OPTIONS]

    for candidate in (name, f"{name}_functional"):
        packet = getattr(aten, candidate, None)
        for overload in (getattr(packet, n) for n in packet.overloads()) if packet else ():
            if not overload._schema.is_mutable and kinds(overload) == kinds(op):
                return overload
    return None


def call_in_place(
    translator: BaseTranslator, op: Any, args: Any, kwargs: dict[str, Any], fake: Any
) -> Any:
    """Translate an operator that has a functional form. Returns the slots that it wrote."""
    functional = functional_form(op)
    outs = [a.name for a in op._schema.arguments if a.is_out]
    targets = [kwargs[name] for name in outs] if outs else args[:1]
    kwargs = {name: value for name, value in kwargs.items() if name not in outs}
    if torch.Tag.inplace_view in op.tags:  # it changes the shape, and no element
        return translator.call(functional, args, kwargs, fake)
    if op is aten.bernoulli_.float and len(args) == 1:  # its functional form has no default
        kwargs = {"p": 0.5, **kwargs}
    if op is aten.polygamma_.default:  # the functional form takes the order first
        args = args[::-1]
    if functional.overloadpacket.__name__ not in _FILLS and any(
        map(overlaps_itself, leaves(targets))
    ):
        reason = "its elements overlap in memory, so the result depends on the order of the writes"
        raise Refusal("self", reason, "write to a clone")
    computed = translator.compute(functional, args, kwargs)
    written = list(leaves(targets))
    shapes = list(leaves(fake)) if outs else fakes(written)  # out= may be resized
    for slot, value, like in zip(written, leaves(computed), shapes, strict=True):
        value = g.convert(value, slot.fake.dtype)
        if not outs:
            value = g.expand(value, slot.read().shape)
        slot.fake = like
        slot.write(conform(value, like))
    return None if fake is None else targets[0] if len(targets) == 1 else targets
