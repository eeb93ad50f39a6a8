"""A target is its tables and its passes. A Lowering takes one graph through them."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.schemas import Request, respell, signature
from onnxscript_ops.importer import scripts

Pass: TypeAlias = Callable[["Lowering"], None]


class Rearranged(NamedTuple):
    """What a pass made of a weight: the initializer, and how to make it again if one can."""

    value: ir.Value
    remake: Callable[[torch.Tensor], torch.Tensor] | None


class Kernels(Protocol):
    def runs(self, op_type: str, opset: int, variable: str, dtype: torch.dtype) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Target:
    """A runtime that graphs are written for."""

    name: str
    newest_opset: int
    passes: tuple[Pass, ...]
    #: The kernels that the runtime has. None stands for everything that the standard allows.
    kernels: Kernels | None = None
    #: Kernels that exist and give wrong results, as (operator, dtype).
    faults: frozenset[tuple[str, torch.dtype]] = frozenset()
    #: Says why a node cannot run although the table has its kernel, or else gives None.
    restriction: Callable[[Request], str | None] = lambda request: None

    def standard(self) -> Target:
        """This target without its tables, which allows whatever the standard does."""
        return Target("onnx", self.newest_opset, self.passes)

    def has(self, op_type: str, dtype: torch.dtype, opset: int) -> bool:
        return self.runs(op_type, opset, data_variable(op_type, opset), dtype)

    def runs(self, op_type: str, opset: int, variable: str, dtype: torch.dtype) -> bool:
        """Whether a sound kernel takes `dtype` for one of the operator's type variables."""
        known = signature(op_type, opset)
        if known is None or dtype not in known.allowed.get(variable, (dtype,)):
            return False
        if variable == data_variable(op_type, opset) and (op_type, dtype) in self.faults:
            return False
        return self.kernels is None or self.kernels.runs(op_type, opset, variable, dtype)

    def lacking(self, request: Request, opset: int) -> tuple[str, torch.dtype | None] | None:
        """The type variable, and its dtype, that keeps a node from running as it is."""
        op_type, spelled = request.op_type, respell(request, opset)
        known = signature(op_type, opset) or signature(op_type)
        assert known is not None
        types = (spelled or request).types(known)
        for variable, dtype in types.items():
            if not self.runs(op_type, opset, variable, dtype):
                return variable, dtype
        if op_type == "BitCast" and not self.has(op_type, _named(request.attributes["to"]), opset):
            spelled = None
        if op_type == "Cast" and _named(request.attributes["to"]) not in known.allowed["T2"]:
            spelled = None
        if spelled is not None and self.restriction(request) is None:
            return None
        variable = data_variable(op_type, opset)
        return variable, types.get(variable)


def _named(dtype: torch.dtype | int) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else dtypes.FROM_ONNX[ir.DataType(dtype)]


def data_variable(op_type: str, opset: int) -> str:
    """The type variable of the values that an operator works on."""
    known = signature(op_type, opset) or signature(op_type)
    if known is None or not known.inputs:
        return ""
    return known.inputs[op_type == "Where"]


@dataclasses.dataclass
class Lowering:
    """What passes read and write. The builder is the one that recorded the graph."""

    target: Target
    builder: Builder
    graph: ir.Graph
    #: False if the weights become inputs, and so must keep their form.
    weights_are_fixed: bool = True
    #: What became of the weights that no longer go by their names.
    rearranged: dict[str, Rearranged] = dataclasses.field(default_factory=dict)
    #: Nodes that the target cannot run, each with the translation's own node that led to it.
    refused: dict[ir.Node, tuple[Refusal, Request | None]] = dataclasses.field(default_factory=dict)
    #: The Casts that turn quantized weights into floats.
    widened_levels: set[ir.Node | None] = dataclasses.field(default_factory=set)
    #: The Ifs that hold one kernel of the device, and nothing that it would hand back to the host.
    device_branches: set[ir.Node | None] = dataclasses.field(default_factory=set)
    _annotated: int = 0

    def run(self, *passes: Pass) -> None:
        token = active.set(self)
        try:
            with scripts.recording(self.builder):
                for step in passes:
                    step(self)
                    self._annotate()
        finally:
            active.reset(token)

    def _annotate(self) -> None:
        """Write the dtype and shape on each value that the last pass made."""
        tensors = list(self.builder.tensors.values())
        for tensor in tensors[self._annotated :]:
            if tensor.ir.type is None:
                tensor.annotate()
        self._annotated = len(tensors)


active: contextvars.ContextVar[Lowering] = contextvars.ContextVar("lowering")


def optimization(step: Pass) -> Pass:
    """Mark a pass that only gains speed, and that `optimize=False` therefore leaves out."""

    @functools.wraps(step)
    def optional(lowering: Lowering) -> None:
        if lowering.builder.optimize:
            step(lowering)

    return optional
