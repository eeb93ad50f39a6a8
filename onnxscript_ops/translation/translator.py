"""Walks an FX graph, and records the translation of each call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from onnxscript_ops import origin, torch_compat
from onnxscript_ops.capture.tracer.recording import GUESSED, SQUEEZES
from onnxscript_ops.errors import WRITE_A_TRANSLATION, Refusal, Unsupported
from onnxscript_ops.graph import constant, convert
from onnxscript_ops.registry import aten, calls
from onnxscript_ops.registry.declarations import lookup
from onnxscript_ops.translation import (
    aliasing,
    assumptions,
    custom,
    foreach,
    higher_order,
    mutation,
    user_writes,
)
from onnxscript_ops.translation.base import UNKNOWN, BaseTranslator
from onnxscript_ops.translation.conformance import (
    conform,
    doubting_constant_sizes,
    placeholder,
    unproven_sizes,
)
from onnxscript_ops.translation.constant_calls import fold
from onnxscript_ops.translation.decomposition import decompose
from onnxscript_ops.translation.slots import Slot, fakes, paired, values


class Translator(BaseTranslator):
    """Turns calls on slots into nodes, and keeps a list of the calls that were refused."""

    def walk(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        inline: bool = False,
        wanted: Sequence[int] | None = None,
    ) -> Any:
        graph, enclosing, was_observed = module.graph, self.builder.origin, self._observed
        slots = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        outputs: Any = graph.output_node().args[0]
        outputs = outputs if wanted is None else [outputs[position] for position in wanted]
        self._observed = was_observed and inline
        try:
            for node in slots:
                assumptions.fix_sizes_read(node, slots[node])
            for node in needed(graph, outputs):
                args, kwargs = arguments_of(node, slots)
                if node.op == "get_attr":
                    slots[node] = self._attribute(operator.attrgetter(str(node.target))(module))
                    continue
                if not self.decomposing:
                    self.builder.origin = origin.describe(node, enclosing, self._observed)
                if node.target is operator.getitem and isinstance(args[0], list | tuple):
                    slots[node] = args[0][args[1]]
                else:
                    slots[node] = self._translate(node, args, kwargs)
                assumptions.fix_sizes_read(node, slots[node])
        finally:
            self.builder.origin, self._observed = enclosing, was_observed
        return torch.fx.map_arg(outputs, slots.__getitem__)

    def _translate(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        op, fake, self.node = node.target, node.meta.get("val"), node
        if op in assumptions.ASSERTIONS:
            return assumptions.check_assertion(*args, **kwargs)
        given = [x for x in calls.leaves((args, kwargs)) if isinstance(x, Slot)]
        token = assumptions.order_after_checks(op, given)
        unproven = [x for x in given if unproven_sizes(x.read(), x.fake)]
        with doubting_constant_sizes(bool(unproven) or GUESSED in node.meta):
            run = self.call if self.decomposing else self.attempt
            result = self._unless_sizes_are_needed(op, args, kwargs, fake, unproven)
            result = run(op, args, kwargs, fake) if result is NotImplemented else result
        for slot in calls.leaves(result):
            if isinstance(slot, Slot) and slot.call is None:
                slot.call, slot.token = (op, args), token
        if self._observed and not self.decomposing:
            self.observe(self.builder.origin["fx_node"], result)
        return result

    def _unless_sizes_are_needed(
        self, op: Any, args: Any, kwargs: Any, fake: Any, unproven: list[Slot]
    ) -> Any:
        """Try a call.

        If it is refused, take on PyTorch's constant sizes under a check, for a retry.
        """
        if unproven and not isinstance(op, torch_compat.HigherOrderOperator):
            try:
                return self.call(op, args, kwargs, fake)
            except Exception:
                for slot in unproven:
                    assumptions.fix_sizes(slot, unproven_sizes(slot.read(), slot.fake))
        return NotImplemented

    def _attribute(self, held: Any) -> Any:
        if not isinstance(held, torch.Tensor):
            return held
        return Slot(constant(held), self.fake_mode.from_tensor(held, static_shapes=True))

    def attempt(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        """`call`, with a refusal noted and not raised, so that one error can list them all."""
        try:
            return self.call(op, args, kwargs, fake)
        except Exception as error:
            self.first_error = self.first_error or error
            name, reason = origin.operator_name(op), str(error).strip().rstrip(".")
            if not isinstance(error, Refusal):
                reason = f"its translation raised {type(error).__name__}: {reason}"
            if (name, reason) in self.refused:
                self.refused[name, reason].count += 1
            else:
                way_out = getattr(error, "way_out", WRITE_A_TRANSLATION)
                source = self.builder.origin.get("source", origin.UNKNOWN_SOURCE)
                self.refused[name, reason] = Unsupported(name, reason, way_out, source)
        return paired(placeholder(fake), fake)

    def call(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        if op in SQUEEZES and self.node is not None and self.node.target is op:
            assumptions.check_rank(self.node, *args, **kwargs)
        if isinstance(op, torch_compat.HigherOrderOperator):
            if op not in self.table:
                return higher_order.call(self, op, args, kwargs, fake)
        elif user_writes.applies(self, op):
            return user_writes.call(self, op, args, kwargs, fake)
        elif op not in self.table:
            if foreach.applies(op) and not lookup(op, False):
                return foreach.call(self, op, args, kwargs, fake)
            if hasattr(op, "_schema") and op._schema.is_mutable and not lookup(op, False):
                if mutation.functional_form(op) is not None:
                    return mutation.call_in_place(self, op, args, dict(kwargs), fake)
        if op is aten.as_strided.default:
            args, kwargs = _on_whole_storage(args, kwargs), {}
        result = self.compute(op, args, kwargs, fake)
        return aliasing.with_aliases(self, op, args, kwargs, result, fake)

    def compute(self, op: Any, args: Any, kwargs: Any, fake: Any = UNKNOWN) -> Any:
        if fake is UNKNOWN:
            fake = self.fake_result(op, args, kwargs)
        if op in self.table:
            return custom.call(self.table[op], values(args), values(kwargs), fake)
        if not hasattr(op, "_schema"):  # Python's arithmetic, on sizes
            if (translation := lookup(op, False)) is None:
                raise Refusal("", "it has no translation")
            return conform(translation.function(*values(args)), fake)
        if self.autocast and torch_compat.is_autocast(op, self.autocast[0]):
            args = calls.map_leaves(lambda x: self._autocast(x, fake), args)
        positional, named = values(args), values(kwargs)
        if (
            self.builder.optimize
            and (folded := fold(op, positional, named, fake)) is not NotImplemented
        ):
            return conform(folded, fake)
        is_complex = calls.is_complex((positional, named), fake)
        if translation := lookup(op, is_complex):
            slots = calls.by_name(op, args, kwargs)
            this = calls.Call(op, fakes(slots), fake)
            result = calls.run(translation, this, calls.by_name(op, positional, named))
            if result is not NotImplemented:
                result = conform(result, fake, cast=translation.compute is not None)
                for name, value in this.writes.items():
                    slots[name].write(conform(value, slots[name].fake, cast=True))
                return result
        if (result := decompose(self, op, args, kwargs, fake)) is not NotImplemented:
            return result
        subject = f"{op}, which it decomposes into," if self.decomposing else "it"
        kind = " for complex tensors" if is_complex else " for these arguments" * bool(translation)
        raise Refusal("", f"{subject} has no translation{kind}")

    def _autocast(self, x: Any, result: Any) -> Any:
        """An argument as autocast casts it: a float other than float64 takes the result's dtype."""
        dtype = next(calls.leaves(result)).dtype
        if not isinstance(x, Slot) or not isinstance(x.fake, torch.Tensor):
            return x
        if not x.fake.is_floating_point() or x.fake.dtype in (dtype, torch.float64):
            return x
        with torch_compat.faking(self.fake_mode):
            fake = x.fake.to(dtype)
        return Slot(convert(x.read(), dtype), fake)


