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

from onnxscript_ops.verifier.reporting import page, reproducer, writing
from onnxscript_ops.verifier.reporting.findings import Findings, Point, Run

_SHOWN = 10  # culprits and outputs in the terminal


@dataclasses.dataclass
class Report(Findings):
    """The verdict of `verify` or `compare`. It is true if the model agrees."""

    _tracer: Callable[[], list[Point]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    _sources: set[pathlib.Path] = dataclasses.field(default_factory=set, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"{self.headline}. {self.runtime} against {self.reference}."]
        for run in self.runs:
            lines += ["", *_wrap("", f"On {run.inputs}:"), *_outputs(run)]
        for label, culprit in self.entries(_SHOWN):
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
        """The report as strict JSON, in which an infinite error is null."""
        return json.dumps(_plain(self), indent=2, allow_nan=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file. Measures each operator first, if none was yet."""
        writing.check_not_among(path, self._sources)
        if not self.trace and self._tracer is not None:
            self.trace = self._tracer()
        writing.write_text(path, page.render(self))

    def save_reproducer(
        self, folder: str | os.PathLike[str], *, culprit: int = 0, weights: bool = False
    ) -> pathlib.Path:
        """Write a bug report's attachment for one culprit into a new folder.

        Random numbers replace the model's weights unless `weights` is set. Raises InputError
        if the fault needs the real ones.
        """
        if not 0 <= culprit < len(self.culprits):
            raise IndexError(f"There is no culprit {culprit}: the report has {len(self.culprits)}.")
        return reproducer.write(self.culprits[culprit], pathlib.Path(folder), weights)


class VerificationError(RuntimeError):
    """The exported model differs from PyTorch. `report` says where and why."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report


def _outputs(run: Run) -> list[str]:
    """The lines for the outputs that differ most, or for the closest call."""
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
