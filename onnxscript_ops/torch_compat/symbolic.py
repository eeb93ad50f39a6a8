"""Runs the `symbolic` functions that were written for the TorchScript exporter."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from onnxscript_ops.torch_compat.fakes import on_real_tensors
from onnxscript_ops.torch_compat.redirection import replaced

_EXPORTER = "torch.onnx._internal.torchscript_exporter"
#: Operators whose results have sizes that depend on data.
_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands for a tensor among a function's arguments. A dynamic size is None."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class SizeOf:
    input: int
    axis: int


@dataclasses.dataclass
class Written:
    """The nodes that a function wrote, and what is known of its results."""

    model: onnx.ModelProto
    is_one_tensor: bool
    dtypes: list[torch.dtype | None]
    shapes: list[list[int | SizeOf | None] | None]
    depends_on_data: bool
    #: The onnxscript functions that the function called.
    scripts: list[Any]


#: Each autograd.Function that a capture met, with its arguments. A graph names them by position.
CALLS: list[tuple[Any, tuple[Any, ...]]] = []


def registered(name: str, opset: int) -> Callable[..., Any] | None:
    """What `register_custom_op_symbolic` was given for the operator `namespace::name`."""
    if (registration := sys.modules.get(f"{_EXPORTER}.registration")) is None:
        return None
    group = registration.registry.get_function_group(name)
    versions = (
        [] if group is None else sorted(filter(group._functions.overridden, group._functions))
    )
    return (
        group._functions[max([v for v in versions if v <= opset] or versions[:1])]
        if versions
        else None
    )


def write(
    function: Callable[..., Any], args: Sequence[Any], opset: int, *, all_values: bool = False
) -> Written:
    """Call `function(g, *args)`. With `all_values`, numbers and lists are graph values too."""
    from torch.onnx._internal.torchscript_exporter import jit_utils

    graph: Any = torch._C.Graph()
    with on_real_tensors(), _exporting(opset) as opset:
        origin = graph.insertNode(graph.create("prim::Constant"))
        g = jit_utils.GraphContext(graph, graph.block(), opset, origin, {}, {}, set())
        given = pytree.tree_map_only(Input, lambda x: _input(graph, x), tuple(args))
        returned = function(g, *(_as_value(g, x) if all_values else x for x in given))
        results: Any = [returned] if isinstance(returned, torch.Value) else list(returned or ())
        if not results or not all(isinstance(x, torch.Value) for x in results):
            raise TypeError(f"it returns {returned!r}, and not the results of g.op")
        sizes = {
            size: SizeOf(index, axis)
            for index, x in enumerate(graph.inputs())
            for axis, size in enumerate(x.type().symbolic_sizes())
        }
        dtypes = [x.type().dtype() for x in results]
        shapes = [x.type().symbolic_sizes() for x in results]
        for x in results:
            graph.registerOutput(x)
        torch._C._jit_pass_dce_allow_deleting_nodes_with_side_effects(graph)
        torch._C._jit_pass_onnx_scalar_type_analysis(graph, False, opset)
        standard = torch.onnx.OperatorExportTypes.ONNX
        serialized, *_ = graph._export_onnx({}, opset, {}, False, standard, True, False, {}, False)
    model = onnx.load_from_string(serialized)
    if (older := min((_spelled_for(n, opset) for n in model.graph.node), default=opset)) < opset:
        return write(function, args, older, all_values=all_values)
    called = (registered(f"{n.domain}::{n.op_type}", opset) for n in model.graph.node if n.domain)
    return Written(
        model,
        isinstance(returned, torch.Value),
        dtypes,
        [shape and [n if n >= 0 else sizes.get(n) for n in shape] for shape in shapes],
        any(node.op_type in _DATA_DEPENDENT for node in model.graph.node),
        [script for script in called if hasattr(script, "to_function_proto")],
    )


def _spelled_for(node: onnx.NodeProto, opset: int) -> int:
    """The latest opset, up to this one, that has the node as it is written."""
    for version in range(opset, 8, -1) if not node.domain else ():
        with contextlib.suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(node.op_type, version)
            fits = all(attribute.name in schema.attributes for attribute in node.attribute)
            if fits and len(node.input) >= schema.min_input and not schema.deprecated:
                return version
    return opset


@contextlib.contextmanager
def _exporting(opset: int) -> Iterator[int]:
    """Set the TorchScript exporter's globals, and clear its shape inference afterwards."""
    from torch.onnx import _constants
    from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

    opset = min(opset, _constants.ONNX_TORCHSCRIPT_EXPORTER_MAX_OPSET)
    with (
        replaced(GLOBALS, "_export_onnx_opset_version", opset),
        replaced(GLOBALS, "_in_onnx_export", True),
    ):
        try:
            yield opset
        finally:
            torch._C._jit_pass_onnx_graph_shape_type_inference(torch._C.Graph(), {}, opset)


def _input(graph: Any, like: Input) -> Any:
    kind: Any = torch._C.TensorType.create_from_tensor(torch.empty(0, dtype=like.dtype))
    value = graph.addInput(f"input_{len(list(graph.inputs()))}")
    return value.setType(kind.with_sizes(list(like.shape)))


def _as_value(g: Any, x: Any) -> Any:
    if isinstance(x, torch.Value):
        return x
    if x is None:
        return g.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
    if isinstance(x, str):
        return g.op("Constant", value_s=x)
    if isinstance(x, list | tuple) and any(isinstance(item, torch.Value) for item in x):
        items = g.op("prim::ListConstruct", *(_as_value(g, item) for item in x))
        return items.setType(torch._C.ListType.ofTensors())
    is_float = any(isinstance(item, float) for item in pytree.tree_leaves(x))
    dtype = torch.float64 if is_float else torch.int64 if x == [] else None
    return g.op("Constant", value_t=torch.tensor(x, dtype=dtype))
