"""Operators whose arguments are graphs: control flow, and regions of autocast or no_grad."""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.translation import control_flow
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.conformance import conform, doubting_constant_sizes
from onnxscript_ops.translation.decomposition import decompose
from onnxscript_ops.translation.slots import Slot, paired


def call(translator: BaseTranslator, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
    if op.name() in _REGIONS:
        return _REGIONS[op.name()](translator, *args, **kwargs)
    if writing := torch_compat.writing_to_clones(op):
        return paired(decompose(translator, op, args, kwargs, fake, writing), fake)
    if op.name() not in _CONTROL_FLOW:
        raise Refusal("", "it has no translation", "use torch.cond, while_loop, scan or map")
    results = _CONTROL_FLOW[op.name()](translator, *args)
    with doubting_constant_sizes(True):
        pairs = zip(results, fake, strict=True)
        return [None if x is None else Slot(conform(x, like), like) for x, like in pairs]


def _grad_region(translator: BaseTranslator, enabled: bool, body: Any, *inputs: Slot) -> Any:
    return translator.walk(body, inputs, inline=True)


def _autocast_region(
    translator: BaseTranslator,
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


def _invoke(translator: BaseTranslator, body: Any, identifier: str, *inputs: Slot) -> Any:
    return translator.walk(body, inputs, inline=True)


def _map(translator: BaseTranslator, body: Any, sequences: Any, others: Any) -> Any:
    return control_flow.scan(translator, body, [], sequences, others)


_REGIONS: dict[str, Any] = {
    "wrap_with_set_grad_enabled": _grad_region,
    "wrap_with_autocast": _autocast_region,
    "invoke_subgraph": _invoke,
}
_CONTROL_FLOW: dict[str, Any] = {
    "cond": control_flow.cond,
    "while_loop": control_flow.while_loop,
    "scan": control_flow.scan,
    "map_impl": _map,
}
