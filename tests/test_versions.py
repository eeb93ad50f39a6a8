"""A dependency of the wrong version gets a clear message."""

import pathlib
import sys
import tomllib
import warnings

import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from onnxscript_ops import ExportError, versions
from onnxscript_ops.exporter import probes
from tests.support import export, op_types


def test_the_ranges_are_those_that_are_declared():
    project = tomllib.loads(
        (pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    )
    ranges = {f"{name}>={low},<{high}" for name, (low, high) in versions.RANGES.items()}
    declared = set(project["project"]["dependencies"])
    assert ranges - declared == {"torch>=2.13,<2.17"}
    assert "torch>=2.13" in declared


def test_too_old_is_an_error_and_too_new_a_warning():
    with pytest.raises(ImportError, match=r'torch 2.9.1\+cpu: pip install "torch>=2.13,<2.17"'):
        versions.check("torch", "2.9.1+cpu")
    with pytest.warns(UserWarning, match="not been tried with torch 2.17.0a0"):
        versions.check("torch", "2.17.0a0")


@pytest.fixture
def untried(monkeypatch):
    """Only the cheapest probes are left: `test_patches.py` runs them all."""
    few = {name: probes.all_probes()[name] for name in ("pieces_counted", "in_onnx_export")}
    monkeypatch.setattr(probes, "all_probes", lambda: few)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    yield
    probes._change_in.cache_clear()


def test_only_releases_count_as_tried():
    assert all(map(versions.is_tried_torch, ["2.13.0+cpu", "2.16.3", "2.14.1.post1"]))
    assert not any(map(versions.is_tried_torch, ["2.17.0", "2.16.0a0+git12", "2.15.0.dev1", "3.0"]))


def test_an_untried_pytorch_that_passes_the_probes_is_used(untried):
    assert op_types(export(torch.sin, torch.ones(2))) == {"Sin": 1}


def test_an_untried_pytorch_that_lacks_a_name_is_refused(untried, monkeypatch):
    monkeypatch.delattr(torch._C, "_jit_resolve_packet")
    with pytest.raises(ExportError, match=r"2.13 to 2.16, .* 2.99.0, .*_C._jit_resolve_packet"):
        export(torch.sin, torch.ones(2))
    with pytest.raises(ExportError, match="2.13 to 2.16"):
        onnxscript_ops.translation_table()
    with pytest.raises(ExportError, match="2.13 to 2.16"):
        onnxscript_ops.evaluate(torch.ops.aten.sin.default, torch.ones(2))


def test_an_untried_pytorch_that_goes_round_a_patch_is_refused(untried, monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: False)
    monkeypatch.setattr(probes.names, "missing", list)  # which the tests above pay for
    with pytest.raises(ExportError, match="2.13 to 2.16, .* relies on `in_onnx_export`"):
        export(torch.sin, torch.ones(2))


def test_an_import_that_fails_on_an_untried_pytorch_names_those_that_work(untried):
    with (
        pytest.raises(ImportError, match="2.13 to 2.16, .*'gone'"),
        versions.blaming_untried_torch(),
    ):
        from torch._decomp import gone  # noqa: F401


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
