import os

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxscript_ops import runtimes
from tests.ops.optimized import runtime_op_types
from tests.support import DYNAMIC, check, export, op_types, run

aten = torch.ops.aten


def trained(module):
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 2.0)
    return module.eval()


def with_statistics(x):
    return torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"opset_version": 14}, {"target": "onnxruntime-1.20"}, {"dynamic": True}]
)
def test_layer_norm_of_awkward_rows(settings):
    large_mean, constant = 1000 + torch.randn(8, 256), torch.full((2, 64), -96.0)
    rows = large_mean, constant, torch.tensor([-7.6543]), torch.ones(0, 8)
    check(lambda *rows: list(map(with_statistics, rows)), *rows, rtol=1e-3, atol=1e-3, **settings)


@pytest.mark.skipif("ONNXSCRIPT_OPS_ORT_1_20" not in os.environ, reason="needs ONNX Runtime 1.20")
@pytest.mark.parametrize(("target", "right"), [("onnxruntime", False), ("onnxruntime-1.20", True)])
def test_layer_norm_at_a_large_mean_on_an_old_runtime(target, right):
    norm, x = trained(nn.LayerNorm(256)), 1000 + torch.randn(8, 256)
    model = export(norm, x, target=target).model
    runtime = runtimes.resolve(f"onnxruntime@{os.environ['ONNXSCRIPT_OPS_ORT_1_20']}")
    (y,) = runtime.load(ir.to_proto(model)).run({model.graph.inputs[0].name: x})
    assert torch.allclose(y, norm(x), rtol=1e-3, atol=1e-3) == right


def test_layer_norm_is_one_node():
    assert op_types(check(trained(nn.LayerNorm([3, 4])), torch.randn(2, 3, 4))) == {
        "LayerNormalization": 1
    }


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(6, eps=0.1),
        nn.RMSNorm(6, eps=0.1),
        nn.GroupNorm(2, 4, eps=0.1),
        nn.BatchNorm1d(4, eps=0.1),
        nn.InstanceNorm1d(4, eps=0.1, affine=True),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_float64_epsilon_is_not_rounded(norm):
    check(trained(norm).double(), torch.randn(2, 4, 6).double(), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(
    ("opset", "kernel"), [(20, "SimplifiedLayerNormalization"), (23, "RMSNormalization")]
)
def test_rms_norm_runs_as_one_kernel(opset, kernel, weighted):
    norm = trained(nn.RMSNorm(8, elementwise_affine=weighted))
    program = check(norm, torch.randn(2, 3, 8), opset_version=opset)
    assert runtime_op_types(program) == {kernel: 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_rms_norm_default_epsilon(dtype):
    check(lambda x: F.rms_norm(x, [8]), (1e-4 * torch.randn(2, 8)).to(dtype))


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_at_any_size(groups, opset):
    sizes = [(1, 6, 1, 2), (0, 6, 2, 2), (1, 6, 300, 300)]
    program = check(
        trained(nn.GroupNorm(groups, 6)),
        torch.randn(2, 6, 3, 4),
        replay=[(10 + torch.randn(size),) for size in sizes],
        dynamic=[{0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC}],
        opset_version=opset,
        threads=4,
        rtol=1e-4,
        atol=1e-4,
    )
    (empty,) = run(program, torch.ones(2, 6, 0, 3))  # as PyTorch 2.13 gives; 2.14 raises
    assert empty.shape == (2, 6, 0, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_inference_batch_norm_is_one_node(dtype):
    program = check(trained(nn.BatchNorm1d(3)).to(dtype), torch.randn(4, 3, 5).to(dtype))
    assert op_types(program) == {"BatchNormalization": 1}


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True, momentum=0.3),
        lambda x, mean, var: F.instance_norm(x, mean, var, momentum=0.3),
    ],
    ids=["batch", "instance"],
)
def test_training_updates_the_running_statistics(normalize):
    def model(x, mean, var):
        mean, var = mean.clone(), var.clone()
        return normalize(x, mean, var), mean, var

    statistics = torch.rand(2, 3).unbind()
    check(
        model,
        3 + torch.randn(4, 3, 5),
        *statistics,
        replay=[(torch.randn(1, 3, 2), *statistics)],
        dynamic=[{0: DYNAMIC, 2: DYNAMIC}, None, None],
    )


def test_saved_statistics_are_per_channel_off_the_cpu():
    def model(x, mean, var):
        return aten._native_batch_norm_legit_no_training(x, None, None, mean, var, 0.1, 0.5)

    inputs = torch.randn(4, 3), *torch.rand(2, 3)
    _, mean, rstd = run(export(model, *(x.to("meta") for x in inputs)), *inputs)
    torch.testing.assert_close([mean, rstd], [inputs[1], (inputs[2] + 0.5).rsqrt()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softmax_of_rows_that_are_not_finite(dtype):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0, -800.0], dtype=dtype)
    rows = torch.cartesian_prod(values, values, values)
    check(lambda x: (x.softmax(1), x.log_softmax(1), aten._safe_softmax(x, 1)), rows)


def test_float64_softmax_is_spelled_out_for_cuda():
    x = torch.randn(5, 4, dtype=torch.float64) * 300
    x[0], x[1, 2], x[2, 1], x[3, 0] = -torch.inf, torch.nan, torch.inf, -torch.inf
    program = check(lambda x: x.softmax(1), x, target="onnxruntime-cuda", rtol=1e-12, atol=1e-300)
    assert "Softmax" not in op_types(program)
