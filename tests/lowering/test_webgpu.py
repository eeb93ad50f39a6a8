"""`target="webgpu"` where the provider's kernels go wrong.

The graphs run on the CPU provider, or on the runtime that ONNXSCRIPT_OPS_WEBGPU names.
"""

import os

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import runtimes
from tests.support import DYNAMIC, as_onnx, export, op_types

EDGES = torch.tensor([torch.nan, torch.inf, 0, 1e-30, 1e-6, 0.01, 0.15, 0.5, 0.999, 3, 88, 1e20])
EDGES = torch.cat([EDGES, -EDGES])
FUNCTIONS = "asin acos atan asinh acosh atanh sinh cosh tanh erf log log1p expm1 relu".split()


@pytest.fixture(scope="module")
def runtime():
    with runtimes.resolve(os.environ.get("ONNXSCRIPT_OPS_WEBGPU", "onnxruntime")) as started:
        yield started


@pytest.fixture
def check(runtime):
    torch.manual_seed(0)

    def compare(model, *args, replay=(), rtol=2e-5, atol=1e-5, **options):
        program = export(model, *args, target="webgpu", **options)
        session = runtime.load(program.model_proto)
        for feed in (args, *replay):
            actual = session.run({x.name: y for x, y in zip(program.model.graph.inputs, feed)})
            expected = as_onnx(model(*feed))
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        return program

    return compare


def test_functions_at_the_edges(check):
    def model(x):
        powers = [x**exponent for exponent in (3, 1.5, -1.5, -3)]
        bounded = [F.hardsigmoid(x), F.relu6(x), x.clamp(-1, 1)]
        return [getattr(torch, name)(x) for name in FUNCTIONS], powers, bounded

    check(model, EDGES, atol=1e-37)


def test_silu_keeps_the_digits_of_a_small_result(check):
    def model(x):
        return F.silu(x), F.silu(x[0]), torch.sigmoid(1.702 * x) * x

    # The CPU provider's own Sigmoid has an absolute error.
    exactly = {"atol": 0} if "ONNXSCRIPT_OPS_WEBGPU" in os.environ else {}
    assert op_types(check(model, torch.arange(-20.0, 4), **exactly))["Concat"] >= 2


def test_whole_powers_are_exact(check):
    check(lambda x: (x**3, 10**x, 2**x, x**x), torch.arange(8.0), rtol=0, atol=0)


def test_softmax_passes_nan_on(check):
    check(lambda x: (x.softmax(1), x.softmax(0)), torch.cartesian_prod(EDGES, EDGES)[:99:7])


def test_topk_tells_infinity_from_the_largest_number(check):
    x = torch.tensor([-torch.inf, torch.finfo().min, 1, torch.finfo().max, torch.inf])
    check(lambda x: (x.topk(5), x.topk(5, largest=False)), x, rtol=0, atol=0)


def test_normalizations_at_a_large_mean(check):
    def model(x):
        return F.layer_norm(x, [64]), F.instance_norm(x), F.group_norm(x, 2)

    check(model, torch.randn(2, 4, 64) + 1000, rtol=1e-3, atol=1e-3)


def test_float16_products_add_up_in_float32(check):
    def model(a, b):
        return a @ b.mT, F.conv1d(a[None], b[None]), F.adaptive_avg_pool2d(60 * a[None], 1)

    check(model, *torch.rand(2, 2, 2048).half(), rtol=2e-3)


def test_a_float16_batch_norm(check):
    x, parameters = torch.randn(3, 2, 4, 4).half(), torch.rand(4, 2).half()
    check(F.batch_norm, x, *parameters, rtol=2e-3)


def test_convolutions_and_pools_that_the_provider_lacks(check):
    def model(x, w):
        image, corner = x[:, :, 0], w[:, :1, 0].expand(2, 2, 2, 2)
        return (
            F.conv3d(x, w, groups=2),
            F.conv_transpose3d(x, w),
            F.conv2d(image[..., :2, :2], corner, padding="same"),
            F.conv2d(F.pad(image, (0, 1, 0, 1)), corner[..., :1, :1]),
            F.max_pool2d(image, 2, return_indices=True),
            F.interpolate(image, 2, mode="bilinear", antialias=True),
        )

    check(model, torch.randn(1, 2, 3, 4, 4), torch.randn(2, 1, 2, 2, 2))


def test_a_split_into_more_pieces_than_a_shader_has_buffers(check):
    assert "Split" not in op_types(check(lambda x: x.split(2), torch.randn(41, 2)))


@pytest.mark.parametrize("dynamic", [None, True])
def test_empty_tensors(check, dynamic):
    def model(x):
        return x.softmax(0), x.softmax(1), x.mT @ x, x.amax(1), x.topk(2)

    none = torch.ones(0, 3)
    check(model, torch.randn(4, 3) if dynamic else none, dynamic=dynamic, replay=[(none,)])


