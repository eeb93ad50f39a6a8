"""Experiments on one graph: run pieces of it on the reference's values, and judge the results."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

import torch

from onnxscript_ops import runtimes
from onnxscript_ops.verifier.difference import Difference, Tolerance, measure, measure_form, worst
from onnxscript_ops.verifier.onnx_graph.graph import Piece, Values
from onnxscript_ops.verifier.references.reference import Reference

Outcome = list[torch.Tensor] | runtimes.RuntimeFailure
# The order of a long sum is the kernel's choice, so its last bit is never promised.
_SUMMING = re.compile("Attention|AveragePool|Conv|Einsum|GRU|Gemm|LSTM|MatMul|Norm|RNN|Softmax")
_BATCH_BYTES = 256 << 20
_MARGIN = 3  # an error this many times the reference's own noise is still rounding


@dataclasses.dataclass
class Probe:
    reference: Reference
    runtime: runtimes.Runtime
    tolerance: Tolerance
    threads: int
    # The error of each value's own operator, once measured. It sets the size of the jitter.
    roughness: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.graph = self.reference.graph

    @functools.cached_property
    def steps(self) -> list[Piece]:
        """The graph cut at every value that the reference knows: about one operator each."""
        known, graph = self.reference.values, self.graph
        whole = graph.cone(self.reference.outputs, self.reference.feeds)
        read = {name for index in whole.nodes for name in graph.reads[index]}
        wanted = read.union(self.reference.outputs).intersection(known)
        folded = [
            [name] for name in graph.initializers if name in wanted - set(self.reference.feeds)
        ]
        made = [[name for name in graph.nodes[i].output if name in wanted] for i in whole.nodes]
        passed_on = [[name] for name in self.reference.outputs if name in whole.inputs]
        return [graph.cone(names, known) for names in folded + made + passed_on if names]

    @functools.cached_property
    def _readers(self) -> dict[str, list[Piece]]:
        readers: dict[str, list[Piece]] = {}
        for step in self.steps:
            for name in step.inputs:
                readers.setdefault(name, []).append(step)
        return readers

    def join(self, steps: Sequence[Piece], expose: str = "boundary") -> Piece:
        """The steps feeding one another. Asks for "all" their values, for the "boundary" that the
        rest of the graph reads, or only for the "sinks" that none of them reads."""
        members = set(steps)
        inside = dict.fromkeys(name for step in steps for name in step.outputs)

        def exposed(name: str) -> bool:
            readers = self._readers.get(name, [])
            if expose == "sinks":
                return members.isdisjoint(readers)
            leaves = name in self.reference.outputs or not members.issuperset(readers)
            return leaves or expose == "all"

        return self.graph.cone(list(filter(exposed, inside)), self.reference.values.keys() - inside)

    def run(
        self, pieces: Sequence[Piece], optimize: bool, runtime: runtimes.Runtime | None = None
    ) -> Iterator[Outcome]:
        """Many pieces share a session. One that fails is singled out by halving."""
        batch: list[Piece] = []
        size, values = 0, self.reference.values
        for position, piece in enumerate(pieces, 1):
            batch.append(piece)
            size += sum(values[name].nbytes for name in piece.outputs)
            if size > _BATCH_BYTES or position == len(pieces):
                yield from self._run_together(batch, optimize, runtime or self.runtime, values)
                batch, size = [], 0

    def run_alone(self, piece: Piece, values: Values) -> Outcome:
        """Run a piece unoptimized, on other values than the reference's."""
        return next(self._run_together([piece], False, self.runtime, values))

    def differences(self, piece: Piece, outcome: Outcome) -> list[Difference]:
        """The difference of each of the piece's outputs from the reference."""
        if isinstance(outcome, runtimes.RuntimeFailure):
            return [Difference.of_failure(outcome)] * len(piece.outputs)
        pairs = [(got, self.reference.values[name]) for name, got in zip(piece.outputs, outcome)]
        differences = [measure(*pair, self.tolerance) for pair in pairs]
        if not worst(differences).agrees and self.reference.is_random(piece):
            return [measure_form(*pair) for pair in pairs]
        return differences

    def note_roughness(self, step: Piece, differences: list[Difference]) -> None:
        sums = any(_SUMMING.search(self.graph.nodes[index].op_type) for index in step.nodes)
        for name, difference in zip(step.outputs, differences):
            dtype = self.reference.values[name].dtype
            last_bit = torch.finfo(dtype).eps / 4 if sums and dtype.is_floating_point else 0
            self.roughness[name] = max(difference.rms, last_bit)

    def fault(self, piece: Piece, differences: list[Difference]) -> Difference | None:
        """The worst difference that neither the tolerance nor rounding accounts for."""
        left = {i: d for i, d in enumerate(differences) if not d.agrees}
        if left and all(d.symptom == "values" for d in left.values()):
            trials = self.reference.shaken(piece, self.roughness)
            calm = next(trials, [])
            for shaken in trials:
                noise = {i: measure(shaken[i], calm[i], self.tolerance) for i in left}
                left = {i: d for i, d in left.items() if not _within(d, noise[i])}
                if not left:
                    break
        return worst(list(left.values())) if left else None

    def test(
        self, piece: Piece, optimize: bool, runtime: runtimes.Runtime | None = None
    ) -> Difference | None:
        (outcome,) = self.run([piece], optimize, runtime)
        return self.fault(piece, self.differences(piece, outcome))

    def _run_together(
        self, pieces: Sequence[Piece], optimize: bool, runtime: runtimes.Runtime, values: Values
    ) -> Iterator[Outcome]:
        path = self.graph.save(self.graph.model(pieces, values))
        feeds = {name: values[name] for piece in pieces for name in piece.inputs}
        try:
            options = self.graph.load_options
            results = runtime.load(path, optimize=optimize, threads=self.threads, **options).run(
                feeds
            )
        except runtimes.RuntimeFailure as failure:
            if half := len(pieces) // 2:
                yield from self._run_together(pieces[:half], optimize, runtime, values)
                yield from self._run_together(pieces[half:], optimize, runtime, values)
            else:
                yield failure
            return
        for piece in pieces:
            yield results[: len(piece.outputs)]
            del results[: len(piece.outputs)]


def _within(error: Difference, noise: Difference) -> bool:
    """Whether an error is within the noise, both on average and at its worst element."""
    if noise.symptom not in ("", "values"):
        return False
    return error.mean <= _MARGIN * noise.mean and error.relative <= 2 * _MARGIN * noise.relative
