"""PyTorch as the reference: the exported program's FX nodes, matched to ONNX values."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from onnxscript_ops.runtimes.tensors import TORCH_TYPES
from onnxscript_ops.verifier.difference import describe, jitter, jitter_before_quantizing
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.onnx_graph.graph import Graph, Piece, Values
from onnxscript_ops.verifier.references import provenance
from onnxscript_ops.verifier.references.provenance import Link, Origin
from onnxscript_ops.verifier.references.reference import TRIALS, Reference
from onnxscript_ops.verifier.references.regions import results_of_region
from onnxscript_ops.verifier.references.replay import Hook, Replay, is_alias, map_tensors

_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class TorchReference(Reference):
    """`values` come from the captured program, and `expected` from `expect`."""

    def __init__(self, graph: Graph, replay: Replay, arguments: Sequence[Any]) -> None:
        self.name = f"PyTorch {torch.__version__}"
        self.graph, self.replay, self.arguments = graph, replay, arguments
        self.outputs = graph.outputs
        passed = dict(zip(replay.inputs, arguments))
        inputs = _pair(graph.inputs, replay.inputs, "inputs")
        self.feeds = {name: self._as_onnx(name, passed[node]) for name, node in inputs}
        for name, node in inputs:
            self._check_same_input(name, _traced(node))
        self._input_nodes = inputs
        self._output_nodes = _pair(graph.outputs, replay.outputs, "outputs")
        ends = inputs + self._output_nodes
        self._ends = [(name, Link(node.name)) for name, node in ends if isinstance(node, Node)]

    def expect(self, results: list[Any]) -> str:
        """Take the model's or the program's results to be right. Says so if they do not fit."""
        mine = [x for x in results if x is not None]
        count = sum(node is not None for node in self.replay.outputs)
        if len(mine) != count:
            return f"gives {count} results, expected {len(mine)}"
        self.expected = self._as_outputs(mine)
        return ""

    @functools.cached_property
    def captured(self) -> list[torch.Tensor] | Exception:
        """The outputs by the captured program, or its error."""
        try:
            return self._as_outputs([x for x in self.replay.run(self.arguments) if x is not None])
        except Exception as error:
            return error

    def axis_labels(self) -> dict[tuple[int, int], str]:
        """The graph's names for dynamic axes, by the position of the argument and the axis."""
        return {
            (self.replay.inputs.index(node), axis): dim.dim_param
            for name, node in self._input_nodes
            for axis, dim in enumerate(self.graph.declared[name].tensor_type.shape.dim)
        }

    def _as_outputs(self, results: list[Any]) -> list[torch.Tensor]:
        nodes = [node for node in self.replay.outputs if node is not None]
        unpaired, outputs = zip(nodes, results), []
        for name, node in self._output_nodes:  # they are among `nodes`, in the same order
            outputs.append(self._as_onnx(name, next(x for n, x in unpaired if n is node)))
        return outputs

    @functools.cached_property
    def recorded(self) -> dict[Node, Any]:
        return self.replay.record(self.arguments)

    @functools.cached_property
    def _links(self) -> list[tuple[str, Link]]:
        inner = provenance.links(self.graph, self.replay.nodes)
        return [pair for pair in inner if self._is_plausible(*pair)] + self._ends

    @functools.cached_property
    def _link(self) -> dict[str, Link]:
        """The first FX result that each value holds. Any others are views or copies of it."""
        return dict(sorted(self._links, key=lambda pair: self._node(pair[1]), reverse=True))

    @functools.cached_property
    def _holders(self) -> dict[Node, list[str]]:
        holders: dict[Node, list[str]] = {}
        for name, link in self._links:
            holders.setdefault(self._node(link), []).append(name)
        return holders

    @functools.cached_property
    def values(self) -> Values:
        inner = {name: self._read(name, link, self.recorded) for name, link in self._link.items()}
        # Not the model's outputs: the last operator would answer for all the rounding before it.
        outputs = self.expected if isinstance(self.captured, Exception) else self.captured
        return {**inner, **dict(zip(self.outputs, outputs)), **self.feeds}

    def calls(self, piece: Piece) -> list[Node]:
        """The FX nodes that the piece computes, those folded or fused into it included."""
        inside = {*self.graph.made_by(piece), *piece.outputs}
        stored = self.graph.initializers.keys() - set(piece.inputs)

        def given(node: Node) -> bool:
            names = self._holders.get(node, ())
            return bool(names) and not any(n in inside or n in stored for n in names)

        return self.replay.slice(self._targets(piece), given)

    def recompute(
        self, piece: Piece, given: Mapping[Node, Any], hook: Hook | None = None
    ) -> list[torch.Tensor]:
        """The piece's outputs from other values than the recorded ones."""
        results = self.replay.run_slice(self.calls(piece), given, self._targets(piece), hook)
        return [
            self._read(name, self._link[name], results) if name in self._link else self.values[name]
            for name in piece.outputs
        ]

    def shaken(self, piece: Piece, roughness: Mapping[str, float]) -> Iterator[list[torch.Tensor]]:
        calls = self.calls(piece)
        fed = {source for node in calls for source in node.all_input_nodes}
        fed -= {*calls, *self.replay.stored}
        rough: dict[Node, float] = {}
        for name, link in self._links:
            node = self.replay.nodes[provenance.of_fx_node(self._node(link)).fx_node]
            rough[node] = max(rough.get(node, 0), roughness.get(name, 0))

        def shake(node: Node, result: Any, trial: int) -> Any:
            if any(_quantizes(user) and user.args[0] is node for user in node.users):
                return map_tensors(lambda t: jitter_before_quantizing(t, trial), result)
            if is_alias(node):  # a copy would cut a later in-place write off from its base
                return result
            return map_tensors(lambda t: jitter(t, rough.get(node, 0), trial), result)

        try:
            yield self.recompute(piece, self.recorded)
            for trial in range(TRIALS):
                move = functools.partial(jitter, roughness=0, trial=trial)
                given = self.recorded | {
                    node: map_tensors(move, self.recorded[node]) for node in fed
                }
                yield self.recompute(piece, given, functools.partial(shake, trial=trial))
        except (RuntimeError, IndexError):  # such as a matrix that is no longer positive definite
            return

    def is_random(self, piece: Piece) -> bool:
        # A run of the program tells which of its nodes draw numbers.
        if isinstance(self.captured, Exception) or not self.replay.random:
            return False
        return super().is_random(piece) or not self.replay.random.isdisjoint(self.calls(piece))

    def origin(self, index: int) -> Origin:
        node = self.graph.nodes[index]
        links = [self._link[name] for name in node.output if name in self._link]
        if links and provenance.of_onnx_node(node) is None:
            return provenance.of_fx_node(self._node(links[0]))
        return super().origin(index)

    def origins(self, piece: Piece) -> list[Origin]:
        calls = [node for node in self.calls(piece) if node.op == "call_function"]
        return [provenance.of_fx_node(n) for n in calls if n.target is not results_of_region]

    def result_of(self, origin: Origin) -> torch.Tensor | None:
        node = self.replay.nodes.get(origin.fx_node)
        result = None if node is None else self.recorded.get(node)
        return result.detach().cpu() if isinstance(result, torch.Tensor) else None

    def _check_same_input(self, name: str, traced: Any) -> None:
        """Raise if an input of the file does not fit the program's.

        A size that only the program has dynamic is left for the run to find.
        """
        declared, fed = self.graph.declared[name].tensor_type, self.feeds[name]
        dims = declared.shape.dim
        fits = not declared.HasField("shape") or len(dims) == fed.dim()
        for dim, size in zip(dims, getattr(traced, "shape", ())):
            fits &= not (
                dim.HasField("dim_value") and isinstance(size, int) and dim.dim_value != size
            )
        if not fits or TORCH_TYPES.get(declared.elem_type) != fed.dtype:
            raise InputError(
                f"The ONNX model's input {name!r} does not take the PyTorch program's "
                f"{describe(fed)}, so they are not the same model."
            )

    def _node(self, link: Link) -> Node:
        return self.replay.nodes[link.node]

    def _targets(self, piece: Piece) -> list[Node]:
        return [self._node(self._link[name]) for name in piece.outputs if name in self._link]

    def _result(self, link: Link, results: Mapping[Node, Any]) -> Any:
        result = results[self._node(link)]
        if link.item is not None:
            has_item = isinstance(result, (list, tuple)) and link.item < len(result)
            result = result[link.item] if has_item else None
        return getattr(result, link.part) if link.part else result

    def _read(self, name: str, link: Link, results: Mapping[Node, Any]) -> torch.Tensor:
        return self._as_onnx(name, self._result(link, results))

    def _is_plausible(self, name: str, link: Link) -> bool:
        """Whether a value's declared type fits the result that its name points to."""
        if not isinstance(self._result(link, self.recorded), (torch.Tensor, int)):
            return False
        tensor = self._read(name, link, self.recorded)
        if stored := self.graph.initializers.get(name):
            return (TORCH_TYPES.get(stored.data_type), len(stored.dims)) == (
                tensor.dtype,
                tensor.ndim,
            )
        if name not in self.graph.declared:
            return True
        declared = self.graph.declared[name].tensor_type
        return TORCH_TYPES.get(declared.elem_type) == tensor.dtype and (
            not declared.HasField("shape") or len(declared.shape.dim) == tensor.ndim
        )

    def _as_onnx(self, name: str, result: Any) -> torch.Tensor:
        """A result as the graph holds it.

        A complex one gets a last axis of 2, and a number its declared dtype.
        """
        declared = self.graph.declared[name].tensor_type if name in self.graph.declared else None
        if not isinstance(result, torch.Tensor):
            dtype = TORCH_TYPES.get(declared.elem_type) if declared else None
            return torch.tensor(result, dtype=dtype)
        result = result.detach().cpu().resolve_conj().resolve_neg()
        return torch.view_as_real(result) if result.is_complex() else result


def _quantizes(node: Node) -> bool:
    return re.search(r"(?<!de)quantize_", str(node.target)) is not None


def _pair(names: list[str], nodes: list[Any], what: str) -> list[tuple[str, Any]]:
    """The graph's inputs or outputs with the program's. Exporters may leave constants out."""
    numbers = [node for node in nodes if isinstance(_traced(node), (*_SYMBOLIC, int, float))]
    symbolic = [node for node in nodes if isinstance(_traced(node), _SYMBOLIC)]
    tensors = [node for node in nodes if isinstance(_traced(node), torch.Tensor)]
    for candidates in (symbolic, numbers, tensors):
        if len(candidates) == len(names):
            return list(zip(names, candidates))
    raise InputError(
        f"The ONNX model has {len(names)} {what} and the PyTorch program has {len(symbolic)}, "
        "so they are not the same model."
    )


def _traced(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node
