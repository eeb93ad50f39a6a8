"""`evaluate`: one overload, at once, on a runtime."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import onnxruntime
import torch

from onnxscript_ops import runtimes, targets, torch_compat, versions
from onnxscript_ops.exporter import checking, naming, probes
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.importer import scripts
from onnxscript_ops.lowering import lower
from onnxscript_ops.origin import UNKNOWN_SOURCE
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.registry.declarations import overload_of
from onnxscript_ops.translation import walk
from onnxscript_ops.translation.conformance import arriving
from onnxscript_ops.translation.slots import Slot, fakes
from onnxscript_ops.translation.translator import Translator


def evaluate(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run one overload on ONNX Runtime, through the same translation as `export`.

    Results are tensors, as PyTorch's are. The arguments are left as they were, even by an in-place
    operator, which returns what it would have written.
    """
    probes.require_fit_torch()
    return evaluate_on(runtimes.resolve(), op, args, kwargs, target=installed_target())


def installed_target() -> str:
    """The target for the ONNX Runtime of this environment."""
    is_old = versions.is_older(onnxruntime.__version__, targets.DEFAULT_TARGET_VERSION)
    return "onnxruntime-1.20" if is_old else targets.DEFAULT_TARGET


def evaluate_on(
    runtime: runtimes.Runtime,
    op: Any,
    args: Any,
    kwargs: dict[str, Any],
    *,
    opset: int | None = None,
    target: str = targets.DEFAULT_TARGET,
    threads: int = 1,
) -> Any:
    model, feeds, fake = single_call(overload_of(op), args, kwargs, opset, target)
    if not model.graph.outputs:
        return map_leaves(lambda x: x, fake)
    outputs = iter(runtime.load(ir.to_proto(model), threads=threads).run(feeds))

    def result(like: Any) -> Any:
        if like is None:
            return None
        output = next(outputs)
        if not isinstance(like, torch.Tensor):
            return output.item()
        return torch.view_as_complex(output) if like.is_complex() else output

    results = map_leaves(result, fake)
    return tuple(results) if isinstance(fake, tuple) else results


def single_call(
    op: Any, args: Any, kwargs: dict[str, Any], opset: int | None, target: str
) -> tuple[ir.Model, dict[str, torch.Tensor], Any]:
    """The graph of one call, with every tensor an input; its feeds; and PyTorch's fake result."""
    # Without clean-up, a call on constants alone is translated too, and not left to PyTorch.
    runtime, mode = targets.find(target), torch_compat.new_fake_mode()
    builder = Builder(targets.checked_opset(runtime, opset), optimize=False)
    translator, feeds = Translator(builder, mode), {}
    inputs: list[ir.Value] = []

    def fed(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        dense = x.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        inputs.append(ir.Value(name=f"input{len(inputs)}"))
        feeds[str(inputs[-1].name)] = torch.view_as_real(dense) if dense.is_complex() else dense
        with torch_compat.faking(mode):
            fake = torch.empty(dense.shape, dtype=dense.dtype, device=dense.device)
        return Slot(arriving(inputs[-1], fake), fake)

    with scripts.recording(builder):
        builder.origin = {
            "aten_op": str(op),
            "module": "",
            "source": UNKNOWN_SOURCE,
            "fx_node": "call",
        }
        args, kwargs = map_leaves(fed, (args, kwargs))
        with torch_compat.faking(mode):  # on twins, since an operator may change a fake's shape
            twins = map_leaves(
                lambda x: x.detach() if isinstance(x, torch.Tensor) else x, fakes((args, kwargs))
            )
            fake = op(*twins[0], **twins[1])
        results = translator.attempt(op, args, kwargs, fake)
        walk.raise_refusals(translator)
        wanted = [slot for slot, like in zip(leaves(results), leaves(fake)) if like is not None]
        model = walk.assemble(builder, inputs, [("output", slot) for slot in wanted])
    lower(model.graph, builder, runtime)
    naming.name_everything(model.graph)
    checking.check(model)
    return model, feeds, fake
