"""Reading models without trusting them."""

from __future__ import annotations

import copy
import os
import pathlib

import onnx
from google.protobuf.message import DecodeError

from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.onnx_graph.graph import all_tensors

Path = str | os.PathLike[str]


def own_copy(model: onnx.ModelProto | Path) -> onnx.ModelProto:
    if isinstance(model, (str, os.PathLike)):
        return read_model(model)
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"The model must be a path or a ModelProto, not {type(model).__name__}.")
    if _external(model):
        raise InputError("The model's external data is not loaded: pass the file's path instead.")
    return copy.deepcopy(model)


def files_of(path: Path) -> set[pathlib.Path]:
    """The model's file, and those of its external data. Raises InputError."""
    external = _external(_parse(path))
    given = pathlib.Path(path).absolute()
    folders = (given.parent, given.resolve().parent)
    return {given, *(_data_of(tensor, folder) for folder in folders for tensor in external)}


def read_model(path: Path) -> onnx.ModelProto:
    """A model with its external data. Raises InputError."""
    model = _parse(path)
    external = _external(model)
    folder = pathlib.Path(path).parent
    beside = {_data_of(tensor, folder) for tensor in external}
    if os.path.islink(path) and any(data.is_symlink() or not data.exists() for data in beside):
        folder = pathlib.Path(path).resolve().parent
    for tensor in external:
        _check_external_data(tensor, folder, path)
    try:
        onnx.external_data_helper.load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read the external data of {path}: {one_line(error)}.") from None
    return model


def _parse(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_from_string(pathlib.Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses, but the opsets come after the graph.
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated, or is not an ONNX model.")
    return model


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [t for _, t in all_tensors(model) if onnx.external_data_helper.uses_external_data(t)]


def _data_of(tensor: onnx.TensorProto, folder: pathlib.Path) -> pathlib.Path:
    return folder / next((e.value for e in tensor.external_data if e.key == "location"), "")


def _check_external_data(tensor: onnx.TensorProto, folder: pathlib.Path, path: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    data = _data_of(tensor, folder)
    if not data.is_file():
        raise InputError(f"{path} keeps its weights in {data}, which is missing.")
    end = sum(int(entries[key]) for key in ("offset", "length") if entries.get(key, "").isdigit())
    if data.stat().st_size < end:
        raise InputError(f"{path} keeps its weights in {data}, which is truncated.")
