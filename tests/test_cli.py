import json
import pathlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from onnxscript_ops.cli import main
from tests.verifier.support import BATCH, Deep, Function, chain, pool_with_divisor, sample, stock


@torch.library.custom_op("test_cli::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    model = Deep(pool_with_divisor, depth=2)
    for name, module in [("model", model), ("mystery", Function(mystery))]:
        program = torch.export.export(module, (sample(),), dynamic_shapes=BATCH)
        torch.export.save(program, folder / f"{name}.pt2")
    stock(model, dynamic_shapes=BATCH).save(folder / "stock.onnx", external_data=True)
    onnx.save(chain("Sin", "Tanh"), folder / "chain.onnx")
    for name in ("model.pt2", "stock.onnx"):
        (folder / f"cut-{name}").write_bytes((folder / name).read_bytes()[:-200])
    for name, kept in [("orphan", None), ("short", 100)]:
        (folder / name).mkdir()
        (folder / name / "stock.onnx").write_bytes((folder / "stock.onnx").read_bytes())
        if kept:
            (folder / name / "stock.onnx.data").write_bytes(bytes(kept))
    (folder / "empty.onnx").touch()
    np.savez(folder / "good.npz", x=sample(7, 32).numpy())
    np.savez(folder / "name.npz", z=sample().numpy())
    np.save(folder / "dtype.npy", sample().double().numpy())
    np.save(folder / "shape.npy", sample(4, 3).numpy())
    (folder / "cut.npz").write_bytes((folder / "good.npz").read_bytes()[:-40])
    return folder


@pytest.fixture
def run(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    return lambda line: (main(line.split()), *capfd.readouterr())


def test_export_takes_the_options_and_verify_accepts_its_file(run):
    options = "--opset 18 --input-names image --output-names scores --axis-name image:0=batch"
    assert run(f"export model.pt2 -o ours.onnx {options} --verify")[0] == 0
    model = onnx.load("ours.onnx")
    (image,), (scores,) = model.graph.input, model.graph.output
    assert (image.name, scores.name, model.opset_import[0].version) == ("image", "scores", 18)
    assert image.type.tensor_type.shape.dim[0].dim_param == "batch"
    status, out, _ = run("verify model.pt2 ours.onnx --inputs good.npz --thorough")
    assert status == 0 and out.startswith("Agrees.") and "float32[7, 32]" in out


def test_verify_exports_by_itself(run):
    assert run("verify model.pt2")[0] == 0


def test_verify_names_the_fault_in_a_stock_file_and_saves_what_is_asked(run):
    status, out, _ = run("verify model.pt2 stock.onnx --json - --html r.html --reproducer bug")
    assert status == 1
    (culprit,) = json.loads(out)["culprits"]
    assert (culprit["op"], len(culprit["nodes"])) == ("aten.avg_pool2d.default", 1)
    assert "aten.avg_pool2d.default" in pathlib.Path("r.html").read_text(encoding="utf-8")
    assert run("compare bug/model.onnx --inputs bug/inputs.npz")[0] == 0  # the runtime is right


def test_compare_with_sizes(run):
    status, *_ = run("compare chain.onnx --against reference --size N=5 --json chain.json")
    (only,) = json.loads(pathlib.Path("chain.json").read_text())["runs"]
    assert (status, only["inputs"]) == (0, "x float32[5, 8]")


def test_ops(run):
    status, out, _ = run("ops")
    assert status == 0 and "aten.glu.default" in out.splitlines()
    assert run("ops model.pt2")[0] == 0
    status, out, _ = run("ops mystery.pt2")
    assert status == 1 and "test_cli.mystery" in out


def test_a_refused_export_leaves_the_earlier_file(run):
    pathlib.Path("kept.onnx").write_text("earlier")
    status, _, err = run("export mystery.pt2 -o kept.onnx")
    assert status == 2 and "test_cli.mystery" in err
    assert pathlib.Path("kept.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    "line, words",
    [
        ("compare absent.onnx", "Cannot read absent.onnx"),
        ("compare empty.onnx", "not an ONNX model"),
        ("compare cut-stock.onnx", "truncated"),
        ("compare model.pt2", "not an ONNX model"),
        ("compare orphan/stock.onnx", "stock.onnx.data, which is missing"),
        ("compare short/stock.onnx", "stock.onnx.data, which is truncated"),
        ("compare stock.onnx --inputs name.npz", "no input 'z'"),
        ("compare stock.onnx --inputs dtype.npy", "not float64"),
        ("compare stock.onnx --inputs shape.npy", "not float32[4, 3]"),
        ("compare stock.onnx --inputs cut.npz", "truncated"),
        ("compare stock.onnx --runtime onnxruntime:Abacus", "Abacus is not installed"),
        ("compare stock.onnx --json stock.onnx", "uses that file"),
        ("compare stock.onnx --json stock.onnx.data", "uses that file"),
        ("verify model.pt2 stock.onnx --html orphan/../stock.onnx.data", "uses that file"),
        ("export stock.onnx.data -o stock.onnx", "uses that file"),
        ("compare stock.onnx --html no/such.html", "folder does not exist"),
        ("compare stock.onnx --reproducer orphan", "in the way"),
        ("compare stock.onnx --threads 0", "threads must be"),
        ("verify cut-model.pt2", "truncated"),
        ("verify good.npz", "is not a program"),
        ("verify model.pt2 --inputs shape.npy", "not float32[4, 3]"),
        ("verify model.pt2 chain.onnx", "not the same model"),
        ("export model.pt2 -o model.pt2", "uses that file"),
        ("export model.pt2 -o x.onnx --opset 3", "opset_version must be"),
        ("ops absent.pt2", "Cannot read absent.pt2"),
    ],
)
def test_what_cannot_run_gets_one_sentence(run, line, words):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err and "--traceback" not in err


@pytest.mark.slow
def test_the_module_runs_and_passes_its_status_on():
    command = [sys.executable, "-m", "onnxscript_ops", "compare", "absent.onnx"]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[1], capture_output=True)
    assert done.returncode == 2 and b"Cannot read absent.onnx" in done.stderr


def test_a_program_with_state_needs_no_state(tmp_path, monkeypatch, capsys):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(Total(), (torch.ones(3),)), "total.pt2")
    for command in ("export total.pt2 -o total.onnx --verify", "verify total.pt2"):
        assert main(command.split()) == 2
        assert "--no-state" in capsys.readouterr().err
        assert main([*command.split(), "--no-state"]) == 0
