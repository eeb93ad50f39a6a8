"""What `verify` and `compare` found, for a program, a terminal or a browser."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import pathlib
import shutil
import textwrap
from collections.abc import Callable
from typing import Any

from onnxscript_ops.verify import files, page, reproducer
from onnxscript_ops.verify.blame import Verdict
from onnxscript_ops.verify.difference import Difference, worst

BLAME = {
    "translation": "the translation",
    "kernel": "the runtime's kernel",
    "optimizer": "the runtime's graph optimizer",
    "rounding": "rounding, which the model amplifies",
}
_SHOWN = 10  # culprits and outputs in the terminal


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
class Report:
    runtime: str
    reference: str
    ok: bool = True
    culprits: list[Culprit] = dataclasses.field(default_factory=list)
    drift: Culprit | None = None  # where rounding grows most, if that is all that differs
    runs: list[Run] = dataclasses.field(default_factory=list)
    handed_back: list[str] = dataclasses.field(default_factory=list)  # nodes that ran on the CPU
    notes: list[str] = dataclasses.field(default_factory=list)
    trace: list[Point] = dataclasses.field(default_factory=list)  # once operators were checked
    _tracer: Callable[[], list[Point]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __bool__(self) -> bool:
        """So that `assert verify(...)` means what it says."""
        return self.ok

    @property
    def headline(self) -> str:
        if count := len(self.culprits):
            return f"Differs: {count} fault{'s' * (count > 1)}"
        if self.drift is not None:
            return "Agrees up to rounding" if self.ok else "Differs, by rounding only"
        return "Agrees" if self.ok else "Differs"

    def __str__(self) -> str:
        lines = [f"{self.headline}. {self.runtime} against {self.reference}."]
        for run in self.runs:
            lines += ["", *_wrap("", f"On {run.inputs}:"), *_outputs(run)]
        numbered = [(f"{n}. ", culprit) for n, culprit in enumerate(self.culprits[:_SHOWN], 1)]
        for label, culprit in numbered + [("Grows most at ", d) for d in [self.drift] if d]:
            lines += ["", label + culprit.op]
            for key, text in culprit.facts():
                lines += _wrap(f"   {key:8}", text)
        if hidden := self.culprits[_SHOWN:]:
            ops = ", ".join(dict.fromkeys(culprit.op for culprit in hidden))
            lines += ["", *_wrap("", f"And {len(hidden)} more, in the JSON and the page: {ops}")]
        for note in self.notes:
            lines += ["", *_wrap("Note: ", note)]
        # A model file may carry any name: none may steer the terminal.
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    def to_json(self) -> str:
        """Strict JSON: an infinite error is null."""
        return json.dumps(_plain(self), indent=2, allow_nan=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file. Measures each operator first, if none was yet."""
        if not self.trace and self._tracer is not None:
            self.trace = self._tracer()
        files.write_text(path, page.render(self))

    def save_reproducer(
        self, folder: str | os.PathLike[str], *, culprit: int = 0, weights: bool = False
    ) -> pathlib.Path:
        """Write a bug report's attachment for one culprit into a new folder.

        Random numbers stand in for the model's weights unless `weights` is set. Raises InputError
        if the fault needs the real ones.
        """
        if not 0 <= culprit < len(self.culprits):
            raise IndexError(f"There is no culprit {culprit}: the report has {len(self.culprits)}.")
        return reproducer.write(self.culprits[culprit], pathlib.Path(folder), weights)


def _outputs(run: Run) -> list[str]:
    """Those that differ most, or the closest call."""
    if not run.error.gave_results:
        return _wrap("  ", textwrap.shorten(f"the model {run.error.detail}", 180))
    outputs = sorted(run.outputs.items(), key=lambda o: (o[1].agrees, -o[1].relative))
    differing = sum(not difference.agrees for _, difference in outputs)
    shown = outputs[: min(max(differing, 1), 3)]
    lines = [line for name, d in shown for line in _wrap(f"  {name[:40]}: ", d.detail)]
    if rest := len(outputs) - len(shown):
        lines.append(f"  other outputs: {rest}, differing: {max(differing - 3, 0)}")
    return lines


def _wrap(label: str, text: str) -> list[str]:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), 120)
    indent = " " * len(label)
    return textwrap.wrap(
        text,
        width,
        initial_indent=label,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
