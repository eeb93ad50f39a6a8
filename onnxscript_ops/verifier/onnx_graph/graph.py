"""An ONNX model that can be cut into pieces, cheaply and many times.

The weights are written to a temporary file once. Every piece refers to that file, so a piece is
a few kilobytes however large the model.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxscript_ops.runtimes.tensors import ONNX_TYPES, TORCH_TYPES, from_bytes

Values = Mapping[str, torch.Tensor]
_SMALL = 1024  # bytes. Shape inference reads small constants, so they stay in the model.


@dataclasses.dataclass(frozen=True)
class Piece:
    """Nodes, by their position in the graph, with the values they are fed and asked for."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Graph:
    def __init__(self, model: ir.Model | onnx.ModelProto) -> None:
        """A ModelProto is consumed; an ir.Model is left as it is."""
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="onnxscript-ops-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.path = self.folder / "model.onnx"
        weights = f"{self.folder.name}.data"  # onnx refuses a name that the working folder has
        if isinstance(model, ir.Model):
            ir.save(model, self.path, external_data=weights, size_threshold_bytes=_SMALL)
        else:
            onnx.save(
                model,
                self.path,
                save_as_external_data=True,
                location=weights,
                size_threshold=_SMALL,
            )
        self.proto = onnx.load(self.path, load_external_data=False)
        graph = self.proto.graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input if value.name not in self.initializers]
        self.outputs = [value.name for value in graph.output]
        self.nodes = _in_dependency_order(graph.node)
        self.reads = [free_names(node) for node in self.nodes]
        self.producer = {n: i for i, node in enumerate(self.nodes) for n in node.output if n}
        self.declared = {v.name: v.type for v in (*graph.value_info, *graph.input, *graph.output)}
        #: Further arguments of `Runtime.load`, wherever this graph or a piece of it is optimized.
        self.load_options: dict[str, Any] = {}
        self._serial = itertools.count()

    @functools.cached_property
    def types(self) -> dict[str, onnx.TypeProto]:
        """The declared types, and those that can be inferred."""
        try:
            inferred = onnx.shape_inference.infer_shapes(self.proto).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return self.declared
        return {value.name: value.type for value in inferred} | self.declared

    def is_tensor(self, name: str) -> bool:
        """Whether a runtime can hand this value over: no sequence, map or string."""
        if name in self.types and self.types[name].WhichOneof("value"):
            return self.types[name].tensor_type.elem_type in TORCH_TYPES
        op_type = self.nodes[self.producer[name]].op_type if name in self.producer else ""
        return not any(word in op_type for word in ("Sequence", "Optional", "Map", "String"))

    def constant(self, tensor: onnx.TensorProto) -> torch.Tensor:
        array = onnx.numpy_helper.to_array(_copy(tensor), str(self.folder))
        return from_bytes(tensor.data_type, list(tensor.dims), bytearray(array.tobytes()))

    def cone(self, outputs: Sequence[str], given: Container[str] = ()) -> Piece:
        """All that `outputs` are computed from, back to the `given` values and the inputs."""
        nodes = {self.producer[name] for name in outputs if name in self.producer}
        read = dict.fromkeys(n for n in outputs if n in self.inputs)
        pending = list(nodes)
        while pending:
            for name in self.reads[pending.pop()]:
                read[name] = None
                index = self.producer.get(name)
                if index is not None and index not in nodes and name not in given:
                    nodes.add(index)
                    pending.append(index)
        inputs = [
            name
            for name in read
            if name in self.inputs or (name in given and self.producer.get(name) not in nodes)
        ]
        return Piece(tuple(sorted(nodes)), tuple(inputs), tuple(outputs))

    def made_by(self, piece: Piece) -> list[str]:
        return [name for index in piece.nodes for name in self.nodes[index].output if name]

    def model(self, pieces: Sequence[Piece], values: Values) -> onnx.ModelProto:
        """The pieces side by side in one model, sharing nothing but inputs and weights."""
        graph = onnx.GraphProto(name="pieces")
        fed = dict.fromkeys(name for piece in pieces for name in piece.inputs)
        graph.input.extend(self._input(name, values[name]) for name in fed)
        stored: dict[str, None] = {}
        for number, piece in enumerate(pieces):
            names = {name: local_name(number, name) for name in self.made_by(piece)}
            for index in piece.nodes:
                node = graph.node.add()
                node.CopyFrom(self.nodes[index])
                node.ClearField("metadata_props")
                node.name = f"{number}/{index}/{node.name}"
                rename(node, names)
                stored.update(dict.fromkeys(self.reads[index]))
            for position, name in enumerate(piece.outputs):
                output = names.get(name, f"{number}/{position}/{name}")
                if name not in names:
                    stored[name] = None
                    graph.node.append(onnx.helper.make_node("Identity", [name], [output]))
                graph.output.add(name=output)
        graph.initializer.extend(
            self.initializers[n] for n in stored if n in self.initializers and n not in fed
        )
        graph.sparse_initializer.extend(
            tensor for tensor in self.proto.graph.sparse_initializer if tensor.values.name in stored
        )
        return onnx.ModelProto(
            ir_version=max(self.proto.ir_version, 4),  # below 4, initializers must be inputs
            opset_import=self.proto.opset_import,
            functions=self._functions(graph.node),
            graph=graph,
        )

    def save(self, model: onnx.ModelProto) -> pathlib.Path:
        """Save a model beside the weights, where a runtime finds them."""
        path = self.folder / f"{next(self._serial)}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _input(self, name: str, tensor: torch.Tensor) -> onnx.ValueInfoProto:
        """An input's declaration, with symbolic sizes, since optimizers fold static ones."""
        info = value_info(name, tensor)
        declared = self.declared[name].tensor_type.shape.dim if name in self.declared else []
        if len(declared) == tensor.dim():
            for dim, known in zip(info.type.tensor_type.shape.dim, declared):
                if not known.HasField("dim_value"):
                    dim.CopyFrom(known)
        return info

    def _functions(self, nodes: Iterable[onnx.NodeProto]) -> list[onnx.FunctionProto]:
        unused = list(self.proto.functions)
        used: list[onnx.FunctionProto] = []
        pending = [nodes] if unused else []
        while pending:
            called = {(node.domain, node.op_type) for node in all_nodes(pending.pop())}
            found = [f for f in unused if (f.domain, f.name) in called]
            unused = [f for f in unused if (f.domain, f.name) not in called]
            used += found
            pending += [function.node for function in found]
        return used


