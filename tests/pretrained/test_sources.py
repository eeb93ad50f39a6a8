"""Checkpoints that cannot be had, code in a repository, and the user's samples."""

import codecs
import http.server
import json
import os
import shutil
import socket
import sys
import threading

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http
from scipy.io import wavfile

from onnxscript_ops import ExportError, export_pretrained
from onnxscript_ops.pretrained import checkpoint, encoders, pooling, samples
from onnxscript_ops.pretrained.source import Source
from tests.pretrained import checkpoints


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        address = f"http://127.0.0.1:{port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)

    return point


@pytest.mark.parametrize(
    "status, code, message",
    [
        (401, "GatedRepo", "some/model is gated"),
        (401, "RepoNotFound", "check the spelling"),
        (404, "RevisionNotFound", "has no revision v2"),
        (404, "", "neither a folder nor a model on the hub"),
        (403, "", "status 403"),
    ],
)
def test_the_hubs_answer_becomes_a_sentence(hub_at, tmp_path, status, code, message):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        with pytest.raises(ExportError, match=message) as raised:
            export_pretrained("some/model", tmp_path / "out", revision="v2")
        server.shutdown()
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_no_network(hub_at, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        with pytest.raises(ExportError, match="^The hub cannot be reached"):
            export_pretrained("some/model", tmp_path / "out")


def test_without_transformers(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ExportError, match="needs the package transformers"):
        export_pretrained(tmp_path, tmp_path / "out")


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    source = checkpoints.saved("bare", tmp_path)
    code = """import os, transformers
os.environ["RAN"] = "yes"
class Own(transformers.BertModel): pass
"""
    (source / "own.py").write_text(code)
    checkpoints.edit(
        source / "config.json", architectures=["Own"], auto_map={"AutoModel": "own.Own"}
    )
    monkeypatch.setenv("RAN", "no")
    yield source
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_repositorys_code_runs_only_if_it_is_trusted(with_code, tmp_path):
    with pytest.raises(ExportError, match="--trust-remote-code"):
        export_pretrained(with_code, tmp_path / "out")
    assert os.environ["RAN"] == "no"
    loaded = checkpoint.load(Source(str(with_code), trust_remote_code=True), None)
    assert (loaded.architecture, os.environ["RAN"]) == ("Own", "yes")


def test_a_missing_package_is_named(with_code, tmp_path):
    (with_code / "own.py").write_text("import absent_library\n")
    with pytest.raises(ExportError, match="needs the package absent_library, which is not"):
        export_pretrained(with_code, tmp_path / "out", trust_remote_code=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.saved("llama", tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("generation_config.json", lambda x: codecs.BOM_UTF8 + x, "config.json starts with a byte"),
        (
            "generation_config.json",
            lambda x: x.replace(b"\n}", b",}"),
            "config.json of .* not JSON",
        ),
        ("tokenizer_config.json", lambda x: x.decode().encode("utf-16"), "starts with a byte"),
        ("config.json", lambda x: b"[" + x + b"]", "does not hold a JSON object"),
        ("config.json", lambda x: x.replace(b": 400", b": 401"), r"is \[400, 32\], and .*401"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "git lfs pull"),
    ],
)
def test_a_faulty_file_of_a_checkpoint_is_named(llama, tmp_path, name, change, message):
    path = shutil.copytree(llama, tmp_path / "source") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ExportError, match=message):
        checkpoint.load(Source(str(path.parent)), None)


def test_settings_with_windows_line_ends(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    checkpoints.edit(source / "generation_config.json", top_k=7, do_sample=True)
    for path in source.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), newline="\r\n")
    assert checkpoint.load(Source(str(source)), None).model.generation_config.top_k == 7


@pytest.mark.parametrize("labels, name", [(3, "ResNetForImageClassification"), (0, "ResNetModel")])
def test_a_checkpoint_that_names_no_class_gets_the_only_one(tmp_path, labels, name):
    config = transformers.ResNetConfig(hidden_sizes=[4], depths=[1], num_labels=labels)
    getattr(transformers, name)(config).save_pretrained(tmp_path)
    checkpoints.edit(tmp_path / "config.json", architectures=None)
    loaded = checkpoint.load(Source(str(tmp_path)), None)
    assert (loaded.architecture, loaded.missing) == (name, [])


def test_each_reference_is_the_first_call_of_a_fresh_model(tmp_path):
    source = checkpoints.saved("swin", tmp_path)
    loaded = checkpoint.load(Source(str(source)), None)
    batches = [{"pixel_values": torch.randn(1, 3, side, side)} for side in (64, 32, 64)]
    with torch.no_grad():
        calls = encoders.part(loaded, batches, 3).calls
        expected = type(loaded.model).from_pretrained(source)(**batches[2]).logits
        torch.testing.assert_close(calls[2].outputs["logits"], expected)
        torch.testing.assert_close(loaded.model(**batches[2]).logits, expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_of_texts_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.TXT").write_text("Grüße\n\n{b}\t$c\n", encoding, newline=newline)
    (tmp_path / ".DS_Store").touch()
    assert samples.read([tmp_path, "a.txt"]).texts == ["Grüße", "{b}\t$c", "a.txt"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "Grüße".encode("cp1252"), "not in UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not in UTF-8"),
        ("a.txt", b"\r\n", "has no text"),
        ("a.wav", b"RIFF", "Cannot read samples"),
        ("a.csv", b"text", "give .txt"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ExportError, match=message):
        samples.read([tmp_path / name])


@pytest.mark.parametrize("dtype, zero, scale", [("u1", 128, 128), ("i2", 0, 2**15), ("f4", 0, 1)])
def test_sound_is_scaled_mixed_and_resampled(tmp_path, dtype, zero, scale):
    wave = np.sin(np.arange(4800) / 30) / 2
    wave = np.round(wave * 128) / 128  # so that every type holds it
    wavfile.write(tmp_path / "a.wav", 48000, (zero + scale * np.c_[wave, wave]).astype(dtype))
    ((sound, rate),) = samples.read([tmp_path / "a.wav"]).sounds
    slower = samples.resampled(sound, rate, 16000)
    np.testing.assert_allclose(slower[20:-20], wave[::3][20:-20], atol=1 / 128)


@pytest.mark.parametrize(
    "mode, expected",
    [
        ("cls", [1, 4]),
        ("lasttoken", [3, 2]),
        ("max", [3, 4]),
        ("mean", [2, 3]),
        ("mean_sqrt_len_tokens", [4 / 2**0.5, 6 / 2**0.5]),
        ("weightedmean", [7 / 3, 14 / 5]),
    ],
)
def test_pooling_skips_padding_on_either_side(tmp_path, mode, expected):
    (tmp_path / "config.json").write_text(json.dumps({"pooling_mode": mode}))
    pool = pooling.Pooling(pooling.Modules(["Transformer", "Pooling"], [Source(str(tmp_path))] * 2))
    tokens, mask = torch.tensor([[1.0, 3, 9], [9, 4, 2]]), torch.tensor([[1, 1, 0], [0, 1, 1]])
    assert pool(tokens[..., None], mask)[:, 0].tolist() == pytest.approx(expected)
