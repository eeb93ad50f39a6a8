"""In-place operators as functional ones, and writes to a view as new values of its base."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops import torch_adapter
from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.translation.conformance import conform
from onnxscript_ops.translation.slots import Slot, View, fakes, values

if TYPE_CHECKING:
    from onnxscript_ops.translation.translator import Translator

#: Views that keep every element, in order.
_RESHAPES = frozenset(
    """_unsafe_view alias contiguous detach dropout flatten lift_fresh ravel reshape reshape_as
    resolve_conj resolve_neg squeeze to type_as unflatten unsqueeze view view_as""".split()
)
#: Views whose inverse is another view.
_INVERSES = {
    aten.t.default: aten.t.default,
    aten.transpose.int: aten.transpose.int,
    aten.conj.default: aten.conj.default,
    aten._conj.default: aten._conj.default,
    aten._neg_view.default: aten._neg_view.default,
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}
_DROPOUTS = {
    getattr(aten, f"{kind}dropout").default for kind in ("", "alpha_", "feature_", "feature_alpha_")
}
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def may_write(op: Any) -> bool:
    """Whether a call can matter although nothing uses its result."""
    if not hasattr(op, "_schema") or isinstance(op, torch_adapter.HigherOrderOperator):
        return isinstance(op, torch_adapter.HigherOrderOperator)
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
    translator: Translator, op: Any, args: Any, kwargs: dict[str, Any], fake: Any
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


def with_aliases(
    translator: Translator, op: Any, args: Any, kwargs: dict[str, Any], result: Any, fake: Any
) -> Any:
    """Slots for a call's results, tied to the arguments that they are views of."""
    given = [x for x in leaves((args, kwargs)) if isinstance(x, Slot)]
    witness = fake
    if op in _DROPOUTS and not (args[1] and args[2]):  # eager PyTorch returns the tensor itself
        witness = args[0].fake
    elif translator.aliases_unknown and hasattr(op, "_schema"):
        if op.is_view or torch_adapter.is_composite(op):
            witness = translator.fake_result(op, args, kwargs)

    def slot(value: Any, like: Any, seen: Any, index: int | None) -> Any:
        if isinstance(like, list | tuple):  # a list among the results, as histogramdd's edges
            return [Slot(*parts) for parts in zip(value, like)]
        base = next((x for x in given if torch_adapter.shares_storage(x.fake, seen)), None)
        if base is None:
            return Slot(value, like)

        def derive(source: Slot = base) -> Any:
            swapped = map_leaves(lambda x: source if x is base else x, (args, kwargs))
            again = translator.compute(op, *swapped, *([fake] if source is base else []))
            return again if index is None else again[index]

        absorb = functools.partial(_absorb, translator, op, args, base, like, derive)
        return Slot(value, like, View(base, derive, absorb))

    if isinstance(fake, list | tuple):
        return [slot(*parts, index) for index, parts in enumerate(zip(result, fake, witness))]
    return slot(result, fake, witness, None)


def _absorb(
    translator: Translator, op: Any, args: Any, base: Slot, fake: Any, derive: Any, value: Any
) -> Any:
    old, new = base.read(), Slot(value, fake)
    if op in _SCATTERS:
        return translator.compute(_SCATTERS[op], [base, new, *args[1:]], {}, base.fake)
    if op in _INVERSES:
        return translator.compute(_INVERSES[op], [new, *args[1:]], {}, base.fake)
    if op is aten.permute.default:
        order = [axis % value.ndim for axis in values(args[1])]
        return g.permute(value, [order.index(axis) for axis in range(value.ndim)])
    if op in (aten.real.default, aten.imag.default) and isinstance(old, g.Complex):
        return g.Complex(value, old.imag) if op is aten.real.default else g.Complex(old.real, value)
    if fake.dtype != base.fake.dtype or fake.is_conj() != base.fake.is_conj():
        raise Refusal("self", f"it writes through {op}", "write to a clone, or to the base itself")
    if op.overloadpacket.__name__ in _RESHAPES:
        return g.reshape(value, old.shape)
    # Any other view: taking the same view of the elements' numbers says where each one goes.
    with torch_adapter.faking(translator.fake_mode):
        like = torch.empty_strided(base.fake.shape, base.fake.stride(), dtype=torch.int64)
    numbers = g.flatten(derive(Slot(g.reshape(g.arange(old.numel), old.shape), like)))

    def scatter(into: g.Tensor, updates: g.Tensor) -> g.Tensor:
        return g.reshape(
            g.op.ScatterElements(g.flatten(into), numbers, g.flatten(updates)), old.shape
        )

    if isinstance(old, g.Complex):
        return g.Complex(scatter(old.real, value.real), scatter(old.imag, value.imag))
    return scatter(old, value)
