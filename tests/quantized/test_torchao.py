"""torchao's `quantize_` and pt2e."""

import onnx_ir as ir
import pytest
import torch
from torch import nn
from torchao import quantization as Q
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import onnxscript_ops
from tests.ops.optimized import runtime_op_types
from tests.quantized.support import (
    FLOAT_PRODUCTS,
    Holder,
    assert_equal_but_for_ties,
    export,
    randn,
    results,
    stored_bytes,
)
from tests.support import op_types

ROWS, OTHERS = randn(2, 3, 96), randn(5, 7, 96, seed=1)
ASYMMETRIC = Q.MappingType.ASYMMETRIC
CONTRIB = "onnxruntime-contrib"

#: Each with the bits that the file may spend on a weight, and the kernel that is to run.
CONFIGS = {
    "int4": (Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(32)), 5.5, "MatMulNBits"),
    "int4_asymmetric": (
        Q.IntxWeightOnlyConfig(torch.int4, Q.PerGroup(32), ASYMMETRIC),
        5.6,
        "MatMulNBits",
    ),
    "int4_channels": (Q.IntxWeightOnlyConfig(torch.int4, Q.PerAxis(0)), 5, "MatMulNBits"),
    "int6": (Q.IntxWeightOnlyConfig(torch.int6, Q.PerGroup(16), ASYMMETRIC), 11, "MatMulNBits"),
    "int8": (Q.Int8WeightOnlyConfig(), 9, "MatMulNBits"),
    "int8_tensor": (Q.Int8WeightOnlyConfig(granularity=Q.PerTensor()), 9, "MatMulNBits"),
    "dynamic_int4": (Q.Int8DynamicActivationIntxWeightConfig(torch.int4), 5.6, "MatMulNBits"),
    "dynamic_int8": (Q.Int8DynamicActivationInt8WeightConfig(), 9, "MatMulInteger"),
    "dynamic_asymmetric": (
        Q.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC),
        9.1,
        "MatMulInteger",
    ),
    "dynamic_tensor": (
        Q.Int8DynamicActivationInt8WeightConfig(granularity=Q.PerTensor()),
        9,
        "MatMulInteger",
    ),
}


def quantized(name, model=None, dtype=torch.float32):
    model = (model or nn.Sequential(nn.Linear(96, 200))).eval().to(dtype)
    Q.quantize_(model, CONFIGS[name][0], lambda m, _: isinstance(m, nn.Linear | nn.Embedding))
    return model


def assert_near(pairs, tolerance):
    """Within a share of the typical result."""
    for actual, expected in pairs:
        atol = tolerance * expected.float().square().mean().sqrt().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_configuration(name):
    model, (_, bits, kernel) = quantized(name), CONFIGS[name]
    weight = model[0].weight
    program = export(model, ROWS, axes=(0, 1))
    assert model[0].weight is weight
    assert_near(results(program, model, OTHERS, optimize=False), 1e-5)
    assert_near(results(program, model, OTHERS), 1e-5)
    assert stored_bytes(program) < 96 * 200 * bits / 8
    if kernel == "MatMulNBits":  # standard operators cannot ask for the kernel that does not round
        assert not {"DequantizeLinear", "MatMulNBits"} & set(runtime_op_types(program))
        program = export(model, ROWS, axes=(0, 1), target=CONTRIB)
        assert_near(results(program, model, OTHERS), 1e-5)
    found = set(runtime_op_types(program))
    assert any(x.startswith(kernel) for x in found) and not FLOAT_PRODUCTS & found


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"target": x} for x in (CONTRIB, "onnxruntime-1.20", "openvino", "webgpu")),
        {"optimize": False},
    ],
    ids=str,
)
def test_int4_weights_leave_small_features_beside_a_large_one_as_they_are(options):
    model, x = nn.Sequential(nn.Linear(96, 64)), randn(2, 96)
    model[0].weight.data[:, ::32] = 0
    x[:, ::32] = 300
    model = quantized("int4", model)
    assert_near(results(export(model, x, **options), model, x), 1e-5)


def test_activations_with_a_fixed_scale():
    model, scale = nn.Sequential(nn.Linear(96, 32)).eval(), torch.tensor([[[0.02]]])
    config = Q.Int8StaticActivationInt8WeightConfig(scale, granularity=Q.PerTensor())
    Q.quantize_(model, config)
    assert_near(results(export(model, ROWS, (0, 1)), model, OTHERS), 1e-5)


def test_a_convolutions_weight_stays_packed():
    model, x = nn.Sequential(nn.Conv2d(32, 8, 3)).eval(), randn(2, 32, 5, 5)
    Q.quantize_(model, CONFIGS["int4"][0], lambda m, _: isinstance(m, nn.Conv2d))
    program = export(model, x)
    assert_near(results(program, model, x), 1e-5)
    assert stored_bytes(program) < 32 * 8 * 9 * 5.5 / 8


@pytest.mark.parametrize("opset", [18, 20])
def test_an_opset_without_blocks_gives_the_same_numbers(opset):
    model = quantized("int4_asymmetric")
    assert_near(results(export(model, ROWS, (0, 1), opset_version=opset), model, OTHERS), 1e-5)


@pytest.mark.parametrize("target", ["onnxruntime", CONTRIB])
def test_a_bfloat16_model_keeps_its_weights_packed(target):
    model, x = quantized("int4", dtype=torch.bfloat16), ROWS.bfloat16()
    program = export(model, x, target=target)
    assert_near(results(program, model, x), 0.05)
    assert stored_bytes(program) < 96 * 200 * 5.5 / 8
    assert runtime_op_types(program)["MatMulNBits"] == (target == CONTRIB)


