"""The side that is taken to be right, and the form of it that another runtime provides."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence

import onnx
import torch

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import jitter
from onnxscript_ops.verifier.onnx_graph.graph import Graph, Piece, Values, all_nodes
from onnxscript_ops.verifier.onnx_graph.instrument import NUDGE, instrument
from onnxscript_ops.verifier.references import provenance
from onnxscript_ops.verifier.references.provenance import Origin

TRIALS = 4
_RANDOM = ("Bernoulli", "Multinomial", "Random")


class Reference(abc.ABC):
    """What the values of a graph should be, for one set of inputs."""

    name: str
    graph: Graph
    feeds: Values
    outputs: Sequence[str]  # the values that the verdict is about
    expected: list[torch.Tensor]  # and what they should be

    @property
    @abc.abstractmethod
    def values(self) -> Values:
        """The feeds, and every value inside the graph that the reference knows."""

    @abc.abstractmethod
    def shaken(self, piece: Piece, roughness: Mapping[str, float]) -> Iterator[list[torch.Tensor]]:
        """The piece's outputs undisturbed, and then for each trial with every value jittered."""

    def is_random(self, piece: Piece) -> bool:
        nodes = all_nodes(self.graph.nodes[index] for index in piece.nodes)
        return any(node.op_type.startswith(_RANDOM) or self._drops_out(node) for node in nodes)

    def origin(self, index: int) -> Origin:
        """What to call the node at this position."""
        node = self.graph.nodes[index]
        return provenance.of_onnx_node(node) or Origin(node.op_type)

    def origins(self, piece: Piece) -> list[Origin]:
        """All the operators that the piece stands for."""
        return [self.origin(index) for index in piece.nodes]

    def result_of(self, origin: Origin) -> torch.Tensor | None:
        """The operator's result, where the reference knows operators beyond the graph's values."""
        return None

    def _drops_out(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
            return False
        training = self.graph.initializers.get(node.input[2])
        return training is None or bool(self.graph.constant(training))


class RuntimeReference(Reference):
    """A runtime with its optimizer off, running `whole`."""

    def __init__(self, graph: Graph, runtime: runtimes.Runtime, whole: Piece, feeds: Values):
        self.name = f"{runtime.platform}, unoptimized"
        self.graph, self.runtime, self.feeds, self.outputs = graph, runtime, feeds, whole.outputs
        self._whole = whole

    @functools.cached_property
    def expected(self) -> list[torch.Tensor]:  # type: ignore[override]
        session = self._load(self._whole, self.feeds)
        return session.run(self._fed(self._whole, self.feeds))[: len(self.outputs)]

    @functools.cached_property
    def values(self) -> Values:
        whole = self._whole
        read = {name for index in whole.nodes for name in self.graph.reads[index]}
        inner = [
            name
            for name in self.graph.made_by(whole)
            if name in read
            and self.graph.is_tensor(name)
            and self.graph.nodes[self.graph.producer[name]].op_type != "Constant"
        ]
        exposed = Piece(whole.nodes, whole.inputs, tuple(dict.fromkeys([*inner, *whole.outputs])))
        results = self._load(exposed, self.feeds).run(self._fed(exposed, self.feeds))
        return {**self.feeds, **dict(zip(exposed.outputs, results))}

    def shaken(self, piece: Piece, roughness: Mapping[str, float]) -> Iterator[list[torch.Tensor]]:
        addable = (torch.float16, torch.float32, torch.float64)
        made = {name: self.values.get(name) for name in self.graph.made_by(piece)}
        inner = {n: v for n, v in made.items() if v is not None and v.dtype in addable}
        fed = self._fed(piece, self.values)
        calm = {name: torch.zeros_like(_summable(value)) for name, value in inner.items()}

        def nudge(name: str, trial: int) -> torch.Tensor:
            moved = jitter(inner[name], roughness.get(name, 0), trial)
            return _summable(moved - inner[name]).nan_to_num(0)

        try:
            session = self._load(piece, self.values, calm)
            yield session.run(fed | {NUDGE + name: zeros for name, zeros in calm.items()})
            for trial in range(TRIALS):
                nudges = {NUDGE + name: nudge(name, trial) for name in inner}
                yield session.run({n: jitter(v, 0, trial) for n, v in fed.items()} | nudges)
        except runtimes.RuntimeFailure:
            return  # with no trials, nothing is put down to rounding

    def _load(self, piece: Piece, values: Values, nudges: Values | None = None) -> runtimes.Session:
        model = instrument(self.graph.model([piece], values), self.graph, piece, nudges)
        return self.runtime.load(self.graph.save(model), optimize=False)

    @staticmethod
    def _fed(piece: Piece, values: Values) -> dict[str, torch.Tensor]:
        return {name: values[name] for name in piece.inputs}


def _summable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a type that can be nudged: float32 in the place of float16."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor
