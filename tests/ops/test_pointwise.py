"""Elementwise operators on what OpInfo's samples lack: whole ranges, zeros' signs, graph shapes."""

import math
import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import evaluate, runtimes
from tests.support import EXACT, check, export, op_types, run

aten = torch.ops.aten
INF, NAN = math.inf, math.nan
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def every(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=str)


def pairs(values):
    return [column.contiguous() for column in torch.cartesian_prod(values, values).unbind(1)]


def whole_range(dtype):
    info, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    drawn = torch.randint(info.min, info.max, (12,), generator=generator)
    chosen = [info.min, info.min + 1, info.max, info.max - 1, *range(-3, 9), 15, 31, 62, 63, 64]
    return torch.cat([drawn, drawn >> (info.bits // 2), torch.tensor(chosen)]).to(dtype)


def landmarks(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 7, 1024, info.max, INF]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), NAN], dtype=dtype)


def check_signs(model, *args, **options):
    program = check(model, *args, **options)
    for index, (actual, expected) in enumerate(zip(run(program, *args), model(*args), strict=True)):
        zero = expected == 0
        assert torch.equal(actual[zero].signbit(), expected[zero].signbit()), f"output {index}"


@every(INTEGERS)
@pytest.mark.parametrize("opset", [14, 20])
def test_bits_over_the_whole_range(dtype, opset):
    def model(a, b):
        return a & b, a | b, a ^ b, ~a, a & 7, a << b, a >> b, a << 3, a >> 3, a >> 63, 1 << b

    check(model, *pairs(whole_range(dtype)), opset_version=opset)


@every(INTEGERS)
def test_integer_arithmetic_over_the_whole_range(dtype):
    def model(a, b):
        return a * b, a - b, a**b, a**5, 3**b, a // 7, a.abs(), -a, a.relu(), a.clamp(min=b)

    check(model, *pairs(whole_range(dtype)))


