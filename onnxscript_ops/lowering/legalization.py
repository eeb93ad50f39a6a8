"""Leaves only nodes that the opset and the target have: as they are, widened, or worked around."""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal, Unavailable
from onnxscript_ops.graph import HALVES, Tensor, dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Request, respell, signature
from onnxscript_ops.lowering.dead_code import release_inputs, with_inner_nodes
from onnxscript_ops.lowering.rewriting import rewrite
from onnxscript_ops.lowering.target import Lowering, Target, active

F = TypeVar("F", bound=Callable[..., Any])

_WIDER = {
    torch.bool: (torch.int32, torch.int64),
    torch.uint8: (torch.int32, torch.int64),
    torch.int8: (torch.int32, torch.int64),
    torch.int16: (torch.int32, torch.int64),
    torch.uint16: (torch.int32, torch.int64),
    torch.int32: (torch.int64,),
    torch.uint32: (torch.int64,),
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}
#: Operators that only pick among their inputs, so small integers can pass through a float that
#: holds them.
_SELECTING = frozenset(
    "ArgMax ArgMin MaxPool NonZero ReduceMax ReduceMin Relu TopK Trilu Unique".split()
)
#: Operators whose results depend on the width of the type, or that widening itself would need.
_NEVER_WIDENED = frozenset(("BitCast", "Cast", "QuantizeLinear", "DequantizeLinear"))

_workarounds: dict[tuple[str, torch.dtype | None], list[Callable[..., Any]]]
_workarounds = collections.defaultdict(list)


def workaround(op_type: str, *only: torch.dtype) -> Callable[[F], F]:
    """Register an exact replacement for where the opset or target lacks a sound `op_type`.

    It takes the operator's inputs and attributes, and may return NotImplemented. One that names
    dtypes is preferred to widening them; one that names none is taken if widening does not help.
    """

    def register(function: F) -> F:
        for dtype in only or (None,):
            _workarounds[op_type, dtype].append(function)
        return function

    return register


@functools.cache
def workarounds() -> dict[tuple[str, torch.dtype | None], list[Callable[..., Any]]]:
    package = importlib.import_module(f"{__package__}.workarounds")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _workarounds


def kernel(op_type: str, *inputs: Any, **options: Any) -> Any:
    """The operator itself, even where the target calls it faulty: for workarounds that guard it."""
    return current().emit(op_type, *inputs, **options, tolerant=True)


def native(op_type: str, dtype: torch.dtype) -> bool:
    """Whether the opset and the target have a sound kernel, so that no workaround is needed."""
    return active.get().target.has(op_type, dtype, current().opset)


def is_restricted(op_type: str, *inputs: Any, **attributes: Any) -> bool:
    """Whether the target rules out this form of an operator, so that no guard could save it."""
    request = current().request(op_type, *inputs, **attributes)
    return active.get().target.restriction(request) is not None


def legalize(lowering: Lowering) -> None:
    """Replace each node that the target cannot run.

    One that has no replacement stays, and is an error only if a result needs it.
    """
    builder, target = lowering.builder, lowering.target
    standard = target.standard()
    causes: dict[ir.Node, Request] = {}

    def rule(node: ir.Node, request: Request) -> Any:
        cause = causes.get(node, request)
        try:
            if request.composite:
                return _expanded(request, target)
            return _served(request, standard if request.tolerant else target)
        except Refusal as refusal:
            lowering.refused.setdefault(node, (refusal, cause))
            return None
        finally:
            causes.update(dict.fromkeys(with_inner_nodes(builder.nodes), cause))

    rewrite(lowering.graph, builder, rule)


def spell_for_opset(lowering: Lowering) -> None:
    """Spell each node for the exported opset.

    Until this last pass, it was spelled for the newest.
    """
    builder = lowering.builder
    for node in lowering.graph.all_nodes():
        request = None if node in lowering.refused else builder.request_of(node)
        spelled = request and respell(request, builder.opset)
        if request is None or spelled is None:
            continue
        if len(spelled.inputs) < len(request.inputs) or spelled.attributes != request.attributes:
            known = signature(node.op_type, builder.opset)
            assert known is not None
            node.resize_inputs(len(spelled.inputs))
            node.attributes.clear()
            node.attributes.update((a.name, a) for a in known.to_attributes(spelled.attributes))


