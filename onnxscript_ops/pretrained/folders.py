"""Drafts a folder beside its earlier files, and moves it in only when it is whole and right."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from onnxscript_ops.exporter import saving


def files_in(folder: Path) -> set[str]:
    return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder for the draft.

    Its name is fixed, so the next export clears what a killed one has left.
    """
    made = [x for x in (folder, *folder.parents) if not x.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    place, lock = folder / ".exporting", folder / ".exporting.lock"
    with filelock.FileLock(lock):
        try:
            shutil.rmtree(place, ignore_errors=True)
            (place / "new").mkdir(parents=True)
            yield place / "new"
        finally:
            shutil.rmtree(place, ignore_errors=True)
            with contextlib.suppress(OSError):
                lock.unlink()
                for empty in made:
                    empty.rmdir()


def move_in(draft: Path, folder: Path, stale: Collection[str]) -> None:
    """Move the draft in. Earlier files leave first, so not even a kill mixes two models' files."""
    new, aside = (
        sorted(files_in(draft), key=lambda name: name.endswith(".onnx")),
        draft.with_name("earlier"),
    )
    with saving.interrupt_deferred(), contextlib.ExitStack() as undo:

        def move(source: Path, destination: Path) -> None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)

        for name in sorted({*new, *stale}, key=lambda name: not name.endswith(".onnx")):
            if (folder / name).is_file():
                move(folder / name, aside / name)
        for name in new:
            move(draft / name, folder / name)
        undo.pop_all()
