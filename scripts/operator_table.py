"""Writes docs/operators.md from the registry and the known failures.

Run it as `nox -s docs`, or `python -m scripts.operator_table`.
"""

from __future__ import annotations

import collections
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

from tests.consistency import known, sources
from tests.consistency.calls import dtype_name

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Supported operators

<!-- Generated from the registry and tests/consistency/known/. Run `nox -s docs` to update it. -->

{direct} overloads have a translation of their own. Any other goes through PyTorch's decomposition
into those, and an in-place or `out=` form through its functional one. To learn what a model needs
that is missing, run `onnxscript-ops ops model.pt2`.

Every overload on this page is in the [consistency suite](testing.md). A name without a namespace
is ATen's, and the overloads of an operator follow it in brackets unless `default` is the only one.

Operators that other libraries define are translated once that library is imported: torchvision's,
`quantized_decomposed` and `torch.onnx.ops`. They are not listed here; `tests/ops/` tests them.
"""
UNTRACEABLE = """\
A few of these are not tested, and may not export: those that give a Python bool (`equal`,
`allclose`), a sparse tensor, or a dtype that the suite does not have (`chalf`, `hash_tensor`).
"""
PLATFORMS = """\
The tables list wrong results, crashes and hangs. Faults that only keep a graph from loading or
running are counted, and [`tests/consistency/known/`](../tests/consistency/known) describes each.
"""
FAILURES = {
    "refused": "refused at export",
    "fixed": "fixes a size",
    "wrong": "other results",
    "load": "does not load",
    "run": "fails to run",
    None: "crashes or hangs",
}


def names(ops: Iterable[Any]) -> str:
    """`add` (Scalar, Tensor), `relu`, and so on."""
    overloads = collections.defaultdict(list)
    for op in sorted(ops, key=str):
        operator, _, overload = str(op).removeprefix("aten.").rpartition(".")
        overloads[operator].append(overload)
    return ", ".join(
        f"`{operator}`" + ("" if each == ["default"] else f" ({', '.join(each)})")
        for operator, each in overloads.items()
    )


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def escaped(cell: str) -> str:
        return " ".join(cell.split()).replace("|", "\\|").replace("<", "&lt;")

    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in lines)


def opsets(numbers: Sequence[int]) -> str:
    is_run = len(numbers) > 2 and list(numbers) == list(range(numbers[0], numbers[-1] + 1))
    return "opset " + (f"{numbers[0]} to {numbers[-1]}" if is_run else ", ".join(map(str, numbers)))


def scope(row: known.Row) -> str:
    parts = [
        row.dtypes and ", ".join(map(dtype_name, row.dtypes)),
        row.modes and " or ".join(row.modes),
        row.opsets and opsets(row.opsets),
        (row.when or row.everywhere) and "some calls",
        row.pytorch and f"PyTorch{row.pytorch}",
    ]
    return "; ".join(filter(None, parts)) or "any"


def failures(rows: Sequence[known.Row], with_platform: bool) -> str:
    def cells(row: known.Row) -> list[str]:
        ops = "any, such as " * row.everywhere + names(row.ops)
        return [str(row.on)] * with_platform + [ops, scope(row), FAILURES[row.failure], row.reason]

    head = ["Platform"] * with_platform + ["Overloads", "When", "Outcome", "Why"]
    return table(head, sorted(map(cells, rows)))


def by_platform(rows: Sequence[known.Row]) -> str:
    parts = [PLATFORMS]
    for platform in sorted({str(row.on) for row in rows}):
        own = [row for row in rows if str(row.on) == platform]
        silent = [row for row in own if row.failure in ("wrong", None)]
        parts += [f"### {platform}\n", *[failures(silent, False)] * bool(silent)]
        if len(own) > len(silent):
            parts.append(f"Faults in loading or running: {len(own) - len(silent)}.\n")
    return "\n".join(parts)


def page() -> str:
    by_module, decomposed = collections.defaultdict(set), set()
    for op in sources.subjects():
        (by_module[min(sources.families(op))] if sources.is_ours(op) else decomposed).add(op)
    rows = known.rows()
    never = {op for row in rows if scope(row) == "any" and row.on == known.On() for op in row.ops}
    verified = [row for row in rows if not row.reported]
    sections = {
        "Translated directly": table(
            ["Module of `onnxscript_ops.ops`", "Overloads"],
            ([f"`{module}`", names(ops)] for module, ops in sorted(by_module.items())),
        ),
        "Left to PyTorch's decompositions": f"{names(decomposed - never)}\n\n{UNTRACEABLE}",
        "Known limits": failures([row for row in verified if row.on == known.On()], False),
        "Known failures of one platform": by_platform(
            [row for row in verified if row.on != known.On()]
        ),
        "Reported by others, not verified": failures([row for row in rows if row.reported], True),
    }
    introduction = INTRODUCTION.format(direct=sum(map(len, by_module.values())))
    return "\n".join([introduction, *(f"## {title}\n\n{text}" for title, text in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
