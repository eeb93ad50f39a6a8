"""Files are written whole, or not at all."""

import errno
import io
import os
import signal

import onnx
import pytest
import torch
from torch import nn

from onnxscript_ops import ExportError, export, runtimes
from onnxscript_ops.graph import storage

X = torch.ones(1, 2, 40)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_holds(path, model):
    (actual,) = runtimes.resolve().load(path).run({"input": X})
    torch.testing.assert_close(actual, model(X))


@pytest.fixture
def earlier(tmp_path):
    export(nn.Linear(40, 40), X, tmp_path / "model.onnx")
    return contents(tmp_path)


@pytest.mark.parametrize("kind", [str, lambda path: path])
@pytest.mark.parametrize("external_data", [True, False])
def test_any_name_as_a_string_or_a_path(tmp_path, kind, external_data):
    model, path = nn.Linear(40, 40), tmp_path / "modèle 模型.onnx"
    export(model, X, kind(path), external_data=external_data)
    assert set(contents(tmp_path)) == {path.name, *[f"{path.name}.data"] * external_data}
    assert_holds(path, model)


def test_a_weight_is_written_block_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK_BYTES", 1000)
    model = nn.Linear(40, 33)
    export(model, X, tmp_path / "model.onnx")
    assert_holds(tmp_path / "model.onnx", model)


def test_a_file_object():
    file = io.BytesIO()
    export(nn.Linear(40, 40), X, file)
    onnx.checker.check_model(file.getvalue(), full_check=True)


def test_a_folder_that_does_not_exist_is_reported_before_any_work(tmp_path):
    def never_traced(x):
        raise AssertionError

    with pytest.raises(FileNotFoundError, match="does not exist"):
        export(never_traced, X, tmp_path / "missing" / "model.onnx")


def test_a_refusal_leaves_the_earlier_model(tmp_path, earlier):
    with pytest.raises(ExportError):
        export(lambda x: x.to_sparse(), X, tmp_path / "model.onnx")
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_while_writing_leaves_the_earlier_model(tmp_path, earlier, monkeypatch, error):
    def fail(self, file):
        file.write(b"half")
        raise error

    monkeypatch.setattr(storage.StoredTensor, "tofile", fail)
    with pytest.raises(type(error)):
        export(nn.Linear(40, 40), X, tmp_path / "model.onnx")
    assert contents(tmp_path) == earlier


def test_a_failure_between_the_two_files_leaves_the_earlier_model(tmp_path, earlier, monkeypatch):
    replace = os.replace

    def refuse_the_model(source, destination):
        if destination == tmp_path / "model.onnx":
            raise PermissionError(errno.EACCES, "Permission denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", refuse_the_model)
    with pytest.raises(OSError, match="Earlier files are unchanged"):
        export(nn.Linear(40, 40), X, tmp_path / "model.onnx")
    assert contents(tmp_path) == earlier


def test_ctrl_c_between_the_two_files_leaves_a_whole_model(tmp_path, earlier, monkeypatch):
    replace, model = os.replace, nn.Linear(40, 50)

    def interrupted(source, destination):
        replace(source, destination)
        if destination == tmp_path / "model.onnx.data":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", interrupted)
    previous = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            export(model, X, tmp_path / "model.onnx")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_holds(tmp_path / "model.onnx", model)
