"""An operator that has no translation, as the graph of others that PyTorch says it equals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.capture import control_flow
from onnxscript_ops.capture.tracer import interception, recording, sizes
from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.conformance import conform, unproven_sizes
from onnxscript_ops.translation.slots import Slot, values


def _original_view(op: Any) -> Callable[..., Any] | None:
    """`aten.permute` for `aten.permute_copy`: a graph's values are all copies anyway."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-5], None) if name.endswith("_copy") else None
    return packet if torch.Tag.view_copy in op.tags else None


def decompose(
    translator: BaseTranslator,
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    fake: Any,
    function: Callable[..., Any] | None = None,
) -> Any:
    """The call's values by `function`, or else by PyTorch's decomposition, or NotImplemented."""
    function = function or _original_view(op) or torch_compat.decomposition(op)
    if function is None or op in translator.decomposing:
        return NotImplemented
    traced_kinds = (torch.Tensor, *torch_compat.SYMBOLS)
    given = [x for x in leaves((args, kwargs)) if isinstance(x, Slot)]
    slots = list(dict.fromkeys(x for x in given if isinstance(x.fake, traced_kinds)))
    declined = False

    def call(*inputs: Any) -> Any:
        nonlocal declined
        fed = dict(zip(slots, inputs))
        positional, named = map_leaves(
            lambda x: fed.get(x, x.fake) if isinstance(x, Slot) else x, (args, kwargs)
        )
        result = control_flow.forked(site, lambda: function(*positional, **named))
        declined = result is NotImplemented
        return [] if declined else [map_leaves(lambda x: x, result)]

    conversion, site = control_flow.Conversion(rewrites=False), control_flow.Site(str(op), 0)
    autocast = (
        torch.autocast(*translator.autocast) if translator.autocast else contextlib.nullcontext()
    )
    try:
        with torch_compat.faking(translator.fake_mode), autocast:
            inputs = [sizes.twin(x.fake, unproven_sizes(x.read(), x.fake)) for x in slots]
            with conversion.attempt(learns=False) as this, interception.recording(this):
                this.ledger.watches_cpp = True
                module = torch_compat.trace(call, inputs)
    except (Exception, recording.Unconvertible) as error:
        summary = str(error).strip().split("\n")[0]
        raise Refusal("", f"PyTorch's decomposition of it fails: {summary}") from error
    if conversion.fixes_a_size:
        raise Refusal(
            "",
            "PyTorch's decomposition of it holds for one size of a dynamic axis",
            "make that axis static in dynamic_shapes",
        )
    if declined:
        return NotImplemented
    translator.decomposing.append(op)
    try:
        (result,) = values(translator.walk(module, slots))
    finally:
        translator.decomposing.pop()
    return conform(result, fake, cast=True)
