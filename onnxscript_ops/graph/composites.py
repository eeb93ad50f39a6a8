"""Computations that stay one node until lowering, because a target may have a better form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import CompositeSchema, Function, Kinds, Request
from onnxscript_ops.graph.tensor import Tensor


def _like_first_input(x: Tensor, *others: Any, **settings: Any) -> Kinds:
    return [(x.dtype, x.shape if x.has_shape else None)]


class Composite(CompositeSchema):
    """A function that records one node. It takes tensors by position, and settings by keyword."""

    def __call__(self, *inputs: Tensor | None, **settings: Any) -> Any:
        builder = current()
        operands = [None if x is None else builder.tensors[x.ir] for x in inputs]
        results = builder.record(Request(self.op_type, operands, settings, composite=self))
        return results[0] if len(results) == 1 else results

    def without(self, op_type: str) -> Callable[[Function], Function]:
        """Register the form to take where the definition's `op_type` is missing or faulty."""

        def register(function: Function) -> Function:
            self.fallback = op_type, function
            return function

        return register


def composite(
    op_type: str, kinds: Callable[..., Kinds] = _like_first_input
) -> Callable[[Function], Composite]:
    """Declare a composite. `kinds` takes its arguments, and gives each result's dtype and shape."""
    return lambda definition: Composite(op_type, definition, kinds)
