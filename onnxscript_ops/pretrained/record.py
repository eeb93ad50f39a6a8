"""The file that says what a folder was exported from, for `verify` and for the next export."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from onnxscript_ops.pretrained.errors import CheckpointError

FILE = "onnxscript_ops.json"


@dataclasses.dataclass(frozen=True)
class Record:
    layout: str
    task: str | None
    #: A digest of the checkpoint's class, settings and weights.
    fingerprint: str
    #: The tolerance of each precision.
    tolerances: dict[str, float]
    #: For each precision, the files of its graphs, and under "" all other files.
    files: dict[str, list[str]]

    def save(self, folder: Path) -> None:
        text = json.dumps(dataclasses.asdict(self), indent=2)
        (folder / FILE).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Record | None:
        if not (folder / FILE).is_file():
            return None
        try:
            record = cls(**json.loads((folder / FILE).read_text("utf-8-sig")))
            paths = list(map(Path, record.names))
        except (ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(
                f"{folder / FILE} is damaged: delete it, and export again."
            ) from error
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise CheckpointError(f"{folder / FILE} lists a file outside its folder.")
        return record

    @property
    def names(self) -> set[str]:
        return {name for names in self.files.values() for name in names}

    def after(self, earlier: Record | None, folder: Path) -> Record:
        """This record, with this model's earlier graphs of other precisions, if they are whole."""
        if not earlier or (earlier.layout, earlier.fingerprint) != (self.layout, self.fingerprint):
            return self
        if self.layout != "hub":
            return self
        kept = [
            precision
            for precision in earlier.tolerances
            if all((folder / name).is_file() for name in earlier.files.get(precision, ()))
        ]
        tolerances = {x: earlier.tolerances[x] for x in kept} | self.tolerances
        files = {x: earlier.files.get(x, []) for x in kept} | self.files
        return dataclasses.replace(self, tolerances=tolerances, files=files)
