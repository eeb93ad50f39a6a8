"""Files are written whole, or not at all."""

import concurrent.futures
import errno
import io
import os
import shutil
import signal

import onnx
import pytest
import torch
from torch import nn

from onnxscript_ops import ExportError, export, runtimes
from onnxscript_ops.exporter import serialization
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


@pytest.mark.parametrize("name", ["model.onnx", "model", "model.textproto"])
def test_one_file_holds_what_protobuf_would_write(tmp_path, name):
    model = nn.Sequential(nn.Linear(40, 1100), nn.Linear(1100, 3))
    program = export(model, X)
    weight = max(program.model.graph.initializers.values(), key=lambda x: x.const_value.nbytes)
    weight.const_value.metadata_props["note"] = weight.const_value.doc_string = "kept"
    program.save(tmp_path / name)
    assert onnx.load(tmp_path / name) == program.model_proto
    if name != "model.textproto":  # some readers do not merge a field that comes twice
        assert (tmp_path / name).stat().st_size == program.model_proto.ByteSize()


def test_large_weights_start_on_a_page(tmp_path):
    model, path = nn.Sequential(*map(nn.Linear, (40, 513, 515), (513, 515, 517))), tmp_path / "m"
    program = export(model, X)
    for _ in range(2):  # the second save replaces the first
        program.save(path, external_data=True)
        weights = onnx.load(path, load_external_data=False).graph.initializer
        places = [{entry.key: entry.value for entry in x.external_data} for x in weights]
        offsets = [int(x["offset"]) for x in places if int(x.get("length", 0)) >= 1 << 20]
        assert [offset % (1 << 16) for offset in offsets] == [0, 0]
        assert_holds(path, model)


def test_a_file_object():
    file = io.BytesIO()
    export(nn.Linear(40, 40), X, file)
    onnx.checker.check_model(file.getvalue(), full_check=True)


def test_a_program_saves_to_an_open_file_with_its_options():
    program, whole, bare = export(nn.Linear(40, 40), X), io.BytesIO(), io.BytesIO()
    program.save(whole)
    program.save(bare, include_initializers=False)
    counts = [len(onnx.load_from_string(f.getvalue()).graph.initializer) for f in (whole, bare)]
    assert counts == [2, 0]
    program.save(open_ended := io.BytesIO(), keep_initializers_as_inputs=True)
    assert len(onnx.load_from_string(open_ended.getvalue()).graph.input) == 3
    assert (len(program.model.graph.inputs), len(program.model.graph.initializers)) == (1, 2)
    with pytest.raises(TypeError, match="needs a path"):
        program.save(io.BytesIO(), external_data=True)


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


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_file_that_cannot_be_replaced_leaves_the_earlier_model(
    tmp_path, earlier, monkeypatch, name
):
    replace = os.replace

    def refuse(source, destination):
        if destination == tmp_path / name:
            raise PermissionError(errno.EACCES, "Permission denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", refuse)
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
    # A background job ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            export(model, X, tmp_path / "model.onnx")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_holds(tmp_path / "model.onnx", model)


@pytest.fixture(scope="module")
def two():
    """Models whose weights fit each other's graphs, each with its program."""
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(40, 40), last()) for last in (nn.ReLU, nn.Tanh)]
    return [(model, export(model, X)) for model in models]


@pytest.fixture(params=["small", "too large for one file"])
def any_size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(serialization, "MOST_BYTES_IN_ONE_FILE", 0)
    return request.param


def which(path, two):
    (actual,) = runtimes.resolve().load(path).run({"input": X})
    (number,) = [
        n for n, (model, _) in enumerate(two) if torch.allclose(actual, model(X), atol=1e-5)
    ]
    return number


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
@pytest.mark.parametrize("name", ["real/model.onnx", "link.onnx"])
def test_a_kill_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch, two, any_size, name):
    folder, states = tmp_path / "live", []
    (folder / "real").mkdir(parents=True)
    (folder / "link.onnx").symlink_to("real/model.onnx")
    two[0][1].save(folder / name, external_data=True)
    finished = {path.relative_to(folder) for path in folder.rglob("*")}

    def and_photograph(step):
        def run(*args, **kwargs):
            step(*args, **kwargs)
            states.append(shutil.copytree(folder, tmp_path / str(len(states)), symlinks=True))

        return run

    with monkeypatch.context() as patch:
        for step in ("replace", "unlink"):
            patch.setattr(os, step, and_photograph(getattr(os, step)))
        two[1][1].save(folder / name, external_data=True)
    assert which(states[-1] / name, two) == 1
    for state in states:
        assert which(state / name, two) == which(state / "real/model.onnx", two)
        onnx.load(state / "real/model.onnx")
        two[0][1].save(state / name, external_data=True)
        assert which(state / name, two) == 0
        assert {path.relative_to(state) for path in state.rglob("*")} == finished


def test_two_savers_at_once_leave_one_model(tmp_path, two):
    path = tmp_path / "model.onnx"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            list(pool.map(lambda pair: pair[1].save(path, external_data=True), two))
            which(path, two)
            assert set(contents(tmp_path)) == {"model.onnx", "model.onnx.data"}


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
@pytest.mark.parametrize("target", ["v1.onnx", "real/v1.onnx"])
def test_a_link_stays_one_and_loads_by_both_paths(tmp_path, two, any_size, target):
    (tmp_path / "real").mkdir()
    (link := tmp_path / "latest.onnx").symlink_to(target)
    two[1][1].save(link, external_data=True)
    assert link.is_symlink() and which(link, two) == which(tmp_path / target, two) == 1
    if any_size == "small":
        onnx.load(link)


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_a_private_model_stays_private_with_its_new_weights(tmp_path, two):
    (path := tmp_path / "model.onnx").touch(mode=0o600)
    for _, program in two:
        program.save(path, external_data=True)
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 2
