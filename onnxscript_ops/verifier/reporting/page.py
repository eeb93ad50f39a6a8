"""The report as one HTML page: no script, no other file, and every name escaped."""

from __future__ import annotations

import importlib.resources
import math
import string
from html import escape

from onnxscript_ops.verifier.reporting.findings import Culprit, Findings, Point, Run

_WIDTH, _HEIGHT = 900, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 884, 28, 256
_LOWEST = -9  # the power of ten at the foot of the plot, where exact results lie too


def render(report: Findings) -> str:
    template = importlib.resources.files(__package__).joinpath("templates/page.html")
    cards = [_card(*entry, f"culprit-{n}") for n, entry in enumerate(report.entries(), 1)]
    return string.Template(template.read_text(encoding="utf-8")).substitute(
        headline=escape(report.headline),
        verdict="good" if report.ok else "bad",
        runtime=escape(report.runtime),
        reference=escape(report.reference),
        notes="".join(f'<p class="note">{escape(note)}</p>' for note in report.notes),
        plot=_plot(report.trace) if report.trace else "<p>No operator could be measured.</p>",
        culprits="".join(cards),
        runs="".join(map(_table, report.runs)),
    )


def _card(label: str, culprit: Culprit, anchor: str) -> str:
    rows = "".join(f"<dt>{key}</dt><dd>{escape(text)}</dd>" for key, text in culprit.facts())
    title = f"{label}<code>{escape(culprit.op)}</code>"
    return f'<section id="{anchor}"><h3>{title}</h3><dl>{rows}</dl></section>'


def _table(run: Run) -> str:
    rows = "".join(
        f"<tr><td><code>{escape(name)}</code></td>"
        f'<td class="{"good" if d.agrees else "bad"}">{"agrees" if d.agrees else "differs"}</td>'
        f"<td>{d.relative:.1e}</td><td>{escape(d.detail)}</td></tr>"
        for name, d in run.outputs.items()
    )
    head = "<tr><th>Output</th><th>Verdict</th><th>Relative error</th><th>Detail</th></tr>"
    return (
        f"<details{' open' * (len(run.outputs) <= 8)}><summary>{escape(run.inputs)}</summary>"
        f"<table>{head}{rows}</table></details>"
    )


def _plot(points: list[Point]) -> str:
    def x(position: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (position + 0.5) / len(points), 1)

    parts = []
    for power in range(_LOWEST, 1, 3):
        level = _y(10.0**power)
        label = {_LOWEST: f"≤ 1e{_LOWEST}", 0: "≥ 1"}.get(power, f"1e{power}")
        parts.append(f'<path class="grid" d="M{_LEFT} {level}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{level + 4}" text-anchor="end">{label}</text>')
    for position in range(0, len(points), math.ceil(len(points) / 10)):
        parts.append(f'<text x="{x(position)}" y="{_BOTTOM + 20}">{position + 1}</text>')
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}">operator, in graph order</text>')
    line = " ".join(
        f"{x(i)},{_y(p.accumulated)}" for i, p in enumerate(points) if p.accumulated is not None
    )
    parts.append(f'<polyline points="{line}"/>')
    labelled = set()
    for position, point in sorted(enumerate(points), key=lambda p: p[1].culprit is not None):
        at, level = x(position), _y(point.own)
        tip = f"<title>{escape(_tip(point))}</title>"
        if point.culprit is None:
            parts.append(f'<circle cx="{at}" cy="{level}" r="3">{tip}</circle>')
            continue
        number = point.culprit + 1
        text = f'<text x="{at}" y="{level - 11}">{number}</text>' * (number not in labelled)
        labelled.add(number)
        mark = f'<circle cx="{at}" cy="{level}" r="6">{tip}</circle>'
        parts.append(f'<a href="#culprit-{number}">{mark}{text}</a>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="group" text-anchor="middle" '
        f'aria-label="Relative error of each operator">{"".join(parts)}</svg>'
    )


def _y(error: float) -> float:
    power = math.log10(min(max(error, 10.0**_LOWEST), 1))
    return round(_TOP + (_BOTTOM - _TOP) * power / _LOWEST, 1)


def _tip(point: Point) -> str:
    carried = "" if point.accumulated is None else f", accumulated {point.accumulated:.1e}"
    return f"{point.op} {point.module}\nown error {point.own:.1e}{carried}"
