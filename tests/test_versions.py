"""A dependency of the wrong version gets a clear message."""

import pathlib
import sys
import tomllib
import warnings

import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import versions
from tests.support import export, op_types


def test_the_ranges_are_those_that_are_declared():
    project = tomllib.loads(
        (pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    )
    ranges = {f"{name}>={low},<{high}" for name, (low, high) in versions.RANGES.items()}
    assert ranges <= set(project["project"]["dependencies"])


def test_too_old_is_an_error_and_too_new_a_warning():
    with pytest.raises(ImportError, match=r'torch 2.9.1\+cpu: pip install "torch>=2.13,<2.15"'):
        versions.check("torch", "2.9.1+cpu")
    with pytest.warns(UserWarning, match="not been tried with torch 2.15.0a0"):
        versions.check("torch", "2.15.0a0")


def install(folder, name, owns):
    record = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (record / "RECORD").write_text(f"{owns}/__init__.py,,\n")


def test_builds_that_overwrote_each_other_are_named_with_the_cure(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").write_text("InferenceSession = object\n")
    install(tmp_path, "onnxruntime-openvino", "onnxruntime")
    install(tmp_path, "onnxruntime-genai", "onnxruntime_genai")
    install(tmp_path, "onnxscript", "onnxscript/rewriter/onnxruntime")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    with warnings.catch_warnings(action="error"):
        module = versions.import_onnxruntime()
    install(tmp_path, "onnxruntime", "onnxruntime")
    cure = "pip uninstall -y onnxruntime onnxruntime-openvino && pip install onnxruntime-openvino"
    with pytest.warns(UserWarning, match=cure):
        versions.import_onnxruntime()
    del module.InferenceSession
    with pytest.raises(ImportError, match=cure):
        versions.import_onnxruntime()


def test_the_graph_is_written_without_the_installed_runtime(monkeypatch):
    monkeypatch.delattr("onnxruntime.InferenceSession")
    program = export(lambda x: F.interpolate(x, (5, 7), mode="bicubic"), torch.ones(1, 1, 3, 3))
    assert "Floor" not in op_types(program)  # the taps were computed all the same
