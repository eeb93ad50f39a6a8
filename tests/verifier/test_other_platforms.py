"""Runtimes that need an environment of their own. The nox sessions install them."""

import os
import pathlib
import subprocess

import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from onnxscript_ops import runtimes
from onnxscript_ops.verifier import InputError, compare, verify
from tests.verifier.support import (
    Deep,
    Function,
    NormAtLargeMean,
    chain,
    float16_square,
    op_types,
    parse,
    pool_with_divisor,
    sample,
    stock,
)


def installed(name, variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to where it is installed, or run the nox session")
    return runtimes.resolve(f"{name}@{os.environ[variable]}")


@pytest.fixture(scope="module")
def old():
    with installed("onnxruntime", "ONNXSCRIPT_OPS_ORT_1_20") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def openvino():
    with installed("onnxruntime:OpenVINO", "ONNXSCRIPT_OPS_OPENVINO") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def native_openvino():
    with installed("openvino", "ONNXSCRIPT_OPS_NATIVE_OPENVINO") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def web():
    with installed("web", "ONNXSCRIPT_OPS_WEB") as runtime:
        yield runtime


@pytest.mark.parametrize("against_pytorch", [True, False])
def test_layer_norm_at_a_large_mean_is_the_old_kernels_fault(old, local, against_pytorch):
    program = stock(Deep(NormAtLargeMean()))
    if against_pytorch:
        report = verify(program, runtime=old)
    else:
        report = compare(program.model_proto, [sample()], runtime=old, against=local)
    (culprit,) = report.culprits
    assert len(program.model.graph) >= 100
    assert (op_types(culprit), culprit.blame) == (["LayerNormalization"], "kernel")
    assert culprit.module == "middle.norm"
    assert 'target="onnxruntime-1.20"' in culprit.advice


@pytest.mark.parametrize("shape", [[4], [4, 4]])
def test_rms_norm_of_rows_whose_squares_overflow_on_the_old_runtime(old, shape):
    model, x = Function(lambda x: F.rms_norm(x, shape)), 1e30 * torch.randn(64, 4, 4)
    program = onnxscript_ops.export(model, (x,), target="onnxruntime-1.20")
    assert verify(program, runtime=old).ok


@pytest.mark.parametrize("opset", [14, 20])
def test_the_advised_target_mends_layer_norm(old, opset):
    model, options = Deep(NormAtLargeMean(), depth=2), {"target": "onnxruntime-1.20"}
    program = onnxscript_ops.export(model, (sample(),), opset_version=opset, **options)
    assert verify(program, runtime=old, thorough=True).ok


def test_an_opset_that_is_too_new_is_no_nodes_fault(old, local):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=23)
    with pytest.raises(InputError, match="opset 23"):
        compare(model, runtime=old, against=local)


def test_the_root_of_infinity_on_the_old_runtime(old):
    x = torch.tensor([torch.inf, 4.0, -1.0, torch.nan] * 8)
    program = onnxscript_ops.export(torch.sqrt, (x,), input_names=["x"], target="onnxruntime-1.20")
    (y,) = old.load(program.model_proto).run({"x": x})
    torch.testing.assert_close(y, x.sqrt(), equal_nan=True)


def test_openvino_drops_float16_rounding(openvino):
    (culprit,) = verify(stock(Deep(float16_square, depth=6)), runtime=openvino).culprits
    assert culprit.blame != "translation" and culprit.module == "middle"
    assert len(culprit.nodes) <= 5 and 'target="openvino"' in culprit.advice


def test_the_advised_target_rounds_exactly_on_openvino(openvino):
    """Every tie, its neighbours, the subnormal numbers and the overflow."""
    bits = torch.arange(-(2**31), 2**31, 2**12)
    x = torch.cat([(bits + offset).int().view(torch.float32) for offset in (0, 1, 4095)])
    model = Function(lambda x: -(-x).half().float())
    proto = onnxscript_ops.export(model, (x,), target="openvino").model_proto
    (y,) = openvino.load(proto).run({"x": x})
    torch.testing.assert_close(y, model(x), rtol=0, atol=0, equal_nan=True)
    assert "OpenVINO" in openvino.placement(proto, {"x": x}).values()


