"""torch.ao's static, dynamic and quantization-aware models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as Q
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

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

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
IMAGES, OTHERS = randn(2, 4, 9, 9), randn(5, 4, 9, 9, seed=1)


def stubbed(model, qconfig=None):
    model = Q.QuantWrapper(model)
    model.qconfig = qconfig or Q.QConfig(
        Q.MinMaxObserver.with_args(reduce_range=True), Q.default_per_channel_weight_observer
    )
    return model


def converted(model, *calibration, qconfig=None):
    model = Q.prepare(stubbed(model, qconfig).eval())
    for x in calibration or (IMAGES, OTHERS):
        model(x)
    return Q.convert(model)


def step_of(y):
    return y.unique().diff().min().item()


def check_static(model, x=IMAGES, other=OTHERS):
    program = export(model, x)
    for actual, expected in results(program, model, other):
        assert_equal_but_for_ties(actual, expected, step_of(expected))
    return program


def pair(function):
    return Holder(lambda m, x: function(m.pair, x, x.transpose(2, 3)), pair=FloatFunctional())


def affine(layer):
    nn.init.normal_(layer.weight)
    return layer


LAYERS = {
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2)),
    "conv2d": lambda: nn.Conv2d(4, 6, (3, 2), (1, 2), 1, bias=False, padding_mode="reflect"),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2)),
    "conv_transpose": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1),
    "linear": lambda: nn.Linear(9, 5),
    "batch_norm": lambda: affine(nn.BatchNorm2d(4)),
    "layer_norm": lambda: affine(nn.LayerNorm(9)),
    "group_norm": lambda: affine(nn.GroupNorm(2, 4)),
    "instance_norm": lambda: affine(nn.InstanceNorm2d(4, affine=True)),
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "elu": lambda: nn.ELU(0.7),
    "leaky_relu": lambda: nn.LeakyReLU(0.13),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "pooling": lambda: nn.Sequential(nn.MaxPool2d(3, 1), nn.AvgPool2d(3), nn.Dropout()),
    "mean": lambda: Holder(lambda m, x: x.permute(0, 2, 3, 1)[:, 1:].mean(2)),
    "upsampling": lambda: nn.Upsample(scale_factor=2),
    "add": lambda: pair(lambda f, x, y: f.add_relu(x, y)),
    "mul": lambda: pair(lambda f, x, y: f.mul(x, y)),
    "matmul": lambda: pair(lambda f, x, y: f.matmul(x, y)),
    "cat": lambda: pair(lambda f, x, y: f.cat([x, y], 2)),
    "scalars": lambda: pair(lambda f, x, y: f.add_scalar(f.mul_scalar(x, -1.7), 9.3).relu()),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_static_layer(layer):
    per_tensor = Q.default_qconfig if layer == "conv_transpose" else None
    check_static(converted(LAYERS[layer](), qconfig=per_tensor))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.sum, self.head = FloatFunctional(), nn.Linear(64, 30)

    def forward(self, x):
        x = F.max_pool2d(self.sum.add_relu(self.block(x), x), 2)
        return self.head(x.flatten(1))


def fused(train=False):
    fuse = Q.fuse_modules_qat if train else Q.fuse_modules
    return fuse(Residual().train(train), [["block.0", "block.1", "block.2"]])


def through_fx():
    mapping = Q.get_default_qconfig_mapping()
    model = quantize_fx.prepare_fx(Residual().eval(), mapping, (IMAGES,))
    model(OTHERS)
    return quantize_fx.convert_fx(model)


@pytest.mark.parametrize("build", [lambda: converted(fused()), through_fx], ids=["eager", "fx"])
def test_a_static_model_runs_on_integer_kernels(build):
    program = check_static(build())
    found = runtime_op_types(program)
    assert (
        found["QLinearConv"]
        == found["QLinearAdd"]
        == found["MatMulIntegerToFloat"] + found["QLinearMatMul"]
        == 1
    )
    assert not FLOAT_PRODUCTS & set(found)


def test_the_model_is_left_as_it_was():
    model = converted(fused())
    before, attributes = model(IMAGES), [dict(vars(m)) for m in model.modules()]
    export(model, IMAGES)
    with pytest.raises(onnxscript_ops.ExportError):
        export(model, IMAGES[:, :3])
    assert torch.equal(model(IMAGES), before)
    for module, earlier in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == earlier.keys()
        assert all(vars(module)[name] is x for name, x in earlier.items() if name[0] != "_")


def test_a_quantized_result_is_refused():
    model = converted(nn.ReLU())
    model.dequant = nn.Identity()
    with pytest.raises(onnxscript_ops.ExportError, match="DeQuantStub"):
        export(model, IMAGES)


def test_a_function_with_no_known_rounding_is_refused():
    model = converted(Holder(lambda m, x: x.sort().values))
    with pytest.raises(
        onnxscript_ops.ExportError, match=r"(?s)`sort` on a quant.*test_torch_ao.py"
    ):
        export(model, IMAGES)


DYNAMIC = {
    "linear": lambda: nn.Linear(16, 12),
    "lstm": lambda: nn.LSTM(16, 12, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(16, 12),
    "lstm_cell": lambda: Holder(lambda m, x: m.f(x[0], m.f(x[1])), f=nn.LSTMCell(16, 12)),
    "gru_cell": lambda: Holder(lambda m, x: m.f(x[0], m.f(x[1])), f=nn.GRUCell(16, 12)),
    "rnn_cell": lambda: Holder(lambda m, x: m.f(x[0], m.f(x[1])), f=nn.RNNCell(16, 12)),
}


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [*((name, torch.qint8) for name in DYNAMIC), ("linear", torch.half), ("lstm", torch.half)],
)
def test_a_dynamic_layer(layer, dtype):
    model = Q.quantize_dynamic(nn.Sequential(DYNAMIC[layer]()).eval(), dtype=dtype)
    program = export(model, randn(2, 3, 16), axes=(0, 1))
    if dtype == torch.qint8 and layer not in ("lstm", "gru"):  # theirs are inside a Loop
        assert not FLOAT_PRODUCTS & set(runtime_op_types(program))
    for x in (randn(4, 5, 16), randn(3, 1, 16) - 5, torch.zeros(2, 2, 16)):
        for actual, expected in results(program, model, x):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_dynamic_convolution():
    mapping = {nn.Conv2d: torch.ao.nn.quantized.dynamic.Conv2d}
    qconfigs = {nn.Conv2d: Q.default_dynamic_qconfig}
    check_static(Q.quantize_dynamic(nn.Sequential(nn.Conv2d(4, 4, 3)), qconfigs, mapping=mapping))


@pytest.mark.parametrize(
    ("kind", "bits"), [(nn.Embedding, 8), (nn.EmbeddingBag, 8), (nn.EmbeddingBag, 4)]
)
def test_an_embedding(kind, bits):
    qconfigs = {8: Q.float_qparams_weight_only_qconfig, 4: Q.float_qparams_weight_only_qconfig_4bit}
    arguments = (lambda x: (x,)) if kind is nn.Embedding else lambda x: (x, torch.tensor([0, 2]))
    model = Holder(lambda m, x: m.table(*arguments(x)), table=kind(1000, 64))
    model.table.qconfig = qconfigs[bits]
    model = Q.convert(Q.prepare(model))
    program = export(model, torch.tensor([3, 4, 5]))
    for actual, expected in results(program, model, torch.tensor([99, 0, 7, 7, 31])):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert stored_bytes(program) < 1000 * (8 * bits + 12)


def trained(version):
    model = Q.prepare_qat(stubbed(fused(train=True), Q.get_default_qat_qconfig(version=version)))
    model(IMAGES), model(OTHERS)
    return model.eval()


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_a_quantization_aware_model(version):
    model = trained(version).apply(Q.disable_observer)
    program = check_static(model)
    assert stored_bytes(program) < sum(x.numel() for x in model.parameters()) * 1.5
    assert runtime_op_types(program)["MatMulIntegerToFloat"] == 1
    check_static(Q.convert(model))


def test_an_observer_that_is_on_is_refused():
    with pytest.raises(onnxscript_ops.ExportError, match="disable_observer"):
        export(trained(1), IMAGES)
