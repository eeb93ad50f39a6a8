"""Turns what a capture has assumed into checks in the graph, but for what our sizes prove."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops.capture.tracer.guards import Kind
from onnxscript_ops.capture.tracer.sizes import CONSTANT_SIZES
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import checks
from onnxscript_ops.graph.context import current
from onnxscript_ops.registry import aten
from onnxscript_ops.torch_compat import expression, symbols
from onnxscript_ops.translation.conditions import by_labels, describe, identity
from onnxscript_ops.translation.slots import Slot, values

ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.default, aten._assert_async.msg)
_ON_ALL_ELEMENTS = "all any flatten max mean min ravel std sum var".split()
_ON_SHAPES = (aten.sym_size.int, aten.sym_numel.default)
#: Operators that do not wait for checks in a loop, where that would copy a whole tensor in each
#: iteration.
_ON_PARTS = (aten.select.int, aten.slice.Tensor, aten.cat.default)
_ORDERABLE = (*g.FLOATS, *g.INTEGERS, torch.bool)


def known(condition: Any) -> bool | None:
    """A condition's value, if it is a constant or an earlier check or branch has settled it."""
    value = values(condition)
    if not isinstance(value, g.Tensor):
        return bool(value)
    if value.value is not None:
        return bool(value.value)
    key, is_negated = identity(condition)
    return None if (fact := current().scope.facts.get(key)) is None else fact != is_negated


def learn(condition: Any, holds: bool) -> None:
    key, is_negated = identity(condition)
    current().scope.facts[key] = holds != is_negated
    op, args = condition.call if isinstance(condition.call, tuple) else (None, ())
    if op is torch.sym_not or op is (operator.and_ if holds else operator.or_):
        for part in (x for x in args if isinstance(x, Slot)):
            learn(part, holds != (op is torch.sym_not))


def check_assertion(condition: Any, assert_msg: str = "") -> None:
    """Record an assertion as a check. One that another capture made counts as the model's own."""
    if not known(condition):
        cause = assert_msg if assert_msg in tuple(Kind) else Kind.ASSERTED.value
        if cause == Kind.ASSUMED and by_labels(condition):
            cause = Kind.DECLARED.value
        checks.check(g.convert(values(condition), torch.bool), describe(condition), cause)
        if isinstance(condition, Slot):
            learn(condition, True)
            _unify(condition)


def _unify(condition: Slot) -> None:
    """Give an axis the size that a checked `x.shape[0] == n` says, so that shapes match."""
    op, sides = condition.call if isinstance(condition.call, tuple) else (None, ())
    for read, other in (sides, sides[::-1]) if op is operator.eq else ():
        call, size = getattr(read, "call", None), values(other)
        if isinstance(call, tuple) and call[0] is aten.sym_size.int and isinstance(size, g.Dim):
            slot, axis = call[1]
            value = slot.read()
            if not g.is_static(value.shape[axis]):
                shaped = _with_shape(
                    checks.behind_checks(value), g.replaced(value.shape, axis, size)
                )
                return slot.hold(shaped, slot.version, checks.token())


def check_rank(node: torch.fx.Node, x: Slot, dim: Any = None) -> None:
    """Check that `squeeze` drops the same axes as in PyTorch: a graph's ranks are fixed."""
    shape = x.read().shape
    for axis in g.axes_of(dim, len(shape)) if dim != [] else ():
        size, is_dropped = shape[axis], expression(x.fake.shape[axis]) == 1
        if isinstance(size, g.Size) and is_dropped:
            g.require_equal(size, 1)
        elif isinstance(size, g.Size) and not g.non_negative(size - 2) and _rank_matters(node):
            if symbols.example(x.fake.shape[axis]) == 1:
                raise Refusal(
                    "dim",
                    f"axis {axis} is to be dynamic, but is 1 in the example, and so is dropped",
                    "name the axes to squeeze, or use flatten or reshape",
                )
            checks.require_unequal(size, 1)


def _rank_matters(node: torch.fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        source = pending.pop()
        for user in source.users.keys() - seen:
            name = getattr(getattr(user.target, "overloadpacket", None), "__name__", "")
            is_whole = (
                len(user.args) == 1 and not user.kwargs.get("dim") and name in _ON_ALL_ELEMENTS
            )
            if is_whole or name in ("reshape", "view"):
                continue
            others = [x.meta.get("val") for x in user.all_input_nodes if x is not source]
            is_pointwise = name == "to" or torch.Tag.pointwise in getattr(user.target, "tags", ())
            if not is_pointwise or any(getattr(other, "ndim", 0) for other in others):
                return True
            seen.add(user)
            pending.append(user)
    return False


def may_be_misread(node: torch.fx.Node) -> bool:
    """Whether Python read a size of the result as a constant, though an argument is dynamic."""
    if CONSTANT_SIZES not in node.meta:
        return False
    given = (source.meta.get("val") for source in node.all_input_nodes)
    sizes = (n for x in given for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return any(isinstance(size, torch.SymInt) for size in sizes)


def fix_sizes_read(node: torch.fx.Node, slot: Any) -> None:
    if CONSTANT_SIZES in node.meta and isinstance(slot, Slot):
        fix_sizes(slot, node.meta[CONSTANT_SIZES])


def fix_sizes(slot: Slot, sizes: dict[int, int]) -> None:
    """Give the slot's tensor these constant sizes from here on, under a check."""
    value = slot.read()
    shape = getattr(value, "shape", ())
    if unproven := {a: n for a, n in sizes.items() if a < len(shape) and not g.is_static(shape[a])}:
        for axis, size in unproven.items():
            g.require_equal(shape[axis], size)
        fixed = [unproven.get(axis, size) for axis, size in enumerate(shape)]
        slot.hold(_with_shape(checks.behind_checks(value), fixed), slot.version, checks.token())


@g.partwise
def _with_shape(x: g.Tensor, shape: Sequence[g.Dim]) -> g.Tensor:
    return g.op.Identity(x, shape=shape)


def _reads_a_counter(op: Any, arguments: Sequence[Slot]) -> bool:
    """Whether the call reads a loop's counter.

    A check before it would hide from lowering how it advances.
    """
    return op is aten.item.default and arguments[0].read().ir.producer() is None


def enter_loop() -> None:
    """Note that the graph which is being recorded is a Loop's body."""
    current().scope.is_in_loop = True


def order_after_checks(op: Any, arguments: Sequence[Slot]) -> Any:
    """Make a call wait for the checks so far, so that it cannot fail first. Returns their token."""
    token = checks.token()
    if token is None or op in _ON_SHAPES or not hasattr(op, "_schema"):
        return None
    if any(slot.token is token for slot in arguments):
        return token
    if current().scope.is_in_loop and (op in _ON_PARTS or _reads_a_counter(op, arguments)):
        return None
    for slot in arguments:
        value = slot.read()
        is_computed = isinstance(value, g.Tensor) and value.ir.const_value is None
        if is_computed and isinstance(slot.fake, torch.Tensor) and value.dtype in _ORDERABLE:
            slot.hold(checks.behind_checks(value), slot.version, token)
            return token
    return None
