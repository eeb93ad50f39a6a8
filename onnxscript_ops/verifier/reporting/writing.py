"""Writing a report without harming what was there."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator

from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.onnx_graph.loading import Path


def check_not_among(path: Path, others: Iterable[Path]) -> None:
    """Raise if the path is one of the others under any name: no result replaces its source."""
    for other in others:
        both_exist = os.path.exists(path) and os.path.exists(other)
        if os.path.samefile(path, other) if both_exist else _real(path) == _real(other):
            raise InputError(f"Cannot write {path}: the run uses that file for something else.")


def check_new_folder(folder: pathlib.Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way: a reproducer needs a new or empty folder.")
    if not folder.absolute().parent.is_dir():
        raise InputError(f"Cannot write {folder}: the folder above it does not exist.")


def write_text(path: Path, text: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        pathlib.Path(path).write_text(text, encoding="utf-8")  # a pipe or a device stays one
        return
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def staged(path: Path) -> Iterator[pathlib.Path]:
    """A place to write a file or folder, which takes the place of `path` only if all goes well."""
    path = pathlib.Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            draft = pathlib.Path(folder, path.name)
            yield draft
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _real(path: Path) -> str:
    return os.path.normcase(os.path.realpath(path))
