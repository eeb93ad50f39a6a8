"""Whatever becomes of an export, the folder's settings name one whole model."""

import itertools
import json
import os
import shutil

import pytest

from onnxscript_ops.generation import folder as saving

GRAPHS = ("encoder.onnx", "decoder.onnx")


def save(folder, version):
    with saving.replacing(folder) as drafts:
        for name in (*GRAPHS, *(f"{x}.data" for x in GRAPHS), "shared.onnx.data"):
            (drafts / name).write_text(version)
        model = {x: {"filename": x} for x in GRAPHS}
        (drafts / saving.CONFIG).write_text(json.dumps({"model": model, "version": version}))


def versions(folder):
    """Of all that the runtime would read."""
    config = json.loads((folder / saving.CONFIG).read_text())
    graphs = [folder / x["filename"] for x in config["model"].values()]
    files = [
        x.with_name(name) for x in graphs for name in (x.name, f"{x.name}.data", "shared.onnx.data")
    ]
    return {config["version"], *(x.read_text() for x in files)}


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
def test_a_failure_at_any_move_leaves_the_earlier_files(tmp_path, monkeypatch, error):
    save(tmp_path, "earlier")
    (tmp_path / "tokenizer.json").write_text("{}")
    before, replace = contents(tmp_path), os.replace
    for failing in itertools.count():
        calls = itertools.count()

        def move(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            replace(source, target)

        monkeypatch.setattr(os, "replace", move)
        try:
            save(tmp_path, "later")
        except error:
            assert contents(tmp_path) == before
        else:
            break
    assert failing > 10 and versions(tmp_path) == {"later"}
    assert contents(tmp_path).keys() == before.keys()


def test_a_kill_at_any_move_leaves_the_earlier_model_and_the_next_export_tidies_up(
    tmp_path, monkeypatch
):
    folder, replace, killed = tmp_path / "folder", os.replace, []
    save(folder, "earlier")

    def move(source, target):
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", move)
        save(folder, "later")
    assert len(killed) > 10
    for left in killed:
        assert versions(left) == {"earlier"}
        save(left, "later")
        assert contents(left) == contents(folder)


def test_a_first_export_that_fails_leaves_no_folder(tmp_path):
    with pytest.raises(OSError, match="full"), saving.replacing(tmp_path / "new") as drafts:
        (drafts / "model.onnx").write_text("half")
        raise OSError("full")
    assert not any(tmp_path.iterdir())
