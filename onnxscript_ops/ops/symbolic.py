"""Operators whose translation is a `symbolic` function, written for the TorchScript exporter."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Size, Tensor, constant, is_static
from onnxscript_ops.graph.context import current
from onnxscript_ops.importer import scripts
from onnxscript_ops.importer.replay import Replay
from onnxscript_ops.registry import AsIs, call, implements, when_defined
from onnxscript_ops.registry.declarations import fallback
from onnxscript_ops.torch_compat import pytree, symbolic


def _replayed(function: Callable[..., Any], args: Any, inputs: Any, all_values: bool) -> list[Any]:
    opset = current().opset
    try:
        written = symbolic.write(function, args, opset, all_values=all_values)
    except Exception as error:
        reason = f"its symbolic function fails with {type(error).__name__}: {error}"
        raise Refusal("", reason, "mend it, or pass the opset_version that it is for") from error
    model = ir.from_proto(written.model)
    replay = Replay(model.opset_imports, scripts.definitions(written.scripts), trusts_types=True)
    return replay.graph(model.graph, inputs)


@when_defined("onnxscript_ops::symbolic")
def _register(packet: Any) -> None:
    @implements(packet)
    def function_with_symbolic(
        call: int, inputs: Sequence[AsIs], dtypes: Any, ranks: Any, sizes: Any
    ) -> list[Any]:
        function, arguments = symbolic.CALLS[call]
        return _replayed(function.symbolic, arguments, inputs, all_values=False)


@fallback
def _registered(op: Any) -> Callable[..., Any] | None:
    name = op._schema.name
    if op.namespace == "aten" or symbolic.registered(name, 1) is None:
        return None

    def translation(**arguments: Any) -> Any:
        inputs: list[Tensor] = []

        def described(x: Any) -> Any:
            if not isinstance(x, Tensor | Size):
                return int(torch.onnx.JitScalarType.from_dtype(x)) if type(x) is torch.dtype else x
            inputs.append(x := constant(x))
            return symbolic.Input(x.dtype, tuple(n if is_static(n) else None for n in x.shape))

        function: Any = symbolic.registered(name, current().opset)
        args = pytree.tree_map(described, list(arguments.values()))
        results = _replayed(function, args, inputs, all_values=True)
        return results if isinstance(call().fake_result, list | tuple) else results[0]

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(x.name, kind, annotation="AsIs") for x in op._schema.arguments]
    translation.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return translation