@every(INTEGERS)
def test_integer_division_over_the_whole_range(dtype):
    a, b = pairs(whole_range(dtype))
    usable = (b != 0) & (a != torch.iinfo(dtype).min) & (b != torch.iinfo(dtype).min)

    def model(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a.gcd(b), a.lcm(b)

    check(model, a[usable], b[usable])


@every([torch.int32, torch.int64])
def test_the_most_negative_integer_over_minus_one_wraps(dtype):
    a, b = torch.tensor([torch.iinfo(dtype).min], dtype=dtype), torch.tensor([-1], dtype=dtype)
    program = export(lambda a, b: (a // b, a.fmod(b), a // -1), a, b)
    names = [value.name for value in program.model.graph.inputs]
    with runtimes.resolve(isolate=True) as isolated:  # a bare Div would kill the process
        results = isolated.load(program.model_proto).run(dict(zip(names, (a, b))))
    assert [result.item() for result in results] == [a.item(), 0, a.item()]


@every(FLOATS)
def test_exact_operations_on_floats(dtype):
    def model(a, b):
        chosen = a.where(a < b, b), a.where(a < b, 3.0), torch.where(a < b, -0.0, b)
        return a.nextafter(b), a.copysign(b), *a.frexp(), a.trunc(), a.signbit(), *chosen

    check_signs(model, *pairs(landmarks(dtype)), **EXACT)


@every([torch.float32, torch.float64])
def test_signs_of_zero(dtype):
    def model(a, b):
        odd = a.log1p(), a.expm1(), a.atan(), a.asin(), a.sinh(), a.asinh(), a.atanh(), a.erf()
        return *odd, a.sin(), a.tan(), a.atan2(b), a.hypot(b), a // b, a.logaddexp(b)

    values = landmarks(dtype)
    check_signs(
        model,
        *pairs(
            values[
                (values == 0) | ~(values.abs() < 0.01) & (values.abs() != torch.finfo(dtype).max)
            ]
        ),
    )


@every([torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh log1p expm1 log2 log10 sigmoid".split(),
)
def test_elementary_functions_have_small_relative_errors(name, dtype):
    info = torch.finfo(dtype)
    sizes = np.concatenate(
        [
            np.geomspace(info.tiny * 1e3, info.max / 2, 500),
            np.linspace(0, 40, 2001),
            np.arange(30) * math.pi / 2,
            1 + np.geomspace(info.eps, 1, 50),
            1 - np.geomspace(info.eps, 1, 50),
            [88.9, 710.2],
        ]
    )
    x = torch.tensor(np.concatenate([sizes, -sizes])).to(dtype)
    with np.errstate(all="ignore"):
        wide = x.numpy().astype(np.longdouble)
        exact = 1 / (1 + np.exp(-wide)) if name == "sigmoid" else getattr(np, name)(wide)
        expected = torch.tensor(exact.astype(np.float64)).to(dtype)
    actual = evaluate(getattr(aten, name).default, x)
    torch.testing.assert_close(actual, expected, rtol=8 * info.eps, atol=info.tiny, equal_nan=True)


@every([torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    twos, tens = torch.arange(-149, 128), torch.arange(-30, 31)
    powers = [
        torch.tensor([base ** int(n) for n in ns], dtype=dtype)
        for base, ns in ((2.0, twos), (10.0, tens))
    ]
    assert torch.equal(evaluate(aten.log2.default, powers[0]), twos.to(dtype))
    assert torch.equal(evaluate(aten.log10.default, powers[1]), tens.to(dtype))


@every([torch.float32, torch.float64])
def test_no_overflow_on_the_way(dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([info.max / 2, info.tiny, 3, info.tiny * info.eps * 4], dtype=dtype)
    span = math.frexp(info.max)[1] + 20
    n = torch.tensor([-span, span, 10**6, span], dtype=torch.int32)

    def model(x, n):
        z = torch.complex(x, x)
        return x.hypot(x), z.sqrt(), z.log(), torch.ldexp(x, n)

    check(model, x, n, rtol=4 * info.eps, atol=0)


def test_floor_division_is_pythons():
    a, b = torch.tensor([1.0, 1, -1, 6, 5]), torch.tensor([0.1, -INF, INF, 0.2, 0])
    check(lambda a, b: (a // b, a % b), a.double(), b.double(), **EXACT)


@every([torch.float16, torch.bfloat16])
def test_numbers_beside_halves_are_rounded_where_pytorch_rounds_them(dtype):
    def model(x):
        return x + 0.1001, 0.1001 - x, x * 0.1001, x / 1e5, x > 0.1, (-x) ** 2.0001

    check(model, torch.linspace(-3, 3, 601).to(dtype), **EXACT)


def test_clamp_keeps_infinity_and_nan():
    def model(x):
        return x.clamp(min=0), x.clamp(max=0), x.clamp(2, 1), x.clamp(NAN, 1), x.clamp(-INF, INF)

    check(model, landmarks(torch.float32), **EXACT)


def test_sizes_serve_as_scalars():
    def model(x):
        n = x.shape[0]
        with_floats = F.leaky_relu(x, 1 / n), x.lerp(x * 2, 1 / n), x.clamp(max=n), x**n
        return *with_floats, x.add(x, alpha=n), x / n, x > n, x.long() ** n, x.long() << n

    feeds = [(torch.linspace(-3, 4, n),) for n in (4, 1, 7)]
    check(model, *feeds[0], dynamic=True, replay=feeds[1:])


@every([torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_round_trip_through_float8(dtype):
    check(lambda x: x.to(dtype).float(), landmarks(torch.float32), **EXACT)


@pytest.mark.parametrize("name", "sqrt log log1p asin acos atan asinh acosh atanh".split())
def test_branch_cuts(name):
    z = torch.complex(*pairs(torch.tensor([-3, -0.25, -0.0, 0.0, 1e-9, 2], dtype=torch.float64)))
    expected = torch.tensor(getattr(np, name)(z.numpy()))
    actual = evaluate(getattr(aten, name).default, z)
    torch.testing.assert_close(actual, expected, rtol=1e-14, atol=1e-15)


def test_squared_modulus_takes_no_root():
    z = torch.randn(5, dtype=torch.complex64)
    program = check(lambda z: (z.abs() ** 2, z.abs().square()), z)
    assert not {"Sqrt", "Pow", "Where"} & set(op_types(program))


def test_simple_powers_avoid_pow():
    program = check(lambda x: (x**0.5, x**-0.5, x**-1, x**-2, x**4), landmarks(torch.float32))
    assert "Pow" not in op_types(program)


def test_halves_need_no_casts_where_there_are_kernels():
    x = torch.ones(3, dtype=torch.bfloat16)
    assert "Cast" not in op_types(export(lambda a, b: (a + b) * a / b - a, x, x + 1, target="onnx"))


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize(
    ("model", "opset", "kernel"),
    [
        (lambda x, w: F.gelu(x), 17, "Gelu"),
        (lambda x, w: F.gelu(x, approximate="tanh"), 17, "FastGelu"),
        (lambda x, w: F.silu(x), 20, "QuickGelu"),
        (lambda x, w: x * torch.sigmoid(1.702 * x), 20, "QuickGelu"),
        (rms_norm, 20, "SimplifiedLayerNormalization"),
    ],
)
def test_onnx_runtime_fuses(model, opset, kernel, tmp_path):
    x, weight = torch.randn(2, 3, 8), torch.randn(8)
    # Some fusions pass over a graph's output, so one more operator follows.
    program = check(lambda x, w: model(x, w).sin(), x, weight, opset_version=opset)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    assert [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node] == [
        kernel,
        "Sin",
    ]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (torch.sigmoid, torch.tensor([-25.0])),
        (torch.sigmoid, torch.tensor([-50.0], dtype=torch.float64)),
        (torch.sin, torch.full([16], 3 * math.pi, dtype=torch.float64)),
        (torch.cos, torch.full([16], 2.5 * math.pi, dtype=torch.float64)),
        (lambda x: 1 / x.where(x == 0, x + 1), torch.tensor([-0.0, 1.0])),
    ],
)
def test_faults_of_the_bare_kernels(model, x):
    """When ONNX Runtime mends one of these, its workaround can go."""
    check(model, x, rtol=1e-6, atol=0)
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        check(model, x, rtol=1e-6, atol=0, target="onnx")


@pytest.mark.skipif("ONNXSCRIPT_OPS_ORT_1_20" not in os.environ, reason="needs ONNX Runtime 1.20")
@pytest.mark.parametrize(("target", "right"), [("onnxruntime", False), ("onnxruntime-1.20", True)])
def test_erf_of_nan_on_onnx_runtime_1_20(target, right):
    x = torch.full([8], NAN)
    program = export(torch.erf, x, target=target)
    with runtimes.resolve(f"onnxruntime@{os.environ['ONNXSCRIPT_OPS_ORT_1_20']}") as runtime:
        (y,) = runtime.load(program.model_proto).run({program.model.graph.inputs[0].name: x})
    assert y.isnan().all() == right


def test_the_bare_integer_pow_loses_digits():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]>'
        "power (int64[1] x, int64[1] n) => (int64[1] y) { y = Pow(x, n) }"
    )
    feeds = {"x": torch.tensor([3]), "n": torch.tensor([39])}
    assert runtimes.resolve().load(model).run(feeds)[0].item() != 3**39
    assert evaluate(aten.pow.Tensor_Tensor, *feeds.values()).item() == 3**39
