"""What `verify` and `compare` found, as data."""

from __future__ import annotations

import dataclasses

from onnxscript_ops.verifier.difference import Difference, worst
from onnxscript_ops.verifier.localization.blame import Verdict

BLAME = {
    "capture": "the capture",
    "translation": "the translation",
    "kernel": "the runtime's kernel",
    "optimizer": "the runtime's graph optimizer",
    "precision": "the narrow type, or a fault that it hides",
    "rounding": "rounding, which the model amplifies",
}


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    op_type: str

    def __str__(self) -> str:
        return f"{self.op_type} {self.name}".strip()


@dataclasses.dataclass(frozen=True)
class Culprit:
    """An operator that is wrong although it was given the right inputs."""

    op: str  # such as aten.avg_pool2d.default; the ONNX type where the file does not say
    ops: tuple[str, ...]  # `op`, and those that it is fused with or only fails with
    nodes: tuple[Node, ...]
    module: str
    source: str
    fx_node: str
    blame: str  # a key of BLAME
    error: Difference
    inputs: str  # the model's inputs, as dtype and shape
    evidence: str
    advice: str
    _verdict: Verdict | None = dataclasses.field(default=None, repr=False, compare=False)

    def facts(self) -> list[tuple[str, str]]:
        nodes = ", ".join(map(str, self.nodes[:8]))
        rows = [
            ("blame", f"{BLAME[self.blame]}. {self.evidence}"),
            ("error", self.error.detail),
            ("module", self.module),
            ("source", self.source),
            ("with", ", ".join([op for op in self.ops if op != self.op][:8])),
            ("nodes", nodes + (f" and {len(self.nodes) - 8} more" if len(self.nodes) > 8 else "")),
            ("inputs", self.inputs),
            ("advice", self.advice),
        ]
        return [row for row in rows if row[1]]


@dataclasses.dataclass(frozen=True)
class Run:
    """The whole model, as it is deployed, on one set of inputs."""

    inputs: str
    outputs: dict[str, Difference]

    @property
    def error(self) -> Difference:
        return worst(list(self.outputs.values()))

    @property
    def agrees(self) -> bool:
        return self.error.agrees


@dataclasses.dataclass(frozen=True)
class Point:
    """The relative error at one operator."""

    op: str
    module: str
    own: float  # given the reference's inputs
    accumulated: float | None  # given the runtime's own
    culprit: int | None  # its position in `Report.culprits`


@dataclasses.dataclass
class Findings:
    runtime: str
    reference: str
    ok: bool = True
    culprits: list[Culprit] = dataclasses.field(default_factory=list)
    drift: Culprit | None = None  # where rounding grows most, if that is all that differs
    runs: list[Run] = dataclasses.field(default_factory=list)
    handed_back: list[str] = dataclasses.field(default_factory=list)  # nodes that ran on the CPU
    notes: list[str] = dataclasses.field(default_factory=list)
    trace: list[Point] = dataclasses.field(default_factory=list)  # once operators were checked
    stops: list[Culprit] = dataclasses.field(default_factory=list)  # at declared assumptions
    unreached: list[str] = dataclasses.field(default_factory=list)  # sides of branches

    def __bool__(self) -> bool:
        """Whether the model agrees, so that `assert verify(...)` means what it says."""
        return self.ok

    @property
    def headline(self) -> str:
        if count := len(self.culprits):
            return f"Differs: {count} fault{'s' * (count > 1)}"
        if not self.ok:
            return "Differs" if self.drift is None else "Differs, by rounding only"
        count = len(self.stops)
        stops = f", and stops at {count} assumption{'s' * (count > 1)}" if count else ""
        return f"Agrees{' up to rounding' * (self.drift is not None)}{stops}"

    def entries(self, most: int | None = None) -> list[tuple[str, Culprit]]:
        """All that is shown in full, each with the words that go before its operator."""
        numbered = [(f"{n}. ", culprit) for n, culprit in enumerate(self.culprits[:most], 1)]
        drift = [("Rounding grows most at ", self.drift)] if self.drift else []
        return [*numbered, *(("Stops at an ", stop) for stop in self.stops), *drift]
