"""The command on checkpoints. `nox -s pretrained` tries more kinds, and their consumers."""

import errno
import json
import os
import shutil

import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers

from onnxscript_ops import ExportError, export_pretrained, verify_pretrained
from onnxscript_ops.cli import main
from onnxscript_ops.pretrained import graphs
from tests.pretrained import checkpoints


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    place = tmp_path_factory.mktemp("pretrained")
    source = checkpoints.saved("sentences", place)
    assert main(["export", str(source), "-o", str(place / "new" / "out")]) == 0
    return source, place / "new" / "out"


@pytest.fixture
def copied(exported, tmp_path):
    return shutil.copytree(exported[1], tmp_path / "out")


@pytest.fixture
def other(tmp_path, exported, monkeypatch):
    """Another checkpoint, for which the exporter gives the first one's graph."""

    def write(part, precision, folder, *_):
        shutil.copytree(exported[1] / "onnx", folder / "onnx")
        return []

    monkeypatch.setattr(graphs, "write", write)
    return checkpoints.saved("sentences", tmp_path, seed=1)


@torch.no_grad()
def test_a_sentence_checkpoint_gives_its_pooled_embedding(exported):
    source, folder = exported
    texts = ["The bridge was closed on Monday.", "Why?", "A quiet town", "Rust"]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True).data
    inputs = {name: torch.tensor(x) for name, x in inputs.items()}
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    tokens, pooled = map(torch.tensor, session.run(None, {k: x.numpy() for k, x in inputs.items()}))

    assert [x.name for x in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    assert all(x.shape == ["batch_size", "sequence_length"] for x in session.get_inputs())
    expected = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state
    torch.testing.assert_close(tokens, expected)
    means = [row[mask.bool()].mean(0) for row, mask in zip(expected, inputs["attention_mask"])]
    dense = safetensors.torch.load_file(source / "2_Dense/model.safetensors")
    projected = torch.tanh(torch.stack(means) @ dense["linear.weight"].T + dense["linear.bias"])
    torch.testing.assert_close(pooled, projected / projected.norm(dim=1, keepdim=True))
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertModel"]
    assert (folder / "1_Pooling/config.json").exists()


def test_verify_prints_the_table_and_finds_another_checkpoints_graph(exported, other, capsys):
    source, folder = map(str, exported)
    assert main(["verify", source, folder]) == 0
    file, size, _, error, _ = capsys.readouterr().out.splitlines()[2].split()
    assert size == f"{(exported[1] / file).stat().st_size / 1e6:.1f}" and float(error) < 1e-5
    assert main(["verify", str(other), folder]) == 1
    assert "from other weights" in capsys.readouterr().out


def test_verify_finds_a_damaged_graph(exported, copied):
    graph = copied / "onnx/model.onnx"
    graph.write_bytes(graph.read_bytes()[:-2000])
    (copied / "tokenizer.json").unlink()
    damaged, missing = verify_pretrained(exported[0], copied).rows
    assert damaged.fault.startswith("does not load")
    assert (missing.file, missing.fault) == ("tokenizer.json", "it is missing")


def test_a_graph_that_differs_leaves_the_earlier_folder(other, copied, capsys):
    before = contents(copied)
    assert main(["export", str(other), "-o", str(copied)]) == 1
    assert "Nothing was written" in capsys.readouterr().out
    assert contents(copied) == before


def test_graphs_that_the_command_did_not_write_are_pointed_out(exported, other, copied):
    (copied / "onnx/model_q4.onnx").touch()
    checkpoints.edit(
        copied / "onnxscript_ops.json",
        tolerances={"float16": 0.01},
        files={"float16": ["onnx/model_fp16.onnx"]},  # which the user has deleted
    )
    assert "did not write onnx/model_q4.onnx" in export_pretrained(exported[0], copied).notes[-1]
    assert [row.file for row in verify_pretrained(exported[0], copied).rows] == ["onnx/model.onnx"]


def test_a_full_disk_leaves_the_earlier_folder(exported, other, copied, monkeypatch):
    (copied / "config.json").write_text("earlier")
    before, replace, failures = contents(copied), os.replace, [OSError(errno.ENOSPC, "full")]

    def failing(source, destination):
        if destination == copied / "tokenizer.json" and failures:
            raise failures.pop()
        replace(source, destination)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="full"):
        export_pretrained(exported[0], copied)
    assert contents(copied) == before


@pytest.mark.parametrize(
    "line, message",
    [
        ("export {source} -o out --task text-classification", "lacks weights"),
        ("export {source} -o out --task fill-mast", "did you mean fill-mask"),
        ("export {source} -o out --task object-detection", "has no class for object-detection"),
        ("export {source} -o out --input-names x", "--input-names is for a .pt2 file"),
        ("export model.pt2 -o out.onnx --task fill-mask", "--task is for a checkpoint"),
        ("export {source} -o out --samples absent.txt", "does not exist"),
        ("export {source} -o {source}", "holds a checkpoint"),
        ("export {source} -o {source}/config.json", "not a folder"),
        ("export {source} -o out --layout genai", "BertModel does not"),
        ("export {source} -o out --layout genai --precision int8 int4", "one precision"),
        ("export {source}/model.safetensors -o out", "name its folder"),
        ("export some/model -o out.onnx", "name a folder in place of out.onnx"),
        ("export {source} -o {source}/1_Pooling", "config.json that is no model's"),
        ("export . -o out", "has no config.json"),
        ("export ./no/such/folder -o out", "neither a folder nor a name"),
        ("verify {source} .", "`export` did not write it"),
    ],
)
def test_a_mistake_gets_one_sentence(exported, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert main([word.format(source=exported[0]) for word in line.split()]) == 2
    (sentence,) = capsys.readouterr().err.splitlines()
    assert message in sentence
    assert not list(tmp_path.iterdir())


def test_unknown_modules_after_the_transformer_are_refused(exported, tmp_path):
    source = shutil.copytree(exported[0], tmp_path / "source")
    entries = json.loads((source / "modules.json").read_text())
    entries[2]["type"] = "elsewhere.Dense"
    (source / "modules.json").write_text(json.dumps(entries))
    with pytest.raises(ExportError, match="through Pooling, elsewhere.Dense, Normalize"):
        export_pretrained(source, tmp_path / "out")
