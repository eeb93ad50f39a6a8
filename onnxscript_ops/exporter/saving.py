"""Writes a model so that a failure leaves the earlier files as they were."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path


def atomically(destination: str | os.PathLike[str], write: Callable[[Path], None]) -> None:
    """Have `write` save in a folder of its own, and then move what it wrote into place."""
    path = destination_of(destination)
    if path.exists() and not path.is_file():  # a device or a pipe is written to, not replaced
        return write(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
            write(Path(folder, path.name))
            _move_in(Path(folder), path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. Earlier files are unchanged."
        raise OSError(error.errno, message) from error


def destination_of(destination: str | os.PathLike[str]) -> Path:
    path = Path(destination)
    path = path.resolve() if path.is_symlink() else path
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    return path


def _move_in(folder: Path, path: Path) -> None:
    """Replace the model and its external data together, or neither."""
    files = sorted(folder.iterdir(), key=lambda file: file.name == path.name)
    backups = Path(tempfile.mkdtemp(dir=folder))
    moved = []
    with _interrupt_deferred():
        try:
            for file in files:
                final = path.with_name(file.name)
                if file.name != path.name and final.is_file():
                    os.replace(final, backups / file.name)
                    moved.append(final)
                os.replace(file, final)
        except BaseException:
            for final in moved:
                os.replace(backups / final.name, final)
            raise


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C takes effect when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
