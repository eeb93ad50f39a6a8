"""How a requested node is served: as it is, in a wider type, or by a workaround."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from onnxscript_ops.errors import Unavailable
from onnxscript_ops.graph import Tensor, dtypes
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request, respell, signature
from onnxscript_ops.targets.tables import Kernels

F = TypeVar("F", bound=Callable[..., Any])

_WIDER = {
    torch.bool: (torch.uint8, torch.int32, torch.int64),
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
#: These only pick among their inputs, so small integers can pass through a float that holds them.
_SELECTING = frozenset("ArgMax ArgMin MaxPool ReduceMax ReduceMin Relu TopK Trilu Unique".split())
#: What these give depends on the width of the type.
_NEVER_WIDENED = frozenset(("BitCast", "QuantizeLinear", "DequantizeLinear"))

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


@dataclasses.dataclass(frozen=True)
class Target:
    """A runtime that graphs are written for."""

    name: str
    newest_opset: int
    #: None stands for everything that the standard allows.
    kernels: Kernels | None = None
    #: Kernels that exist and give wrong results, as (operator, dtype).
    faults: frozenset[tuple[str, torch.dtype]] = frozenset()

    @property
    def is_standard(self) -> bool:
        """Whether graphs are written for the standard alone, and for no runtime in particular."""
        return self.kernels is None

    def accepts(self, request: Request, opset: int) -> bool:
        """Whether a node, spelled for `opset`, runs as it is."""
        known = signature(request.op_type, opset)
        return known is not None and all(
            self._runs(request.op_type, opset, *typed) for typed in request.types(known).items()
        )

    def has(self, op_type: str, dtype: torch.dtype, opset: int) -> bool:
        known = signature(op_type, opset)
        return known is not None and self._runs(
            op_type, opset, _data_variable(op_type, opset), dtype
        )

    def _runs(self, op_type: str, opset: int, variable: str, dtype: torch.dtype) -> bool:
        known = signature(op_type, opset)
        if known is None or dtype not in known.allowed.get(variable, (dtype,)):
            return False
        if variable == _data_variable(op_type, opset) and (op_type, dtype) in self.faults:
            return False
        return self.kernels is None or self.kernels.runs(op_type, opset, variable, dtype)

    def lower(self, builder: Builder, request: Request) -> list[Tensor]:
        op_type, opset = request.op_type, builder.opset
        spelled, known = respell(request, opset), signature(op_type, opset) or signature(op_type)
        assert known is not None
        types = (spelled or request).types(known)
        lacking = [v for v, dtype in types.items() if not self._runs(op_type, opset, v, dtype)]
        if spelled is not None and not lacking:
            return builder.record(spelled)

        variable = lacking[0] if lacking else _data_variable(op_type, opset)
        dtype = types.get(variable)
        wider = list(_wider_types(op_type, dtype))
        if (results := _work_around(request, dtype)) is not None:
            return results
        for candidate in wider if spelled is not None else ():
            if self._runs(op_type, opset, variable, candidate):
                return self._widened(builder, request, variable, candidate)
        if (results := _work_around(request, None)) is not None:
            return results
        for candidate in wider:
            if (op_type, candidate) in _workarounds:
                return self._widened(builder, request, variable, candidate)
        if spelled is None or dtype is None:
            raise Unavailable(f"opset {opset} lacks the form of {op_type} that it needs")
        who = f"target {self.name!r}" if dtype in known.allowed[variable] else f"opset {opset}"
        raise Unavailable(f"it needs {op_type} on {dtypes.name(dtype)}, which {who} lacks")

    def _widened(
        self, builder: Builder, request: Request, variable: str, dtype: torch.dtype
    ) -> list[Tensor]:
        known = signature(request.op_type, builder.opset) or signature(request.op_type)
        assert known is not None
        # Beyond `max_inputs` stands what this opset takes as an attribute, such as the axes.
        own = dataclasses.replace(request, inputs=request.inputs[: known.max_inputs])
        narrow = own.types(known)[variable]
        inputs = [
            x.to(dtype)
            if x is not None and x.dtype == narrow and known.input_type(i) == variable
            else x
            for i, x in enumerate(request.inputs)
        ]
        results = self.lower(builder, dataclasses.replace(request, inputs=inputs))
        return [
            x.to(narrow) if known.output_type(i) == variable else x for i, x in enumerate(results)
        ]


def _data_variable(op_type: str, opset: int) -> str:
    """The type variable of the values that an operator works on."""
    known = signature(op_type, opset) or signature(op_type)
    if known is None or not known.inputs:
        return ""
    return known.inputs[op_type == "Where"]


def _wider_types(op_type: str, dtype: torch.dtype | None) -> Iterator[torch.dtype]:
    if dtype is None or op_type in _NEVER_WIDENED:
        return
    yield from _WIDER.get(dtype, ())
    if op_type in _SELECTING and not dtype.is_floating_point:
        yield from (wide for wide in (torch.float32, torch.float64) if dtypes.holds(wide, dtype))


def _work_around(request: Request, dtype: torch.dtype | None) -> list[Tensor] | None:
    for function in _workarounds.get((request.op_type, dtype), ()):
        returned = function(*request.inputs, **request.attributes)
        if returned is not NotImplemented:
            results = [returned] if isinstance(returned, Tensor) else list(returned)
            if request.shape is not None:
                results[0].refine(request.shape)
            return results[: request.outputs]
    return None
