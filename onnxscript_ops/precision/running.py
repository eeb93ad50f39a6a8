"""Runs graphs on the samples, in ONNX Runtime's CPU provider."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.precision.error import relative_error

#: To see what grows, an axis is made this many times as long, and a state this many times as old.
GROWTH = 4
_LARGEST_INLINE = 1024
_FED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.INT8)


@dataclasses.dataclass(frozen=True)
class Sample:
    """A value for each input of the graph, and what PyTorch gives for each output."""

    inputs: Sequence[torch.Tensor]
    expected: Sequence[torch.Tensor]
    bounds_all_outputs: bool = True
    #: How many of the last inputs and outputs are the model's state.
    state: int = 0
    #: The same call, with a state that is `GROWTH` times younger.
    earlier: Sample | None = None


def contents(value: ir.Value) -> torch.Tensor:
    """An initializer's contents in row-major order, without a copy if they already lie so."""
    assert value.const_value is not None and value.dtype is not None
    array = np.require(value.const_value.numpy(), requirements=["C", "W"])
    dtype = dtypes.FROM_ONNX[value.dtype]
    if dtype == torch.bfloat16:  # NumPy's is not one that PyTorch reads
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array)


def working_copy(model: ir.Model) -> ir.Model:
    """A copy that is quick to copy and to load again: no notes, and weights that lie in order."""
    model = model.clone()
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    for value in filter(_is_fed, model.graph.initializers.values()):
        value.const_value = StoredTensor(contents(value))
    return model


def _is_fed(value: ir.Value) -> bool:
    stored = value.const_value
    return stored is not None and stored.size > _LARGEST_INLINE and stored.dtype in _FED_TYPES


def _multiply_untransposed(weight: ir.Value, graph: ir.Graph) -> None:
    """Have products read a fed weight untransposed, so that the runtime does not hold it twice."""
    for node in weight.consumers() if weight.dtype == ir.DataType.FLOAT else ():
        if node.op_type != "Transpose" or list(node.attributes.get_ints("perm", ())) != [1, 0]:
            continue
        (transposed,) = node.outputs
        for product, index in list(transposed.uses()):
            if (product.op_type, index) == ("MatMul", 1):
                product.domain, product.op_type = "com.microsoft", "FusedMatMul"
                product.attributes["transB"] = ir.AttrInt64("transB", 1)
                product.replace_input_with(1, weight)
                graph.opset_imports.setdefault("com.microsoft", 1)
        if node.graph is not None and not transposed.uses() and not transposed.is_graph_output():
            node.graph.remove(node, safe=True)


class Trial:
    """A graph whose weights are fed, so that it loads at once. It takes `model` apart.

    The runtime's optimizer is off, since it would move and drop the roundings under study.
    """

    def __init__(self, model: ir.Model, replaceable: Iterable[str] = ()) -> None:
        graph, names = model.graph, set(replaceable)
        self._inputs = [str(x.name) for x in graph.inputs]
        self._weights = {}
        for name, value in list(graph.initializers.items()):
            if name in names or _is_fed(value):
                self._weights[name] = contents(value)
                graph.inputs.append(graph.initializers.pop(name))
                value.const_value = None
                _multiply_untransposed(value, graph)
        self._session = runtimes.resolve().load(
            ir.to_proto(model), optimize=False, threads=torch.get_num_threads()
        )

    def run(
        self, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        feeds = dict(zip(self._inputs, inputs, strict=True))
        return self._session.run({**self._weights, **(weights or {}), **feeds})

    def error(
        self, samples: Sequence[Sample], weights: Mapping[str, torch.Tensor] | None = None
    ) -> float:
        return max(_error(self.run(sample.inputs, weights), sample) for sample in samples)


def deployed_error(model: ir.Model, samples: Sequence[Sample]) -> float:
    """The error of the graph as its user loads it, with all that the runtime fuses."""
    names = [str(x.name) for x in model.graph.inputs]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        ir.save(model, path, external_data="weights", size_threshold_bytes=8 * _LARGEST_INLINE)
        session = runtimes.resolve().load(path, threads=torch.get_num_threads())
        error = max(_error(session.run(dict(zip(names, x.inputs))), x) for x in samples)
        del session  # it may have the file mapped
    return error


def _error(results: Sequence[torch.Tensor], sample: Sample) -> float:
    errors = [relative_error(*pair) for pair in zip(results, sample.expected, strict=True)]
    if not sample.bounds_all_outputs:
        errors[1:] = filter(math.isinf, errors[1:])
    return max(errors, default=0.0)
