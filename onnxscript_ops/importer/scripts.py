"""onnxscript's opsets and `@script` functions, called on our tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import onnxscript.evaluator
import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.graph.complex import Complex
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.graph.values import constant
from onnxscript_ops.importer import foreign
from onnxscript_ops.importer.replay import Replay

#: onnxscript's default evaluator is global, and so is much of what torch.export patches.
EXCLUSIVE = threading.RLock()


class Evaluator:
    """An onnxscript evaluator that records each call in the current graph."""

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_operator(op, args, kwargs)

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_script(function, args, kwargs)


@contextlib.contextmanager
def recording(builder: Builder) -> Iterator[Builder]:
    """Let `op`, tensors, and onnxscript's opsets and scripts record into this builder."""
    with EXCLUSIVE, onnxscript.evaluator.default_as(Evaluator()), builder.recording():
        yield builder


def call_operator(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Record a call such as `opset18.Add(x, y)`."""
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
    """Record the nodes of an `@script` function. Its `if` and `for` become If and Loop."""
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
    """The definitions of these functions, and of all that they call."""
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
    """An argument as the stock exporter passes it to a script's attribute."""
    if isinstance(x, torch.device | torch.memory_format | torch.layout):
        return str(x)
    if isinstance(x, torch.dtype):
        return int(dtypes.to_onnx(x))
    return -1 if name == "dtype" and x is None else x


def _input(x: Any) -> Any:
    if isinstance(x, list | tuple) and any(getattr(item, "ndim", 0) for item in x):
        return foreign.as_written("", "SequenceConstruct", 11, [_input(item) for item in x], {})[0]
    return x.pack() if isinstance(x, Complex) else x
