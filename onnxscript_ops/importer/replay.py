"""Records the nodes of a finished ONNX graph or function, on our own values."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.control import cond, loop
from onnxscript_ops.graph.shapes import reshape
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.graph.values import constant
from onnxscript_ops.importer import foreign
from onnxscript_ops.importer.foreign import Untyped

Scope = collections.ChainMap[ir.Value, Any]


class _NotTyped(Exception):
    """A branch or a loop carries something other than tensors of known rank."""


@dataclasses.dataclass
class Replay:
    #: The version of each domain that the nodes were written for.
    opsets: Mapping[str, int]
    functions: Mapping[Any, ir.Function] = dataclasses.field(default_factory=dict)
    #: The attributes of the function that is being replayed.
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Whether the types that the graph declares hold. A script's `FLOAT` has any shape.
    trusts_types: bool = False

    def graph(self, graph: Any, inputs: Sequence[Any], outer: Scope | None = None) -> list[Any]:
        scope: Scope = collections.ChainMap() if outer is None else outer.new_child()
        scope.update(dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs)))
        self.nodes(graph, scope)
        return [self.find(value, scope) for value in graph.outputs]

    def nodes(self, nodes: Iterable[ir.Node], scope: Scope) -> None:
        for node in nodes:
            results = self._node(node, [self.find(value, scope) for value in node.inputs], scope)
            scope.update(zip(node.outputs, map(self._declared, node.outputs, results)))

    def find(self, value: ir.Value | None, scope: Scope) -> Any:
        if value is not None and value not in scope and value.const_value is not None:
            return foreign.stored(value.const_value)
        return None if value is None else scope[value]

    def function(
        self, function: ir.Function, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Any]:
        defaults = {name: x for name, x in function.attributes.items() if x.value is not None}
        inner = Replay(function.opset_imports, self.functions, {**defaults, **attributes})
        return inner.graph(function, inputs)

    def _declared(self, value: ir.Value, result: Any) -> Any:
        if self.trusts_types and isinstance(result, Untyped) and value.shape is not None:
            if isinstance(value.type, ir.TensorType) and value.dtype in dtypes.FROM_ONNX:
                shape = [size if isinstance(size, int) else None for size in value.shape]
                return result.typed(dtypes.FROM_ONNX[value.dtype], shape)
        return result

    def _node(self, node: ir.Node, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        attributes = {name: self._attribute(x) for name, x in node.attributes.items()}
        attributes = {name: x for name, x in attributes.items() if x is not None}
        if (function := self.functions.get(node.op_identifier())) is not None:
            return self.function(function, inputs, attributes)
        if node.op_type == "CastLike" and not isinstance(inputs[1], Untyped):
            inputs[0] = self._number(node.inputs[0], inputs[0])
        if (ours := foreign.OUR_DOMAINS.get(node.domain)) is not None:
            given = map(self._number, node.inputs, inputs)
            results = ours(
                node.op_type, *given, **{name: x.value for name, x in attributes.items()}
            )
            return results if isinstance(results, list | tuple) else [results]
        if (node.domain, node.op_type) in (("", "If"), ("", "Loop")):
            try:
                return (self._if if node.op_type == "If" else self._loop)(node, inputs, scope)
            except _NotTyped:
                pass
        for name, x in node.attributes.items():
            if x.type == ir.AttributeType.GRAPH:
                attributes[name] = self._subgraph(x.value, scope)
        version = node.version or self.opsets.get(
            node.domain, 1 if node.domain else current().opset
        )
        return foreign.apply(
            node.domain, node.op_type, version, inputs, attributes, len(node.outputs)
        )

    def _number(self, value: ir.Value | None, tensor: Any) -> Any:
        """A script's Constant as a Python number, so that it is not rounded to float32."""
        node = value and value.producer()
        if not node or node.op_type != "Constant" or not isinstance(tensor, Tensor):
            return tensor
        (attribute,) = node.attributes.values()
        if attribute.is_ref():
            return self._attribute(attribute).value
        is_literal = tensor.value is not None and tensor.ndim <= (tensor.dtype == torch.int64)
        return tensor.value.tolist() if is_literal else tensor  # type: ignore[union-attr]

    def _attribute(self, attribute: ir.Attr) -> Any:
        if not attribute.is_ref():
            return None if attribute.value is None else attribute
        value = self.attributes.get(str(attribute.ref_attr_name))
        value = value.value if isinstance(value, ir.Attr) else value
        return None if value is None else ir.Attr(attribute.name, attribute.type, value)

    def _if(self, node: ir.Node, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        kinds: list[Any] = []

        def side(name: str) -> list[Tensor]:
            results = _typed(self.graph(node.attributes[name].value, [], scope))
            kinds.append([(x.dtype, x.ndim) for x in results])
            if kinds[0] != kinds[-1]:
                raise _NotTyped
            return results

        (condition,) = _typed(inputs)
        return cond(condition, lambda: side("then_branch"), lambda: side("else_branch"))

    def _loop(self, node: ir.Node, inputs: list[Any], scope: Scope) -> Sequence[Any]:
        count, going, *carried = [*inputs, None][: max(len(inputs), 2)]
        state = _typed([True if going is None else going, *carried])
        state[0] = reshape(state[0], [])

        def body(step: Tensor, *now: Tensor) -> list[Tensor]:
            results = _typed(self.graph(node.attributes["body"].value, [step, *now], scope))
            results[0] = now[0] if going is None else reshape(results[0], [])
            if any((a.dtype, a.ndim) != (b.dtype, b.ndim) for a, b in zip(now, results)):
                raise _NotTyped
            return results

        limit: Any = None if count is None else reshape(_typed([count])[0].to(torch.int64), [])
        return loop(limit, body, state, proceed=lambda going, *_: going, resizes=True)[1:]

    def _subgraph(self, graph: ir.Graph, scope: Scope) -> ir.Graph:
        """A copy of a subgraph, whose inputs are untyped."""
        inputs = [ir.Value(type=value.type) for value in graph.inputs]
        with current().subgraph() as nodes:
            results = self.graph(graph, [Untyped(value) for value in inputs], scope)
            copies = [foreign.as_written("", "Identity", 14, [x], {})[0].ir for x in results]
        return ir.Graph(inputs, copies, nodes=nodes, name=graph.name or "body")


def _typed(values: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(x, Untyped) or not getattr(x, "has_shape", True) for x in values):
        raise _NotTyped
    if any(x is None for x in values):
        raise Refusal("", "a branch or a loop takes an argument that is None")
    return [constant(x) for x in values]
