"""Which results are views of an argument, and a write to a view as a new value of its base."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.calls import by_name, leaves, map_leaves
from onnxscript_ops.torch_compat import symbols
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.slots import Slot, View, values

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
_OVERLAPPING = "as_strided broadcast_tensors broadcast_to expand expand_as meshgrid unfold".split()
_PIECES = "chunk split split_with_sizes unbind".split()
#: Operators that copy, unless their argument happens to be contiguous.
_COPIES = "contiguous flatten ravel reshape reshape_as".split()


def _name(op: Any) -> str:
    return getattr(getattr(op, "overloadpacket", op), "__name__", "")


def with_aliases(
    translator: BaseTranslator, op: Any, args: Any, kwargs: dict[str, Any], result: Any, fake: Any
) -> Any:
    """Slots for a call's results, tied to the arguments that they are views of."""
    given = [x for x in leaves((args, kwargs)) if isinstance(x, Slot)]
    witness = fake
    if op in _DROPOUTS and not (args[1] and args[2]):  # eager PyTorch returns the tensor itself
        witness = args[0].fake
    elif translator.aliases_unknown and hasattr(op, "_schema"):
        if op.is_view or torch_compat.is_composite(op):
            witness = translator.fake_result(op, args, kwargs)

    is_view = bool(given) and torch_compat.shares_storage(
        given[0].fake, next(leaves(witness), None)
    )
    if is_view and _name(op) in _PIECES:
        return _pieces(translator, op, args, kwargs, result, fake)
    if not is_view and translator.has_writes and _name(op) in _COPIES and not kwargs:
        return _copy_or_view(given[0], result, fake, _name(op).startswith("reshape"))

    def slot(value: Any, like: Any, seen: Any, index: int | None) -> Any:
        if isinstance(like, list | tuple):  # a list among the results, as histogramdd's edges
            return [Slot(*parts) for parts in zip(value, like)]
        base = next((x for x in given if torch_compat.shares_storage(x.fake, seen)), None)
        if base is None:
            return Slot(value, like)

        def derive(source: Slot = base) -> Any:
            swapped = map_leaves(lambda x: source if x is base else x, (args, kwargs))
            again = translator.compute(op, *swapped, *([fake] if source is base else []))
            return again if index is None else again[index]

        absorb = functools.partial(_absorb, translator, op, args, base, like, derive)
        return Slot(value, like, View(base, derive, absorb, _name(op) in _OVERLAPPING))

    if isinstance(fake, list | tuple):
        return [slot(*parts, index) for index, parts in enumerate(zip(result, fake, witness))]
    return slot(result, fake, witness, None)


def _absorb(
    translator: BaseTranslator, op: Any, args: Any, base: Slot, fake: Any, derive: Any, value: Any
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
    if _name(op) in _RESHAPES:
        return g.reshape(value, old.shape)
    # Any other view: taking the same view of the elements' numbers says where each one goes.
    with torch_compat.faking(translator.fake_mode):
        like = torch.empty_strided(base.fake.shape, base.fake.stride(), dtype=torch.int64)
    numbers = g.flatten(derive(Slot(g.reshape(g.arange(old.numel), old.shape), like)))

    def scatter(into: g.Tensor, updates: g.Tensor) -> g.Tensor:
        flat, updates = g.flatten(into), g.flatten(updates)
        if _name(op) not in _OVERLAPPING:
            return g.reshape(g.op.ScatterElements(flat, numbers, updates), old.shape)
        # An element that was not written must not undo the write to its twin: it goes to a spare.
        places = g.where(
            _differs(g.take(flat, numbers, 0), updates), numbers, g.constant(old.numel)
        )
        written = g.op.ScatterElements(g.pad(flat, {0: (0, 1)}), places, updates)
        return g.reshape(g.narrow(written, 0, 0, old.numel), old.shape)

    if isinstance(old, g.Complex):
        return g.Complex(scatter(old.real, value.real), scatter(old.imag, value.imag))
    return scatter(old, value)


def _pieces(
    translator: BaseTranslator, op: Any, args: Any, kwargs: Any, result: Any, fake: Any
) -> Any:
    """The pieces of a split as separate views, so that a write to one spares the others."""
    base, *_, dim = by_name(op, args, kwargs).values()
    if _name(op) == "unbind":
        cuts: Any = [(aten.select.int, [base, dim, index]) for index in range(len(fake))]
    else:
        ends = itertools.pairwise(itertools.accumulate([0, *(x.shape[dim] for x in result)]))
        cuts = [(aten.slice.Tensor, [base, dim, start, stop, 1]) for start, stop in ends]
    slots = []
    for (cut, arguments), value, like in zip(cuts, result, fake):
        derive = functools.partial(translator.compute, cut, arguments, {}, like)
        absorb = functools.partial(_absorb, translator, cut, arguments, base, like, derive)
        slots.append(Slot(value, like, View(base, derive, absorb)))
    return slots


def _copy_or_view(base: Slot, value: Any, fake: Any, is_reshape: bool) -> Slot:
    """The slot of a copy that is a view at some sizes.

    That is where the right axes are 1, or where a reshape is to the same shape.
    """
    copy, shape = Slot(value, fake), base.read().shape
    groups = symbols.axes_that_make_contiguous(base.fake)
    # The result is a view if both sizes of each pair are equal, in any of these lists.
    cases = [[(shape[axis], 1) for axis in axes] for axes in groups]
    if is_reshape and len(shape) == value.ndim:
        pairs = list(zip(shape, value.shape))
        cases += [pairs] * all(m == n or not g.is_static(m, n) for m, n in pairs)
    if not cases:
        return copy

    def is_view() -> g.Tensor:
        equal = ((g.constant(m - n) == 0 for m, n in pairs) for pairs in cases)
        return functools.reduce(operator.or_, (functools.reduce(operator.and_, x) for x in equal))

    def derive() -> Any:
        return g.where(is_view(), g.reshape(base.read(), value.shape), copy.read())

    def absorb(new: Any) -> Any:
        copy.write(new)
        return g.where(is_view(), g.reshape(new, shape), base.read())

    return Slot(value, fake, View(base, derive, absorb))


def overlaps_itself(slot: Slot) -> bool:
    """Whether two of a tensor's elements share memory, at the example's sizes."""
    view = slot.view
    while view is not None and not view.overlaps:
        view = view.base.view
    if view is None:
        return False
    numbers = ([symbols.example(n) for n in x] for x in (slot.fake.stride(), slot.fake.shape))
    reach = 1
    for stride, size in sorted(pair for pair in zip(*numbers) if None not in pair):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _differs(a: g.Tensor, b: g.Tensor) -> g.Tensor:
    if not a.is_float:
        return a != b
    return ((a != b) | (1 / a != 1 / b)) & ~(g.isnan(a) & g.isnan(b))  # 1 / x tells -0.0 from 0.0