def test_an_unused_input_upsets_openvino(openvino):
    model = parse("g (float[8] unused, float[8] x) => (float[8] y) { y = Neg(x) }")
    (culprit,) = compare(model, runtime=openvino, against="onnxruntime").culprits
    assert culprit.blame == "kernel" and culprit.advice.endswith("nothing reads: unused.")


def test_nodes_that_openvino_hands_back_are_reported(openvino):
    model = parse("""g (float[4, 3, 3] x) => (float[4] y) {
        a = Tanh(x) b = Relu(a) c = Det(b) d = Tanh(c) y = Relu(d) }""")
    report = compare(model, runtime=openvino, against="onnxruntime")
    assert report.ok and any("Det" in node for node in report.handed_back)
    assert "back to the CPU" in str(report)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "bool", "int64"])
def test_openvino_itself_takes_each_type_and_an_unused_input(native_openvino, name):
    model = parse(f"g (float u, {name}[N] x) => ({name}[M] y) {{ y = Concat<axis = 0>(x, x) }}")
    x = torch.arange(3).to(getattr(torch, name))
    (y,) = native_openvino.load(model).run({"u": torch.ones(()), "x": x})
    torch.testing.assert_close(y, x.repeat(2), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (lambda x: torch.div(x.long().sum(-1) - 1, 2, rounding_mode="trunc"), "onnxruntime"),
        (lambda x: x.long().sum(-1) // -3, "onnxruntime"),
        (lambda x: F.avg_pool2d(x.long(), 2), "onnxruntime"),
        (lambda x: F.interpolate(x, (3, 5), mode="bilinear", antialias=True), "openvino"),
        (lambda x: F.grid_sample(x[None], x[None, ..., :3] / 9, align_corners=True), "openvino"),
        (lambda x: torch.corrcoef(x[0, 0, :2] * 0), "openvino"),
    ],
)
def test_what_openvino_itself_would_get_wrong(native_openvino, model, target):
    x = 9 * torch.randn(1, 2, 8, 12, generator=torch.Generator().manual_seed(0))
    program = onnxscript_ops.export(model, (x,), input_names=["x"], target=target)
    (y,) = native_openvino.load(program.model_proto).run({"x": x})
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_openvino_itself_is_right_again_after_an_error(native_openvino):
    model = parse("""g (float[N] x, int64[1] i) => (float[N] y) {
        zero = Constant<value = float[1] {0}>() z = GatherElements(zero, i) y = Sub(x, z) }""")
    session = native_openvino.load(model, threads=1)
    for size in (4, 5, 4):
        assert session.run({"x": torch.ones(size), "i": torch.tensor([0])})[0].shape == (size,)
        with pytest.raises(runtimes.RunError):
            session.run({"x": torch.ones(size + 2), "i": torch.tensor([1])})


def test_openvino_itself_is_blamed_for_float64_with_a_reproducer(native_openvino, tmp_path):
    assert verify(stock(Deep(torch.sin, depth=2)), runtime=native_openvino).ok
    program = onnxscript_ops.export(lambda x: (x * 1000).sin(), sample().double())
    report = verify(program, runtime=native_openvino)
    assert {culprit.blame for culprit in report.culprits} == {"kernel"}
    script = report.save_reproducer(tmp_path / "bug") / "run.py"
    python = pathlib.Path(os.environ["ONNXSCRIPT_OPS_NATIVE_OPENVINO"], "bin", "python")
    done = subprocess.run([python, script], capture_output=True, text=True)
    assert done.returncode == 1 and "elements differ" in done.stdout


def test_web_agrees_on_a_sound_model(web, local):
    assert compare(chain("Tanh", "Exp", "Softmax"), runtime=web, against=local).ok


def test_web_names_what_it_cannot_load(web):
    model = parse("g (bfloat16[2] x) => (float[2] y) { a = Cast<to = 1>(x) y = Neg(a) }")
    report = compare(model, [torch.ones(2).bfloat16()], runtime=web, against="onnxruntime")
    assert [(op_types(c), c.error.symptom) for c in report.culprits] == [(["Cast"], "load")]


def test_the_reproducer_for_web_runs_under_node(web, tmp_path):
    report = verify(stock(Deep(pool_with_divisor, depth=2)), runtime=web)
    script = report.save_reproducer(tmp_path / "bug") / "run.mjs"
    folder = os.environ["ONNXSCRIPT_OPS_WEB"]
    done = subprocess.run(["node", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and "elements differ" in done.stdout
