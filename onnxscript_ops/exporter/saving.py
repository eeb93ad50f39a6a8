"""Saves a model so that its path holds one whole model at every instant, the earlier or the new.

A graph and its external data cannot be replaced in one step, but the graph names its data. So an
interim graph moves in first, which names a copy of the data. Then `<f>.data` is free to change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import secrets
import shutil
import signal
import tempfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import onnx_ir as ir

from onnxscript_ops.exporter.serialization import data_of, write

Destination = str | os.PathLike[str] | IO[bytes]


def save(model: ir.Model, destination: Destination, **options: Any) -> None:
    """Save a model to a path or an open file, with the options of `torch.onnx.ONNXProgram.save`."""
    one_file = options | {"external_data": False}
    if not isinstance(destination, str | os.PathLike):
        if options.get("external_data"):
            raise TypeError("external_data=True needs a path: an open file cannot hold two files.")
        return _stream(model, destination, one_file)
    given, path = Path(destination), destination_of(destination)
    if given.exists() and not given.is_file():  # a device or a pipe is written to, not replaced
        with open(given, "wb") as file:
            return _stream(model, file, one_file)
    # Data is looked for beside the link, where onnx.load follows no second link. One file is safe.
    link_folder = None if given.parent.samefile(path.parent) else given.parent
    place = _Place(path, link_folder)
    try:
        with place.locked():
            write(model, place.drafts / path.name, **(one_file if link_folder else options))
            place.move_in()
    except OSError as error:
        state = "It holds the new model" if place.is_replaced else "Earlier files are unchanged"
        message = f"Cannot write {path}: {error.strerror or error}. {state}."
        raise OSError(error.errno, message) from error


def destination_of(destination: str | os.PathLike[str]) -> Path:
    path = Path(destination)
    path = path.resolve() if path.is_symlink() else path
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    return path


def _stream(model: ir.Model, file: IO[bytes], options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "model.onnx")
        write(model, draft, **options)
        if data_of(draft).exists():
            raise ValueError("The weights do not fit in one file: save the model to a path.")
        with open(draft, "rb") as source:
            shutil.copyfileobj(source, file)


@dataclasses.dataclass
class _Place:
    """Where a model is saved. Temporary names follow from its name, so that the next save clears
    away what a killed one has left."""

    path: Path
    link_folder: Path | None  # of a symbolic link to `path`, if that is another folder
    is_replaced: bool = False

    @property
    def drafts(self) -> Path:
        name = os.fsencode(self.path.name.casefold())
        return self.path.with_name(f".saving-{zlib.crc32(name):08x}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other savers out, and provides an empty folder for drafts."""
        lock = self.drafts.with_suffix(".lock")
        with filelock.FileLock(lock):
            try:
                shutil.rmtree(self.drafts, ignore_errors=True)
                self.drafts.mkdir(mode=0o700)
                yield
            finally:
                shutil.rmtree(self.drafts, ignore_errors=True)
                # A waiter notices, and locks a new file. On Windows, the release removes it.
                with contextlib.suppress(OSError):
                    lock.unlink()

    def move_in(self) -> None:
        graph, data = self.drafts / self.path.name, data_of(self.path)
        draft_data = data_of(graph)
        _keep_mode(graph, self.path)
        if draft_data.exists():
            _keep_mode(draft_data, data, self.path)
        needs_interim = draft_data.exists() and self.path.exists()
        interim = self._draft_interim(graph) if needs_interim else None
        with interrupt_deferred():
            with contextlib.ExitStack() as undo:
                if interim:
                    self._add_data(interim.data, undo)
                    os.replace(interim.graph, self.path)
                    undo.callback(os.replace, interim.earlier_graph, self.path)
                if draft_data.exists():
                    self._add_data(draft_data, undo)
                if interim:  # the earlier data is gone, so there is no way back
                    undo.pop_all()
                    self.is_replaced = True
                os.replace(graph, self.path)
                undo.pop_all()
                self.is_replaced = True
            for folder in filter(None, (self.link_folder, self.path.parent)):
                for leftover in folder.glob(f"{self.drafts.name}-*.data"):
                    if leftover.resolve().parent.samefile(self.path.parent):
                        leftover.unlink()

    def _draft_interim(self, graph: Path) -> _Interim:
        stem = self.drafts / f"{self.drafts.name}-{secrets.token_hex(4)}"
        interim = _Interim(
            stem.with_suffix(f".new{graph.suffix}"),  # the suffix decides the format
            stem.with_suffix(".data"),
            stem.with_suffix(".earlier"),
        )
        shutil.copy2(self.path, interim.earlier_graph)
        shutil.copy(data_of(graph), interim.data)  # onnx.load refuses data with two hard links
        _save_with_location(graph, interim.graph, interim.data.name)
        return interim

    def _add_data(self, draft: Path, undo: contextlib.ExitStack) -> None:
        data = self.path.with_name(draft.name)
        link = self.link_folder / data.name if self.link_folder else data
        if link.resolve() != data.resolve():
            if os.path.lexists(link):
                raise FileExistsError(errno.EEXIST, f"{link} is in the way of its external data")
            link.symlink_to(os.path.relpath(data, link.parent.resolve()))
            undo.callback(link.unlink)
        is_new = not os.path.lexists(data)
        os.replace(draft, data)
        if is_new:
            undo.callback(data.unlink)


@dataclasses.dataclass(frozen=True)
class _Interim:
    graph: Path
    data: Path
    earlier_graph: Path


def _keep_mode(draft: Path, *earlier: Path) -> None:
    if existing := [path for path in earlier if path.is_file()]:
        shutil.copymode(existing[0], draft)


def _save_with_location(source: Path, copy: Path, location: str) -> None:
    model = ir.load(source)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                location, old.offset, old.length, old.dtype, shape=old.shape, name=str(old.name)
            )
    ir.save(model, copy)
    shutil.copymode(source, copy)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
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