def _expanded(request: Request, target: Target) -> Any:
    builder, composite = current(), request.composite
    assert composite is not None
    if composite.fallback is None:
        return composite.definition(*request.inputs, **request.attributes)
    op_type, fallback = composite.fallback
    with builder.subgraph() as nodes:
        results = composite.definition(*request.inputs, **request.attributes)
    if all(_runs_if_widened(builder.requests[n], target) for n in nodes if n.op_type == op_type):
        builder.nodes += nodes
        return results
    for node in nodes:
        release_inputs(node)
    return fallback(*request.inputs, **request.attributes)


def _runs_if_widened(request: Request, target: Target) -> bool:
    lacking = target.lacking(request, current().opset)
    return lacking is None or _wider_kernel(request, target, *lacking) is not None


def _wider_kernel(
    request: Request, target: Target, variable: str, dtype: torch.dtype | None
) -> torch.dtype | None:
    op_type, opset = request.op_type, current().opset
    if respell(request, opset) is None or target.restriction(request):
        return None
    wider = _wider_types(op_type, dtype)
    return next((wide for wide in wider if target.runs(op_type, opset, variable, wide)), None)


def _served(request: Request, target: Target) -> list[Tensor] | None:
    """What takes a node's place, or None if it runs as it is."""
    op_type, opset = request.op_type, current().opset
    if (lacking := target.lacking(request, opset)) is None:
        return None
    variable, dtype = lacking
    # A workaround that names a dtype guards the kernel, which is no help if this form of the node
    # is ruled out.
    if not target.restriction(request) and (results := _worked_around(request, dtype)) is not None:
        return results
    # A guarded float32 kernel stays on a GPU, which may have no float64.
    is_guarded = all((op_type, torch.float32) in table for table in (target.faults, workarounds()))
    if dtype in HALVES and is_guarded and not target.restriction(request):
        return _widened(request, variable, torch.float32)
    if wide := _wider_kernel(request, target, variable, dtype):
        return _widened(request, variable, wide)
    if (results := _worked_around(request, None)) is not None:
        return results
    for wide in _wider_types(op_type, dtype):
        if (op_type, wide) in workarounds() and not (
            request.tolerant or target.restriction(request)
        ):
            return _widened(request, variable, wide)
    if reason := target.restriction(request):
        raise Unavailable(f"target {target.name!r} {reason}")
    known = signature(op_type, opset)
    if known is None or respell(request, opset) is None or dtype is None:
        raise Unavailable(f"opset {opset} lacks the form of {op_type} that it needs")
    who = f"target {target.name!r}" if dtype in known.allowed[variable] else f"opset {opset}"
    raise Unavailable(f"it needs {op_type} on {dtypes.name(dtype)}, which {who} lacks")


def _widened(request: Request, variable: str, dtype: torch.dtype) -> list[Tensor]:
    known = signature(request.op_type, current().opset) or signature(request.op_type)
    assert known is not None
    # The inputs beyond `max_inputs`, such as the axes, are attributes in this opset.
    own = dataclasses.replace(request, inputs=request.inputs[: known.max_inputs])
    narrow = own.types(known)[variable]
    inputs = [
        x.to(dtype)
        if x is not None and x.dtype == narrow and known.input_type(i) == variable
        else x
        for i, x in enumerate(own.inputs)
    ]
    inputs += request.inputs[known.max_inputs :]
    results = current().record(dataclasses.replace(request, inputs=inputs))
    return [x.to(narrow) if known.output_type(i) == variable else x for i, x in enumerate(results)]


def _wider_types(op_type: str, dtype: torch.dtype | None) -> Iterator[torch.dtype]:
    if dtype is None or op_type in _NEVER_WIDENED:
        return
    yield from _WIDER.get(dtype, ())
    if op_type in _SELECTING and not dtype.is_floating_point:
        yield from (wide for wide in (torch.float32, torch.float64) if dtypes.holds(wide, dtype))


def _worked_around(request: Request, dtype: torch.dtype | None) -> list[Tensor] | None:
    for function in () if request.tolerant else workarounds().get((request.op_type, dtype), ()):
        returned = function(*request.inputs, **request.attributes)
        if returned is not NotImplemented:
            results = [returned] if isinstance(returned, Tensor) else list(returned)
            if len(results) >= request.outputs:
                return results
    return None
