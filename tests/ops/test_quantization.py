import importlib

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from tests.support import EXACT, check, export, op_types

importlib.import_module("torch.ao.quantization.fx._decomposed")
decomposed = torch.ops.quantized_decomposed

#: Multiples of half a step of 0.1 or 0.3, where dividing and multiplying round differently.
TIES = torch.arange(-300, 300).reshape(3, 200) * 0.05
SCALES, ZEROS = torch.tensor([0.1, 0.3, 0.25]), torch.tensor([0, 3, 5], dtype=torch.int32)


@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (0, 127), (-8, 7)])
def test_fake_quantization_is_a_pair_that_rounds_as_pytorch_does(limits):
    def model(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, *limits),
            torch.fake_quantize_per_tensor_affine(x, 0.25, 3, *limits),
            torch.fake_quantize_per_tensor_affine(x, scales[1:2], zeros[1:2], *limits),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, *limits),
        )

    found = op_types(check(model, TIES, SCALES, ZEROS, **EXACT))
    assert found["QuantizeLinear"] == found["DequantizeLinear"] == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_fake_quantization_in_other_types(dtype):
    check(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.3, 3, 0, 255), TIES.to(dtype))


@pytest.mark.parametrize(("opset", "pairs"), [(20, 0), (21, 1)])
def test_sixteen_bits_are_a_pair_where_the_opset_has_one(opset, pairs):
    def model(x):
        return torch.fake_quantize_per_tensor_affine(x, 3e-4, 7, -(2**15), 2**15 - 1)

    assert op_types(check(model, TIES, opset_version=opset, **EXACT))["QuantizeLinear"] == pairs


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_quantize_and_dequantize(dtype):
    def model(x, scales, zeros):
        limits = (torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max, dtype)
        whole, each = (scales[:1], zeros[1:2], *limits), (scales.double(), zeros.long(), 1, *limits)
        a = decomposed.quantize_per_tensor(x, 0.3, 2, *limits)
        b = decomposed.quantize_per_tensor.tensor(x, *whole)
        c = decomposed.quantize_per_channel(x, *each)
        return (
            *(a, b, c),
            decomposed.dequantize_per_tensor(a, 0.3, 2, *limits),
            decomposed.dequantize_per_tensor.tensor(b, *whole),
            decomposed.dequantize_per_channel(c, *each),
        )

    check(model, TIES.T.contiguous(), SCALES, ZEROS)


def test_parameters_chosen_at_run_time():
    def model(x):
        limits = (-128, 127, torch.int8)
        scales, zeros = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = decomposed.quantize_per_token(x, scales, zeros, *limits)
        halves = [torch.cat([p, p], 1) for p in (scales, zeros)]
        groups = decomposed.quantize_per_channel_group(x, *halves, *limits, 4)
        return (
            decomposed.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8),
            decomposed.choose_qparams_symmetric.tensor(x, 0, 255, 1e-5, torch.uint8),
            # PyTorch captures this one with other dtypes than it computes.
            decomposed.choose_qparams_per_token(x, torch.int8)[0].double(),
            decomposed.dequantize_per_token(tokens, scales, zeros, *limits, torch.float32),
            decomposed.dequantize_per_channel_group(groups, *halves, *limits, 4, torch.float32),
        )

    check(model, torch.randn(3, 8, generator=torch.Generator().manual_seed(0)))


class QuantizedBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (4, 3, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(4) / 100 + 0.001)
        self.register_buffer("zeros", torch.zeros(4, dtype=torch.int64))

    def forward(self, x):
        def pair(x, scale, zero):
            grid = (scale, zero, 0, 255, torch.uint8)
            return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)

        grid = (self.scales, self.zeros, 0, -127, 127, torch.int8)
        y = F.conv2d(pair(x, 0.03, 128), decomposed.dequantize_per_channel(self.weight, *grid))
        return pair(F.max_pool2d(pair(y.relu(), 0.05, 0), 2), 0.05, 0)


def test_the_runtime_fuses_a_quantized_convolution(tmp_path):
    program = export(QuantizedBlock(), torch.randn(1, 3, 8, 8))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(ir.to_proto(program.model).SerializeToString(), options)
    fused = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert fused[-4:] == ["QuantizeLinear", "QLinearConv", "MaxPool", "DequantizeLinear"]
