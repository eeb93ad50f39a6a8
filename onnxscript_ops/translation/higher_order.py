"""Operators whose arguments are graphs: control flow, and regions of autocast or no_grad."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from onnxscript_ops import graph as g
from onnxscript_ops import torch_adapter
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph.context import current
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.translation.conformance import conform
from onnxscript_ops.translation.decomposition import decompose
from onnxscript_ops.translation.slots import Slot, paired, values

if TYPE_CHECKING:
    from onnxscript_ops.translation.translator import Translator


def call(translator: Translator, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
    if op.name() in _REGIONS:
        return _REGIONS[op.name()](translator, *args, **kwargs)
    if writing := torch_adapter.writing_to_clones(op):
        return paired(decompose(translator, op, args, kwargs, fake, writing), fake)
    if op.name() not in _CONTROL_FLOW:
        raise Refusal("", "it has no translation", "use torch.cond, while_loop, scan or map")
    results = _CONTROL_FLOW[op.name()](translator, *values(args))
    return [Slot(conform(value, like), like) for value, like in zip(results, fake, strict=True)]


def _grad_region(translator: Translator, enabled: bool, body: Any, *inputs: Slot) -> Any:
    return translator.walk(body, inputs, inline=True)


def _autocast_region(
    translator: Translator,
    device: str,
    dtype: Any,
    enabled: bool,
    cache: Any,
    body: Any,
    *inputs: Slot,
) -> Any:
    outer = translator.autocast
    if enabled:
        translator.autocast = device, dtype or torch.get_autocast_dtype(device)
    elif outer and outer[0] == device:
        translator.autocast = None
    try:
        return translator.walk(body, inputs, inline=True)
    finally:
        translator.autocast = outer


def _invoke(translator: Translator, body: Any, identifier: str, *inputs: Slot) -> Any:
    return translator.walk(body, inputs, inline=True)


def _apply(translator: Translator, body: torch.fx.GraphModule, *inputs: Any) -> list[Any]:
    """A body's results as tensors, for the given values of its placeholders."""
    slots = []
    for node, value in zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True):
        fake = node.meta.get("val", value)
        slots.append(Slot(conform(value, fake), fake))
    results = leaves(values(translator.walk(body, slots)))
    if any(slot.version for slot in slots):
        raise Refusal("", "its body writes to one of its inputs", "clone that input in the body")
    return [x if isinstance(x, g.Complex) else g.constant(x) for x in results]


def _cond(
    translator: Translator, condition: Any, if_true: Any, if_false: Any, operands: Any
) -> Any:
    return g.cond(
        g.convert(condition, torch.bool),
        lambda: _apply(translator, if_true, *operands),
        lambda: _apply(translator, if_false, *operands),
    )


def _while_loop(translator: Translator, proceed: Any, body: Any, state: Any, others: Any) -> Any:
    builder = current()
    outside = builder.memo

    def holds(*now: Any) -> Any:
        # The condition is translated twice and shares the body's symbols, but each time they mean
        # other values. So it sees only what was known before the loop.
        enclosing, builder.memo = builder.memo, outside.new_child()
        try:
            return _apply(translator, proceed, *now, *others)[0]
        finally:
            builder.memo = enclosing

    return g.loop(
        None,
        lambda step, *now: _apply(translator, body, *now, *others),
        [x if isinstance(x, g.Complex) else g.constant(x) for x in state],
        proceed=holds,
    )


def _scan(translator: Translator, body: Any, state: Any, sequences: Any, others: Any) -> Any:
    def step(index: g.Tensor, *now: Any) -> list[Any]:
        return _apply(translator, body, *now, *(x[index] for x in sequences), *others)

    return g.loop(sequences[0].shape[0], step, state)


def _map(translator: Translator, body: Any, sequences: Any, others: Any) -> Any:
    return _scan(translator, body, [], sequences, others)


_REGIONS: dict[str, Any] = {
    "wrap_with_set_grad_enabled": _grad_region,
    "wrap_with_autocast": _autocast_region,
    "invoke_subgraph": _invoke,
}
_CONTROL_FLOW: dict[str, Any] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
