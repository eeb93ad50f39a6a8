"""What tensors and sizes need of the graph that they record into. `Builder` provides it."""

from __future__ import annotations

import contextvars
from collections.abc import Hashable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Protocol

import onnx_ir as ir
import torch

if TYPE_CHECKING:
    from onnxscript_ops.graph.tensor import Tensor


class Recorder(Protocol):
    opset: int
    optimize: bool
    tensors: dict[ir.Value, Tensor]

    @property
    def requests(self) -> Mapping[ir.Node, Any]: ...

    @property
    def memo(self) -> MutableMapping[Hashable, Any]: ...

    def fresh_name(self, prefix: str) -> str: ...

    def emit(self, op_type: str, *inputs: Any, **options: Any) -> Any: ...

    def operands(self, node: ir.Node) -> tuple[Any, ...]: ...

    def constant(self, contents: torch.Tensor) -> Tensor: ...

    def coerce(self, x: Any, dtype: torch.dtype) -> Tensor: ...

    def complex_number(self, number: complex, dtype: torch.dtype) -> object: ...

    def subscript(self, x: Tensor, key: object) -> Tensor: ...

    def transpose(self, x: Tensor, a: int, b: int) -> Tensor: ...


active: contextvars.ContextVar[Recorder] = contextvars.ContextVar("recorder")


def recorder() -> Recorder:
    try:
        return active.get()
    except LookupError:
        raise RuntimeError("ONNX nodes can be recorded only inside a translation") from None
