"""Reductions, scans and order statistics, where OpInfo's small samples do not reach."""

import numpy as np
import onnx
import pytest
import torch

import onnxscript_ops
from onnxscript_ops import runtimes
from tests.support import DYNAMIC, EXACT, check, export, op_types, run

NAN, INF = torch.nan, torch.inf


def awkward(*shape, dtype=torch.float32):
    values = torch.tensor([NAN, INF, -INF, 0.0, 1.0, 1.0, -2.5, 7.0], dtype=dtype)
    return values[torch.randint(len(values), shape)]


def whole_range(*shape, dtype=torch.int64):
    return torch.randint(-(2**63), 2**63 - 1, shape).to(dtype)


def replays(make, *shapes):
    return [(make(*shape),) for shape in shapes]


def bare_kernel(op_type, x):
    """What ONNX Runtime's own kernel makes of a vector."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
    inputs = ["x", "axis"] if op_type == "CumSum" else ["x"]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, inputs, ["y"])],
        "bare",
        [onnx.helper.make_tensor_value_info("x", kind, x.shape)],
        [onnx.helper.make_tensor_value_info("y", kind, [None])],
        [onnx.numpy_helper.from_array(np.array(0), name) for name in inputs[1:]],
    )
    opsets = [onnx.helper.make_opsetid("", 20)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return runtimes.resolve().load(model).run({"x": x})[0][-1].item()


@pytest.mark.parametrize(
    ("op_type", "expected"), [("ReduceSum", 4e5), ("ReduceMean", 0.1), ("CumSum", 4e5)]
)
def test_the_float32_kernels_still_drift(op_type, expected):
    assert bare_kernel(op_type, torch.full((4_000_000,), 0.1)) != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("op_type", "other"), [("ReduceSum", 0), ("ReduceProd", 1)])
def test_the_integer_kernels_still_round(op_type, other):
    assert bare_kernel(op_type, torch.tensor([2**60 + 1, other])) != 2**60 + 1


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integer_arithmetic_is_exact_and_wraps(dtype, dynamic):
    def model(x):
        odd = x | 1  # so that the products do not wrap to 0
        sums = x.sum(), x.sum(0), x.sum((0, 2), keepdim=True, dtype=dtype), x.cumsum(1)
        return *sums, odd.prod(), odd.prod(1, dtype=dtype), odd.cumprod(2)

    def make(*shape):
        return whole_range(*shape, dtype=dtype)

    more = replays(make, (1, 1, 1), (2, 0, 3), (0, 2, 0), (2, 33, 16)) if dynamic else []
    check(model, make(3, 5, 7), dynamic=dynamic, replay=more, threads=4)


def test_integers_that_one_float64_would_confuse_keep_their_order():
    def model(x):
        return *x.max(1), *x.min(0), *x.sort(stable=True), *x.cummax(1), x.median(), x.unique()

    check(model, 2**62 + torch.randint(40, (9, 50)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_long_float_sums_do_not_drift(dynamic):
    def model(x):
        return x.sum(), x.mean(), x.sum(0), x.mean(0), x.cumsum(0)[-1], x.norm(), x.var(0)

    x = torch.full((300_000, 4), 0.1)
    x[0] = 0.3
    actual = run(export(model, x, dynamic=dynamic), x, threads=4)
    expected = [y.float() for y in model(x.double())]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_a_mean_over_a_static_last_axis_is_one_node():
    program = check(lambda x: x.mean(-1, True), torch.randn(2, 8192), dynamic=[{0: DYNAMIC}])
    assert op_types(program) == {"ReduceMean": 1}


def test_the_standard_target_sums_as_it_is_asked_to():
    program = export(torch.sum, torch.randn(3, 4), dynamic=True, target="onnx")
    assert op_types(program) == {"ReduceSum": 1}


def test_the_deviation_survives_large_values_and_a_large_mean():
    x = torch.stack([1e30 * torch.randn(64), 1e6 + torch.randn(64), torch.full((64,), 0.1)])
    check(lambda x: x.std(1), x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_nan_and_infinities_take_their_places(dtype):
    def model(x):
        extremes = x.amax(0), *x.min(1), x.argmax(1), *x.cummax(1), *x.cummin(0)
        orders = *x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)
        return *extremes, *orders, x.topk(1).values, *x.median(1), x.nanmedian(1).values

    def make(*shape):
        return awkward(*shape, dtype=dtype)

    more = [*replays(make, (1, 1), (3, 40), (40, 2)), (make(5, 9).nan_to_num(0.0),)]
    check(model, make(20, 5), dynamic=True, replay=more, **EXACT)


@pytest.mark.parametrize("opset", [14, 20, 26])
def test_scans_serve_every_length(opset):
    def model(x):
        return x.cumsum(1), x.cumprod(1), *x.cummax(1), x.logcumsumexp(1)

    more = replays(torch.randn, (2, 0), (0, 3), (1, 1), (2, 2), (3, 64), (2, 65), (2, 1000))
    program = check(model, torch.randn(2, 5), dynamic=True, replay=more, opset_version=opset)
    assert ("CumProd" in op_types(program)) == (opset >= 26)


def test_a_zero_is_not_lost_to_factors_that_overflow_after_it():
    x = torch.full((2, 2000), 10.0)
    x[0, 0], x[1, 3] = 0.0, -0.0
    check(lambda x: x.cumprod(1), x, **EXACT)


def test_a_zero_keeps_its_sign_and_meets_infinity_in_a_running_product():
    x = torch.tensor([[2, 0, -3, -1, torch.inf, 2], [-0.0, -2, 5, torch.nan, 1, 0]])
    check(lambda x: (x.cumprod(1), 1 / x.cumprod(1)), x, **EXACT)


def test_reductions_of_an_axis_that_turns_out_empty():
    def model(x):
        truths = (x > 0).any(1), (x > 0).all(1), x.count_nonzero(1)
        return *truths, x.sum(1), x.mean(1), x.prod(1), x.var(1), x.logsumexp(1), x.norm(dim=1)

    more = replays(torch.randn, (2, 0), (0, 3), (1, 1))
    check(model, torch.randn(2, 5), dynamic=True, replay=more)
    check(lambda x: (x.median(), x.nanmedian()), torch.randn(2, 5), dynamic=True, replay=more)


def test_order_statistics_of_a_batch_that_turns_out_empty():
    def model(x):
        return *x.max(1), *x.sort(stable=True), *x.topk(2), *x.median(1), *x.kthvalue(2)

    check(model, torch.randn(2, 5), dynamic=[{0: DYNAMIC}], replay=replays(torch.randn, (0, 5)))


def test_mode_and_quantiles_serve_every_length():
    def model(x):
        q = torch.tensor([0.0, 0.3, 0.5, 1.0])
        kinds = ("linear", "lower", "higher", "midpoint", "nearest")
        holed = x.where(x != 2, NAN)
        found = [f(q, 1, interpolation=k) for k in kinds for f in (x.quantile, holed.nanquantile)]
        return *found, holed.quantile(0.5, 1), x.mode(1).values

    def make(*shape):
        return torch.randint(5, shape).float()

    check(model, make(6, 5), dynamic=True, replay=replays(make, (9, 1), (9, 2), (3, 70)))


def test_topk_takes_a_dynamic_count():
    more = replays(torch.randn, (3, 2), (1, 21))
    check(lambda x: x.topk(x.shape[1] // 2), torch.randn(2, 8), dynamic=True, replay=more)


def test_no_guard_is_spent_on_what_cannot_be_nan():
    program = check(lambda x: (x.float().argmax(1), x.float().sort().values), whole_range(3, 4))
    assert not {"IsNaN", "Equal", "If"} & set(op_types(program))


def test_searches_serve_every_length():
    def model(knots, x):
        found = torch.bucketize(x, knots), torch.searchsorted(knots, x, right=True, out_int32=True)
        return *found, torch.isin(x, knots)

    more = [(awkward(n).sort().values, awkward(m, 3)) for n, m in [(0, 2), (1, 9), (70, 9), (4, 0)]]
    check(model, awkward(6).sort().values, awkward(9, 3), dynamic=True, replay=more)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 100, 5000])
def test_searches_in_a_sequence_of_static_length(length):
    def model(knots, x):
        return torch.searchsorted(knots, x), torch.bucketize(x, knots[0], right=True)

    knots = torch.randint(-50, 50, (2, length)).float().sort().values
    x = torch.cat([torch.randint(-60, 60, (2, 99)), awkward(2, 20)], 1)
    check(model, knots, x, replay=[(awkward(2, length).sort().values, x)])


def test_unique_keeps_each_nan_and_serves_any_data():
    def model(x):
        runs = torch.unique_consecutive(x, return_inverse=True, return_counts=True, dim=-1)
        values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        return *runs, values, values[inverse], counts

    check(model, awkward(12), dynamic=True, replay=replays(awkward, (0,), (1,), (200,)))


def test_unique_rows_are_in_dictionary_order():
    def make(*shape):
        return torch.randint(3, shape)

    def model(x):
        return x.unique(dim=0, return_inverse=True, return_counts=True)

    check(model, make(20, 3), dynamic=True, replay=replays(make, (1, 1), (90, 4)))


def test_a_program_captured_with_the_wrong_shape_is_refused():
    class Runs(torch.nn.Module):
        def forward(self, x):
            return torch.unique_consecutive(x, dim=-1)

    program = torch.export.export(Runs(), (torch.ones(4),))
    with pytest.raises(torch.onnx.OnnxExporterError, match="pass dim=0"):
        onnxscript_ops.export(program, verbose=False)


@pytest.mark.parametrize("opset", [14, 20])
def test_histograms_count_every_element_on_several_threads(opset):
    def model(x, labels):
        histograms = x.histc(7), x.histc(10, -1, 1), torch.histogram(x, 8, range=(-2.0, 2.0)).hist
        return *histograms, labels.bincount(), labels.bincount(x.double(), minlength=9)

    x, labels = torch.randn(30_000), torch.randint(5, (30_000,))
    check(model, x, labels, threads=4, opset_version=opset)


def test_histograms_of_one_value_and_of_none():
    more = [(torch.full((3,), 2.0), torch.zeros(1).long()), (torch.ones(0), torch.ones(0).long())]
    arguments = torch.randn(9), torch.randint(5, (7,))
    check(lambda x, n: (x.histc(4), n.bincount()), *arguments, dynamic=True, replay=more)


def test_covariances_are_captured_and_serve_any_number_of_observations():
    def model(x, counts, weights):
        return (
            x.cov(),
            x[0].cov(correction=0),
            x.cov(fweights=counts, aweights=weights),
            x.corrcoef(),
        )

    def make(n):
        return torch.randn(3, n), torch.randint(1, 4, (n,)), torch.rand(n)

    dynamic = [{1: DYNAMIC}, {0: DYNAMIC}, {0: DYNAMIC}]
    check(model, *make(6), dynamic=dynamic, replay=[make(40)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
def test_extremes_for_cuda_are_exact_at_the_ends_of_the_range(dtype):
    def model(x):
        return x.amax(1), x.amin(1, keepdim=True), x.amax(), *x.sort(stable=True), x.topk(2)[0]

    floats = dtype.is_floating_point
    low, high = (-torch.inf, torch.inf) if floats else (-(2**63), 2**63 - 1)
    rows = [[low] * 3, [high] * 3, [high - 2, high - 1, 3], [low + 2, low + 1, -1], [-5, 7, -6]]
    x = torch.tensor(rows, dtype=dtype)
    check(model, x, target="onnxruntime-cuda", dynamic=True, replay=[(x.T,)], rtol=0, atol=0)


@pytest.mark.parametrize("length", [65, 130, 263])
def test_a_long_static_scan(length):
    def model(x):
        return x.cummax(1), x.cummin(-2), (1 + x / 9).cumprod(1), x.logcumsumexp(1)

    check(model, torch.randn(2, length, 3).round(decimals=1))


@pytest.mark.filterwarnings("ignore:The graph stops")
def test_the_covariance_of_one_variable_is_a_number_though_its_axis_is_dynamic():
    more = replays(torch.randn, (1, 9))
    check(lambda x: (x.cov(), x.corrcoef()), torch.randn(1, 5), dynamic=True, replay=more)
