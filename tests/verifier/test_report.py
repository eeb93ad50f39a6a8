"""The report as text, JSON and a page, and the reproducer."""

import html.parser
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import onnxscript_ops
from onnxscript_ops.verifier import InputError, compare, verify
from tests.verifier.support import Deep, Function, chain, parse, sample, stock, with_wrong_kernel

HOSTILE = '</title><script>alert("$x")</script>\x1b[2J'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag):
        return [name for name, _ in self.tags].count(tag)


@pytest.fixture(scope="module")
def report(local):
    model = chain("Sin", "Tanh", "Cos")
    model.graph.node[1].name = HOSTILE
    for key in ("aten_op", "module", "source"):
        model.graph.node[1].metadata_props.add(key=key, value=HOSTILE)
    return compare(model, runtime=with_wrong_kernel("Tanh", "Log"), against=local)


def run_script(folder):
    """With only numpy and the runtime to import."""
    bar = "import sys, runpy; sys.modules.update(torch=None, onnx=None, onnxscript_ops=None)"
    command = [sys.executable, "-c", f"{bar}; runpy.run_path('run.py', run_name='__main__')"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def stored(folder):
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    return np.concatenate([a.ravel() for a in (*arrays, *np.load(folder / "inputs.npz").values())])


def test_the_text_gives_the_verdict_first_and_no_control_codes(report):
    text = str(report)
    assert text.startswith("Differs: 1 fault.") and "the runtime's kernel" in text
    assert "\x1b" not in text


def test_the_json_is_strict_even_with_nan_in_the_results(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    (culprit,) = data["culprits"]
    assert (data["ok"], culprit["op"], culprit["error"]["absolute"]) == (False, HOSTILE, None)
    assert culprit["nodes"] == [{"name": HOSTILE, "op_type": "Tanh"}]


def test_the_page_stands_alone_and_keeps_names_as_text(report, tmp_path):
    report.save_html(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.count("script") == 0 and HOSTILE in page.text
    assert page.count("circle") == 3
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert links == ["#culprit-1"]


def test_a_sound_models_page_has_a_plot_too(tmp_path):
    compare(chain("Sin", "Tanh")).save_html(tmp_path / "report.html")
    assert Page(tmp_path / "report.html").count("circle") == 2


def wrong_linear(export):
    """A wrong translation of a node with weights, at rank 3 so that they are transposed."""
    model = Deep(torch.sin, depth=2)
    program = export(model, sample(2, 4, 32))
    graph = list(program.model.graph)
    next(n for n in graph if n.op_type == "Add" and n.inputs[1].is_initializer()).op_type = "Sub"
    return model, program


@pytest.mark.parametrize("export", [stock, lambda model, x: onnxscript_ops.export(model, (x,))])
def test_the_reproducer_shows_the_fault_without_the_weights(export, local, tmp_path):
    model, program = wrong_linear(export)
    folder = verify(program, runtime=local).save_reproducer(tmp_path / "bug")
    done = run_script(folder)
    assert done.returncode == 1 and "elements differ" in done.stdout
    weights = torch.cat([p.detach().flatten() for p in model.parameters()]).numpy()
    assert np.isin(stored(folder), weights).mean() < 0.01
    assert b"layers" not in (folder / "model.onnx").read_bytes()
    assert json.loads((folder / "case.json").read_text())["versions"]["torch"] == torch.__version__

    mended = onnx.load(folder / "model.onnx")
    next(node for node in mended.graph.node if node.op_type == "Sub").op_type = "Add"
    onnx.save(mended, folder / "model.onnx")
    assert run_script(folder).returncode == 0


def test_a_fault_in_the_weights_needs_them_and_says_so(local, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), Function(torch.sin)).eval()
    program = stock(model)
    bias = program.model.graph.initializers["0.bias"]
    bias.const_value = type(bias.const_value)(model[0].bias.detach() + 1, name=bias.name)
    report = verify(program, runtime=local)
    with pytest.raises(InputError, match="weights=True"):
        report.save_reproducer(tmp_path / "bug")
    assert list(tmp_path.iterdir()) == []
    folder = report.save_reproducer(tmp_path / "bug", weights=True)
    assert np.isin(model[0].weight.detach().numpy(), stored(folder)).all()


def test_the_reproducers_script_handles_bfloat16(local, tmp_path):
    model = parse("g (bfloat16[4] x) => (bfloat16[4] y) { y = Identity(x) }")
    runtime = with_wrong_kernel("Identity", "Size")
    folder = compare(model, runtime=runtime, against=local).save_reproducer(tmp_path / "bug")
    assert "output_0: agrees" in run_script(folder).stdout  # on the honest runtime


def test_a_reproducer_overwrites_nothing(report, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        report.save_reproducer(tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_a_page_overwrites_neither_the_model_nor_its_weights(local, tmp_path):
    onnxscript_ops.export(torch.nn.Linear(32, 32), sample(), tmp_path / "m.onnx")
    report = compare(tmp_path / "m.onnx", runtime=local)
    for name in ("m.onnx", "m.onnx.data"):
        with pytest.raises(InputError, match="uses that file"):
            report.save_html(tmp_path / name)
    assert compare(tmp_path / "m.onnx", runtime=local).ok
