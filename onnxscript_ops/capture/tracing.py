"""From the user's model and example inputs to an ExportedProgram."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops import origin, torch_adapter
from onnxscript_ops.capture import adapters, attempts, failures, quantized
from onnxscript_ops.capture.control_flow import Conversion
from onnxscript_ops.capture.heap import Heap
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_adapter import pytree, tracing

#: In the `meta` of a program's module: why the decisions at each source line are only checked.
REASONS = "onnxscript_ops_reasons"


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Tracing makes many objects and frees few, so that collecting them is time lost."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    shapes = pytree.tree_map_only(str, tracing.named_axis, dynamic_shapes)
    args, kwargs = _distinct((args, kwargs))

    def trace(strict: bool = False) -> ExportedProgram:
        options: Any = {"strict": strict, "prefer_deferred_runtime_asserts_over_guards": not strict}
        return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, **options)

    conversion = Conversion()
    with (
        quantized.capturable(model) as model,
        adapters.adapted(model) as model,
        torch_adapter.capturing(),
        _mode_of_weights(model),
        _left_as_it_was(model) as heap,
    ):
        try:
            program = attempts.until_settled(trace, heap, conversion)
        except ExportError as error:
            raise failures.located(error) from error.__cause__
        except Exception as error:
            heap.undo()
            if isinstance(error, tracing.FixedAxis) or (strict := _strictly(trace)) is None:
                raise failures.explained(error, conversion.reasons) from error
            program = strict
    reasons = {origin.place(*line): reason for line, reason in conversion.reasons.items()}
    program.graph_module.meta[REASONS] = reasons
    return program


def _strictly(trace: Any) -> ExportedProgram | None:
    """Dynamo reads the bytecode, and so gets past some of what tensors alone cannot."""
    with contextlib.suppress(Exception), tracing.quiet_dynamo():
        return trace(strict=True)
    return None


def _mode_of_weights(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Weights that were made in inference mode can be traced only in it."""
    made_there = any(x.is_inference() and x.requires_grad for x in model.parameters())
    return torch.inference_mode() if made_there else contextlib.nullcontext()


def _distinct(inputs: Any) -> Any:
    """One example tensor passed twice would be captured as one input, and the other ignored."""
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        address = x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
        repeated = address in seen
        seen.add(address)
        return x.detach().clone() if repeated else x

    copies = [own(x) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(inputs)]
    if all(a is b for a, b in zip(copies, pytree.tree_leaves(inputs))):
        return inputs
    return pytree.tree_unflatten(copies, pytree.tree_structure(inputs))


@contextlib.contextmanager
def _left_as_it_was(model: torch.nn.Module) -> Iterator[Heap]:
    """Outside the model, as in a hook's list, only what would hold a fake tensor is undone."""
    heap = Heap([model])
    try:
        yield heap
    finally:
        changes = heap.changes()
        undone = (p for p in changes if p.owner in heap.owned or _holds_fakes(changes[p]))
        heap.write({place: heap.before(place) for place in undone})


def _holds_fakes(value: Any) -> bool:
    held = Heap([value]).seen.values()
    tensors = (x for x in held if isinstance(x, torch.Tensor))
    return any(map(torch_adapter.is_fake, tensors)) or any(
        isinstance(x, torch_adapter.SYMBOLS) for x in held
    )
