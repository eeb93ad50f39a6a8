"""Reading models without trusting them, and writing without harming what was there."""

from __future__ import annotations

import contextlib
import copy
import os
import pathlib
import tempfile
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

from onnxscript_ops.verify.errors import InputError, one_line
from onnxscript_ops.verify.graph import all_tensors

Path = str | os.PathLike[str]


def own_copy(model: onnx.ModelProto | Path) -> onnx.ModelProto:
    if isinstance(model, (str, os.PathLike)):
        return read_model(model)
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"The model must be a path or a ModelProto, not {type(model).__name__}.")
    if any(onnx.external_data_helper.uses_external_data(t) for _, t in all_tensors(model)):
        raise InputError("The model's external data is not loaded: pass the file's path instead.")
    return copy.deepcopy(model)


def read_model(path: Path) -> onnx.ModelProto:
    """With its external data. Raises InputError."""
    try:
        model = onnx.load_from_string(pathlib.Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses, but the opsets come after the graph.
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated, or is not an ONNX model.")
    folder = pathlib.Path(path).parent
    for _, tensor in all_tensors(model):
        if onnx.external_data_helper.uses_external_data(tensor):
            _check_external_data(tensor, folder, path)
    try:
        onnx.external_data_helper.load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read the external data of {path}: {one_line(error)}.") from None
    return model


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
            os.replace(draft, path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _check_external_data(tensor: onnx.TensorProto, folder: pathlib.Path, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    data = folder / entries.get("location", "")
    if not data.is_file():
        raise InputError(f"{path} keeps its weights in {data}, which is missing.")
    end = sum(int(entries[key]) for key in ("offset", "length") if entries.get(key, "").isdigit())
    if data.stat().st_size < end:
        raise InputError(f"{path} keeps its weights in {data}, which is truncated.")