def test_a_batch_of_detections_may_be_empty_and_that_of_the_caller_needs_no_branch(check):
    def model(x, w):
        features = F.conv2d(x, w)
        return F.avg_pool2d(F.conv2d(features[x[:, 0, 0, 0] > 0], w), 2)

    x, w = torch.rand(3, 1, 6, 6) + 1, torch.randn(1, 1, 2, 2)
    program = check(model, x, w, dynamic=[{0: DYNAMIC}, None], replay=[(-x, w)])
    assert op_types(program)["If"] == 2


def through_the_host(x):
    y = x * x
    if x.sum() > 0:
        return (y.double() * 3).float(), y.long()
    return y.double().sqrt().float(), y.long() + 1


def test_a_branch_whose_nodes_run_on_the_host(check):
    x = torch.rand(4) + 1
    program = check(through_the_host, x, replay=[(-x,), (x * 2,), (-2 * x,)])
    (branch,) = (node for node in program.model.graph if node.op_type == "If")
    assert branch.outputs[0].dtype == ir.DataType.STRING


def test_such_a_branch_is_narrowed_and_verified():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16))
    model.register_forward_hook(lambda _, args, y: y * 2 if args[0].sum() > 0 else y.sin())
    x = torch.rand(2, 16)
    options = {"target": "webgpu", "precision": "float16", "samples": [-x], "verify": True}
    report = export(model.eval(), x, **options).precision
    assert report.size < report.original_size


def test_a_loop_that_reads_the_constant_that_it_starts_from(check):
    program = check(torch.special.hermite_polynomial_h, torch.randn(4), torch.arange(4.0))
    for constant in program.model.graph.initializers.values():
        assert len({reader.graph for reader in constant.consumers()}) == 1


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x, i: F.embedding(i, x), (-1, 4)),
        (lambda x, i: x[i, 1 - i], (-5, 5)),
        (lambda x, i: x.gather(1, i[None]), (3, 2**32)),
        (lambda x, i: x.index_put((i,), x[0], accumulate=True), (-5, 4)),
    ],
    ids=["embedding", "index", "gather", "index_put"],
)
def test_a_bad_index_stops_the_run(check, runtime, model, bad):
    x, index = torch.randn(4, 3), torch.tensor([0, 2, 2])
    options = {"dynamic": [{0: DYNAMIC}, {0: DYNAMIC}], "input_names": ["x", "i"]}
    session = runtime.load(check(model, x, index, replay=[(x, index[:0])], **options).model_proto)
    for number in bad:
        with pytest.raises(runtimes.RunError, match="assumption each index is within"):
            session.run({"x": x, "i": torch.tensor([0, number])})


def with_a_row_written(x, table):
    x = x.clone()
    x[3] = table[0]
    return x


@pytest.mark.parametrize("target", ["onnxruntime", "webgpu"])
@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x, table: x + F.embedding(torch.arange(x.shape[0]) + 2, table), 7),
        (lambda x, table: x[3] + table, 3),
        (lambda x, table: x[-3] + table, 2),
        (with_a_row_written, 3),
    ],
    ids=["positions", "select", "from the end", "write"],
)
def test_an_index_that_sizes_decide_is_checked_by_default(runtime, target, model, bad):
    x, table = torch.randn(6, 3), torch.randn(8, 3)
    options = {"dynamic": [{0: DYNAMIC}, None], "input_names": ["x", "table"], "target": target}
    session = runtime.load(export(model, x[:5], table, **options).model_proto)
    for rows in (4, 6):
        actual = session.run({"x": x[:rows], "table": table})
        torch.testing.assert_close(actual, [model(x[:rows], table)])
    with pytest.raises(runtimes.RunError, match="assumption each index is within"):
        session.run({"x": torch.ones(bad, 3), "table": table})


def test_the_ends_of_an_axis_get_no_check_by_default():
    program = export(lambda x: x[0] + x[-1], torch.ones(4, 3), dynamic=[{0: DYNAMIC}])
    assert "ScatterElements" not in op_types(program)


def filled_by_a_loop(x, table):
    table = table.clone()
    for t in range(x.shape[0]):
        table[t + 2] = x[t]
    return table


def test_a_row_that_a_loop_writes_is_checked(check, runtime):
    x, table = torch.randn(7, 3), torch.randn(8, 3)
    options = {"dynamic": [{0: DYNAMIC}, None], "input_names": ["x", "table"]}
    replay = [(x[:0], table), (x[:6], table)]
    program = check(filled_by_a_loop, x[:5], table, replay=replay, **options)
    with pytest.raises(runtimes.RunError, match="assumption each index is within"):
        runtime.load(program.model_proto).run({"x": x, "table": table})


def test_many_writes_and_many_masks(check):
    def model(x):
        shifted, painted = x.new_zeros(12, *x.shape), x.clone()
        for k in range(12):
            shifted[k, :, k:] = x[:, : 40 - k]
            painted[x[..., k % 3] > k / 6] = torch.tensor([k, -1.0, torch.inf])
        return shifted, painted

    replay = [(torch.randn(rows, 40, 3),) for rows in (0, 1)]
    check(model, torch.randn(9, 40, 3), replay=replay, dynamic=[{0: DYNAMIC}], rtol=0, atol=0)