def tied(name):
    model = Holder(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(500, 96))
    model.head = nn.Linear(96, 500, bias=False)
    model.head.weight = model.table.weight
    return quantized(name, model)


@pytest.mark.parametrize("target", ["onnxruntime", CONTRIB])
@pytest.mark.parametrize("name", ["int4", "int4_asymmetric", "int4_channels", "int6", "int8"])
def test_a_tied_weight_is_stored_once(name, target):
    model, ids = tied(name), torch.tensor([[499, 0, 7], [7, 31, 2]])
    program = export(model, ids, axes=(0, 1), target=target)
    assert stored_bytes(program) < 96 * 500 * CONFIGS[name][1] / 8
    assert_near(results(program, model, ids.T.contiguous()), 1e-5)
    assert runtime_op_types(program)["MatMulNBits"] == (target == CONTRIB)


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-1.20", CONTRIB])
def test_an_embedding_dequantizes_only_its_rows(target):
    model = quantized("int4_asymmetric", nn.Sequential(nn.Embedding(500, 96)))
    program = export(model, torch.tensor([3, 4]), target=target)
    assert_near(results(program, model, torch.tensor([499, 0, 7])), 1e-6)
    for node in program.model.graph:
        assert node.op_type != "DequantizeLinear" or node.outputs[0].shape[0] != 500
    assert ("GatherBlockQuantized" in op_types(program)) == (target == CONTRIB)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_layer_that_is_called_twice_keeps_its_kernel_with_the_runtimes_own_operators(name):
    model = quantized(name, Holder(lambda m, x: m.f(m.f(x).relu()), f=nn.Linear(96, 96)))
    program = export(model, ROWS, target=CONTRIB)
    assert_near(results(program, model, ROWS), 1e-5)
    assert runtime_op_types(program)["MatMulNBits"] == 2


def test_another_subclass_is_refused_by_name():
    model = nn.Sequential(nn.Linear(96, 32))
    Q.quantize_(model, Q.Float8WeightOnlyConfig())
    with pytest.raises(onnxscript_ops.ExportError, match=r"`0.weight` is torchao's Float8Tensor"):
        export(model, ROWS)


def test_a_captured_program_of_subclasses_is_refused_with_the_way_out():
    captured = torch.export.export(quantized("int4"), (ROWS,))
    with pytest.raises(onnxscript_ops.ExportError, match="pass the module itself"):
        onnxscript_ops.export(captured)


def through_pt2e(model, x, **settings):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    module = torch.export.export(model.eval(), (x,), dynamic_shapes=shapes).module()
    config = x86.get_default_x86_inductor_quantization_config(**settings)
    module = quantize_pt2e.prepare_pt2e(module, x86.X86InductorQuantizer().set_global(config))
    module(x)
    return quantize_pt2e.convert_pt2e(module)


@pytest.mark.parametrize("shape", [(40, 96), (8, 5, 96)])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("seven_bits", [False, True])
def test_a_pt2e_perceptron_runs_on_integer_kernels(seven_bits, is_dynamic, shape):
    layers = nn.Sequential(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 32))
    model = through_pt2e(layers, randn(*shape), is_dynamic=is_dynamic, reduce_range=seven_bits)
    program = export(model, randn(*shape))
    assert_near(results(program, model, randn(*shape, seed=1)), 1e-5)
    found = runtime_op_types(program)
    assert found["MatMulIntegerToFloat"] == 2 and not {"If", *FLOAT_PRODUCTS} & set(found)
    assert op_types(program)["If"] == (0 if seven_bits else 2)


@pytest.mark.parametrize("kind", ["static", "dynamic", "convolution"])
def test_the_form_for_processors_without_vnni_gives_the_same(kind):
    x = randn(4, 3, 12, 12)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 50))
    layers = layers if kind == "convolution" else nn.Sequential(nn.Linear(12, 8))
    model = through_pt2e(layers, x, is_dynamic=kind == "dynamic", reduce_range=False)
    program = export(model, x)
    ((before, _),), kernels = results(program, model, x), runtime_op_types(program)
    branching = [node.attributes for node in program.model.graph if node.op_type == "If"]
    assert branching
    for attributes in branching:
        unsigned = attributes["then_branch"].value
        attributes["else_branch"] = ir.AttrGraph("else_branch", unsigned)
    assert_near([(results(program, model, x)[0][0], before)], 1e-5)
    assert runtime_op_types(program) == kernels


def test_a_pointwise_convolution_with_a_float_result_is_an_integer_product():
    x = randn(2, 8, 5, 6)
    model = through_pt2e(nn.Sequential(nn.Conv2d(8, 4, 1)), x)
    program = export(model, x)
    assert_near(results(program, model, x), 1e-5)
    assert not FLOAT_PRODUCTS & set(runtime_op_types(program))


def test_pt2e_convolutions_run_on_integer_kernels():
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2), nn.Flatten()
    )
    model = through_pt2e(layers, randn(4, 3, 12, 12), reduce_range=True)
    program = export(model, randn(2, 3, 12, 12))
    for actual, expected in results(program, model, randn(4, 3, 12, 12)):
        assert_equal_but_for_ties(actual, expected, expected.unique().diff().min().item())
    assert runtime_op_types(program)["QLinearConv"] == 2
