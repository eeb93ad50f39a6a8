"""onnxscript's opsets and `@script` functions, called on our tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch

from onnxscript_ops.graph import dtypes, foreign
from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.replay import Replay
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.graph.values import constant


def call_operator(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call such as `opset18.Add(x, y)`."""
    domain, version = op.opset.domain, op.opset.version
    count = max(1, op.op_schema.min_output if op.op_schema else 1)
    if (domain, op.name) == ("", "Split"):
        lengths = args[1] if args[1:] else kwargs.get("split")
        count = kwargs.get("num_outputs") or (
            count if lengths is None else constant(lengths).shape[0]
        )
    elif not domain and (known := signature(op.name)):
        count = max(count, known.min_outputs)
    results = foreign.apply(domain, op.name, version, args, dict(kwargs), count)
    return results if results[1:] or op.name == "Split" else results[0]


def call_script(script: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Its nodes are recorded, so its `if` and `for` become If and Loop."""
    functions = definitions([script])
    function = functions[script.function_ir.identifier()]
    given = inspect.signature(script.function).bind(*args, **kwargs)
    given.apply_defaults()
    attributes = {
        n: _attribute(n, x) for n, x in given.arguments.items() if n in function.attributes
    }
    inputs = [_input(x) for name, x in given.arguments.items() if name not in attributes]
    results = Replay({}, functions).function(function, inputs, attributes)
    return tuple(results) if results[1:] else results[0]


def definitions(scripts: Iterable[Any]) -> dict[Any, ir.Function]:
    """These functions, and all that they call."""
    found: dict[Any, ir.Function] = {}
    for script in scripts:
        is_script = isinstance(script, onnxscript.OnnxFunction)
        found |= _definitions(script) if is_script else {script.identifier(): script}
    return found


@functools.cache
def _definitions(script: Any) -> dict[Any, ir.Function]:
    function = ir.serde.deserialize_function(script.to_function_proto())
    called = definitions(script.function_ir.get_called_functions().values())
    return {**called, function.identifier(): function}


def _attribute(name: str, x: Any) -> Any:
    """As the stock exporter passes it."""
    if isinstance(x, torch.device | torch.memory_format | torch.layout):
        return str(x)
    if isinstance(x, torch.dtype):
        return int(dtypes.to_onnx(x))
    return -1 if name == "dtype" and x is None else x


def _input(x: Any) -> Any:
    if isinstance(x, list | tuple) and any(getattr(item, "ndim", 0) for item in x):
        return foreign.as_written("", "SequenceConstruct", 11, [_input(item) for item in x], {})[0]
    return x.pack() if isinstance(x, Complex) else x