def arguments_of(node: torch.fx.Node, slots: dict[torch.fx.Node, Any]) -> tuple[Any, Any]:
    return torch.fx.map_arg((node.args, node.kwargs), slots.__getitem__)


def needed(graph: torch.fx.Graph, outputs: Any = None) -> list[torch.fx.Node]:
    """The calls and attributes that an output, a write or a check depends on, in order."""
    live = {graph.output_node()} if outputs is None else set(calls.leaves(outputs))
    for node in reversed(graph.nodes):
        is_checked = outputs is not None and node.target in assumptions.ASSERTIONS
        is_checked |= outputs is not None and assumptions.may_be_misread(node)
        if node in live or is_checked or mutation.may_write(node.target):
            live.update((node, *node.all_input_nodes))
    return [n for n in graph.nodes if n in live and n.op in ("call_function", "get_attr")]


def _on_whole_storage(args: Any, kwargs: Any) -> list[Any]:
    """The arguments of `as_strided` on the root tensor, since it addresses the whole storage."""
    x, size, stride, offset = calls.by_name(aten.as_strided.default, args, kwargs).values()
    if x.root.fake.dtype != x.fake.dtype:
        raise Refusal("self", "it is a view of another dtype", "clone it first")
    if offset is None:
        offset = torch_compat.expression(x.fake.storage_offset())
        if not isinstance(offset, int):
            raise Refusal("storage_offset", "the view's own is dynamic", "pass it, or clone first")
    return [x.root, size, stride, offset]
