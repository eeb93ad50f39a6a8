"""The options and the report, in `export`, `verify`, generation and the command line."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from benchmarks import generation_sweep as sweep
from onnxscript_ops import ExportError, runtimes
from onnxscript_ops.cli import main
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.goal import OfFirstOutput
from onnxscript_ops.precision.report import PrecisionReport
from tests.generation.in_the_runtime import seeing
from tests.precision.support import UNSEEN, X, around, export


def verify(program, *args, **options):
    return onnxscript_ops.verify(program, *args, runtime=runtimes.resolve(), **options)


@pytest.mark.parametrize(
    ("precision", "options", "message"),
    [
        ("bfloat16", {}, "precision must be one of"),
        (None, {"tolerance": 0.1}, "are for a precision"),
        ("int8", {"tolerance": 0}, "above 0"),
        ("int8", {"samples": X}, "must be a list"),
        ("int8", {"export_params": False}, "only for the weights that it was measured with"),
        ("int4", {"opset_version": 20}, "needs opset_version=21"),
        ("int4", {"target": "tensorrt"}, "has no int4"),
        ("float16", {"samples": [UNSEEN, X[:2]]}, r"samples\[1\] cannot be measured.*\[16, 32\]"),
        ("float16", {"tolerance": 1e-5}, "no layer can be narrowed(.|\n)*pass tolerance=0.00"),
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_written(
    precision, options, message, tmp_path
):
    with pytest.raises(ExportError, match=message):
        export(around(F.relu), precision, f=tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_model_without_weights_is_not_passed_off_as_int8():
    with pytest.raises(ExportError, match="no layer with a matrix of weights"):
        export(torch.relu, "int8")


def test_the_report_is_in_the_metadata_and_samples_take_the_examples_keywords():
    layers = around(F.relu)

    def model(x, *, shift):
        return layers(x + shift)

    samples = [UNSEEN, (UNSEEN, {"shift": X})]
    program = export(model, "int8", kwargs={"shift": UNSEEN}, samples=samples)
    report = program.precision
    assert (report.samples, report.tolerance) == (3, 0.1) and 0 < report.error < 0.05
    assert PrecisionReport.stored_in(ir.from_proto(program.model_proto)) == report
    assert str(report).startswith(f"int8: an error of {report.error:.2g} on 3 inputs, within 0.1")
    with pytest.raises(ValueError, match="load the weights before you export"):
        program.apply_weights(layers.state_dict())


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_the_checks_still_stop_a_narrow_graph(precision):
    def checked(x):
        assert x.shape[0] % 2 == 0
        assert x.shape[0] != 6
        return x.relu()

    program = export(around(checked), precision, dynamic_shapes=({0: "rows"},))
    assert program(X[:4])[0].isfinite().all()
    for rows in (5, 6):
        with pytest.raises(Exception, match="assumption"):
            program(X[:rows])


def test_state_is_measured_too_and_the_model_keeps_its_own():
    def step(m, x):
        m.total += m.a(x)
        return m.b(m.total)

    model = around(F.relu)
    model.function = step
    model.register_buffer("total", torch.zeros_like(X))
    program = export(model, "float16", samples=[UNSEEN], state=True)
    assert not model.total.any() and 0 < program.precision.error < 0.01
    for x in (X, UNSEEN, X):
        assert relative_error(program(x)[0], model(x).detach()) < 0.01


def test_verify_holds_a_graph_to_its_tolerance():
    model = around(F.relu)
    program = export(model, "int8", tolerance=0.05, dynamic_shapes=({0: "rows"},))
    report = verify(program, model=model)
    assert report.headline == "Agrees" and len(report.runs) > 1
    scale = program.model.graph.initializers["b.weight.scale"]
    scale.const_value = ir.tensor(scale.const_value.numpy() * 1.1, name=scale.name)
    (culprit,) = verify(program, model=model, other_sizes=False).culprits
    assert culprit.blame == "precision" and "for a tolerance of 0.05" in culprit.error.detail


def test_verify_sees_an_overflow_that_the_cpu_provider_hides():
    program = export(model := around(lambda x: (x * 50).relu() / 50), "float16")
    assert verify(program, model=model).ok
    assert program(3000 * X)[0].isfinite().all()
    assert "NaN, infinity" in str(verify(program, 3000 * X, model=model))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(around(F.relu), (X,)), "model.pt2")
    np.save("sample.npy", UNSEEN.numpy())
    command = "export model.pt2 -o model.onnx --samples sample.npy --precision float16 --tolerance"
    assert main([*command.split(), "1e-6"]) == 2 and not (tmp_path / "model.onnx").exists()
    assert main([*command.split(), "0.02"]) == 0
    assert "on 2 inputs, within 0.02" in capsys.readouterr().out
    assert main(["verify", "model.pt2", "model.onnx"]) == 0
    assert "relative error of 0.02" in " ".join(capsys.readouterr().out.split())


def test_generation(tmp_path):
    model = sweep.shrunk("llama")
    onnxscript_ops.export_for_generation(model, tmp_path, precision="int4", tolerance=1.0)
    proto = onnx.load(tmp_path / "model.onnx")
    kernels = [x for x in proto.graph.node if x.op_type == "MatMulNBits"]
    levels = [a.i for x in kernels for a in x.attribute if a.name == "accuracy_level"]
    assert levels == [4] * 11
    settings = json.loads((tmp_path / "genai_config.json").read_text("utf-8"))
    assert settings["search"]["past_present_share_buffer"]
    inputs = sweep.prompts(model)
    tokens, logits = sweep.generated(model, inputs)
    error = (sweep.logits_of(tmp_path, inputs, tokens) - logits).norm() / logits.norm()
    assert error < 1.25 * PrecisionReport.stored_in(ir.from_proto(proto)).error


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("llama", "float16"), ("lfm2", "int8"), ("mamba", "int8"), ("bart", "int8")],
)
@pytest.mark.slow
def test_a_narrow_folder_decodes_in_the_runtime(architecture, precision, tmp_path):
    model = sweep.shrunk(architecture)
    options = {"precision": precision, "samples": [sweep.prompts(model)], "verify": True}
    onnxscript_ops.export_for_generation(model, tmp_path, **options)
    for file in tmp_path.glob("*.onnx"):
        assert PrecisionReport.stored_in(ir.load(file)).precision == precision


def test_float16_is_refused_for_a_recurrent_state(tmp_path):
    with pytest.raises(ExportError, match="cannot be narrowed to float16"):
        onnxscript_ops.export_for_generation(sweep.shrunk("lfm2"), tmp_path, precision="float16")


@pytest.mark.slow
def test_a_tower_is_narrowed_with_its_decoder(tmp_path):
    model = seeing("llava")
    with pytest.raises(ExportError, match=r"samples\[0\] has the placeholder"):
        onnxscript_ops.export_for_generation(model, tmp_path, precision="int8", samples=[[5, 100]])
    onnxscript_ops.export_for_generation(model, tmp_path, precision="int8", verify=True)
    for file in ("vision.onnx", "model.onnx"):
        assert PrecisionReport.stored_in(ir.load(tmp_path / file)).precision == "int8"


def test_a_tolerance_may_bound_the_first_output_alone():
    layer, x = torch.nn.Linear(32, 32).requires_grad_(False), torch.randn(4, 32)

    def model(x):
        return layer(x) + 1000, layer(x)

    with pytest.raises(onnxscript_ops.ExportError, match="cannot be met"):
        onnxscript_ops.export(model, (x,), precision="int8", tolerance=1e-4)
    program = onnxscript_ops.export(model, (x,), precision="int8", tolerance=OfFirstOutput(1e-4))
    first, second = map(relative_error, program(x), model(x))
    assert first < 1e-4 < second