def local_name(number: int, name: str) -> str:
    """The name of a value inside the piece that computes it, since a fed one keeps its own."""
    return f"{number}/{name}"


def value_info(name: str, tensor: torch.Tensor) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], list(tensor.shape))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those in their branches and loop bodies."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def all_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Every stored tensor, with the name that nodes read it by."""
    yield from ((tensor.name, tensor) for tensor in model.graph.initializer)
    for node in all_nodes(itertools.chain(model.graph.node, *(f.node for f in model.functions))):
        yield from ((node.output[0], a.t) for a in node.attribute if a.HasField("t"))
        for body in subgraphs(node):
            yield from ((tensor.name, tensor) for tensor in body.initializer)


def free_names(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the outer values that its bodies capture."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        own = _own_names(body)
        read = [name for inner in body.node for name in free_names(inner)]
        names += [n for n in (*read, *(value.name for value in body.output)) if n not in own]
    return names


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for body in subgraphs(node):
        own = _own_names(body)
        outer = {old: new for old, new in names.items() if old not in own}
        for inner in body.node:
            rename(inner, outer)
        for value in body.output:
            value.name = outer.get(value.name, value.name)


def _own_names(body: onnx.GraphProto) -> set[str]:
    names = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    return names.union(*(node.output for node in body.node))


def _in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, sorted.

    The standard demands that order, but runtimes do not, so some files lack it.
    """
    unmade = {name for node in nodes for name in node.output if name}
    ordered: list[onnx.NodeProto] = []
    waiting = list(nodes)
    while waiting:
        blocked = []
        for node in waiting:
            if unmade.isdisjoint(free_names(node)):
                ordered.append(node)
                unmade.difference_update(node.output)
            else:
                blocked.append(node)
        if len(blocked) == len(waiting):  # a cycle, which the runtime will report
            return ordered + blocked
        waiting = blocked
    return ordered


def _copy(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """A copy of a tensor, so that reading its external data does not move that into the model."""
    return onnx.TensorProto.FromString(tensor.SerializeToString())
