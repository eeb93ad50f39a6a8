import sys

import onnx
import pytest
import torch

from onnxscript_ops import runtimes
from tests.verifier.support import breaking_environment, chain, parse

ENDLESS = """g (float[1] x) => (float[1] y) {
    go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c)
        w = Neg(v)
    }>
}"""
X = {"x": torch.ones(2, 8)}


@pytest.fixture(
    scope="module", params=["onnxruntime", f"onnxruntime@{sys.executable}", "reference"]
)
def runtime(request):
    with runtimes.resolve(request.param) as started:
        yield started


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("bfloat16", torch.bfloat16),
        ("float16", torch.half),
        ("bool", torch.bool),
        ("int64", torch.long),
    ],
)
def test_tensors_of_any_type_and_layout_make_the_round_trip(runtime, name, dtype):
    values = torch.arange(6.0).to(dtype)
    for shape, x in [
        ("[N]", values[::2]),
        ("[N]", values[:0]),
        ("", values[3]),
        ("[N]", values[1::9]),
    ]:
        text = f"g ({name}{shape} x) => (float{shape} y, {name}{shape} z)"
        model = parse(text + "{ y = Cast<to = 1>(x) z = Identity(x) }")
        y, z = runtime.load(model).run({"x": x})
        torch.testing.assert_close((y, z), (x.float(), x), rtol=0, atol=0)


def test_a_model_may_be_bytes_or_a_path(runtime, tmp_path):
    onnx.save(chain("Neg"), tmp_path / "m.onnx")
    for model in (chain("Neg").SerializeToString(), tmp_path / "m.onnx"):
        assert runtime.load(model).run(X)[0].eq(-1).all()


def test_load_and_run_failures_are_told_apart(runtime):
    with pytest.raises(runtimes.LoadError):
        runtime.load(chain("NoSuchOperator"))
    session = runtime.load(chain("Neg"))
    with pytest.raises(runtimes.RunError):
        session.run({})
    assert session.run(X)[0].shape == (2, 8)


def test_a_crash_costs_one_request(tmp_path):
    spec = breaking_environment(tmp_path, "Tanh", "print('last words', flush=True); os.abort()")
    with runtimes.resolve(spec) as runtime:
        earlier = runtime.load(chain("Neg"))
        with pytest.raises(runtimes.CrashError, match="Abort.*last words"):
            runtime.load(chain("Tanh")).run(X)
        assert earlier.run(X)[0].eq(-1).all()


def test_a_hang_is_stopped():
    with runtimes.resolve(isolate=True, timeout=2) as runtime:
        with pytest.raises(runtimes.HangError, match="2 s"):
            runtime.load(parse(ENDLESS)).run({"x": torch.ones(1)})
        assert runtime.load(chain("Neg")).run(X)[0].eq(-1).all()


@pytest.mark.parametrize(
    "spec, words",
    [
        ("tensorflow", "Unknown runtime"),
        ("onnxruntime:Abacus", "Abacus is not installed .* which has .*CPU"),
        ("onnxruntime:CPU,fast", "OPTION=VALUE"),
        ("onnxruntime@no/such/folder", "no Python environment"),
        ("reference:CUDA", "no providers"),
    ],
)
def test_a_runtime_that_cannot_be_had_says_why(spec, words):
    with pytest.raises(runtimes.UnavailableError, match=words):
        runtimes.resolve(spec)


def test_the_platform_is_the_workers_own():
    import onnxruntime

    platform = runtimes.resolve("onnxruntime:cpuExecutionProvider").platform
    assert (platform.runtime, platform.provider) == ("onnxruntime", "CPU")
    assert platform.version == onnxruntime.__version__
