"""The table that the command prints."""

from __future__ import annotations

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Row:
    """One graph. `size` is in bytes, with its external data. `fault` is empty if it agrees."""

    file: str
    size: int
    error: float
    tolerance: float
    fault: str = ""


@dataclasses.dataclass(frozen=True)
class Summary:
    """What `export_pretrained` wrote, or `verify_pretrained` checked. `str` gives the table.

    `rows` has each graph's `file`, `size`, `error`, `tolerance` and `fault`. `notes` says what a
    user of the folder should know, and `ok` whether every graph agrees with PyTorch.
    """

    folder: Path
    architecture: str
    rows: list[Row]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not any(row.fault for row in self.rows)

    def __str__(self) -> str:
        width = max(len(row.file) for row in self.rows)
        lines = [self.architecture, f"{'file':{width}}  {'size':>9}  {'error':>7}  tolerance"]
        lines += [
            f"{x.file:{width}}  {x.size / 1e6:6.1f} MB  {x.error:7.1e}  {x.tolerance:9.1e}"
            + "  differs" * bool(x.fault)
            for x in self.rows
        ]
        faults = [f"{row.file}: {row.fault}." for row in self.rows if row.fault]
        return "\n".join([*lines, *faults, *self.notes])
