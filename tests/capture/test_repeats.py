"""A result whose kernel the trace has spared has the form that PyTorch gives it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from onnxscript_ops import ExportError
from onnxscript_ops.capture.tracer import repeats
from onnxscript_ops.torch_compat import symbols
from tests import support
from tests.support import DYNAMIC

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2),
    "with_gaps": lambda x: x[:, :, ::2],
    "expanded": lambda x: x[:, :1].expand(-1, 4, -1, -1),
    "an_image": lambda x: x[0].transpose(0, 1).contiguous().permute(1, 0, 2)[None],
    "one_channel": lambda x: x[:, :1].clone().transpose(1, 2),
}
WEIGHT = nn.Parameter(randn(4, 6))
CALLS = {
    "gelu": F.gelu,
    "promoted": lambda x: x.long() * 0.5,
    "compared": lambda x: x > WEIGHT[0],
    "broadcast": lambda x: WEIGHT[0].double() * x,
    "two_layouts": lambda x: x.contiguous() + x,
    "with_a_size": lambda x: x / x.shape[0],
    "linear": lambda x: F.linear(x, WEIGHT, WEIGHT[:, 0]),
    "layer_norm": lambda x: F.layer_norm(x, (6,), WEIGHT[0]),
    "batch_norm": lambda x: F.batch_norm(x, torch.zeros(x.shape[1]), torch.ones(x.shape[1])),
    "sum": lambda x: x.sum(1)[None],
    "pooled": lambda x: F.max_pool1d(x[0].transpose(1, 2), 2, 3, 1),
    "views": lambda x: x[:, -1, None, :, 1:-1:2].clone()[:, :, :, 5:],
    "bicubic": lambda x: F.interpolate(x, size=(7, 3), mode="bicubic"),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.5),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_form_is_that_of_a_real_call(layout):
    names = [name for name in CALLS for _ in range(2)]

    def model(x):
        results = [CALLS[name](LAYOUTS[layout](x)) for name in names]
        return *results, torch.tensor([(y.requires_grad, y.is_leaf) for y in results])

    x = randn(3, 4, 5, 6)
    program = support.export(model, x, dynamic=[{0: DYNAMIC, 2: DYNAMIC}], compare=False)
    *expected, histories = model(x)
    assert support.run(program, x)[-1].equal(histories)
    traced = program.exported_program.graph.output_node().args[0]
    for name, real, node in zip(names, expected, traced):
        fake = node.meta["val"]
        shape, strides = ([*map(symbols.example, each)] for each in (fake.shape, fake.stride()))
        assert (fake.dtype, shape) == (real.dtype, [*real.shape]), name
        assert all(n == 1 or a == b for n, a, b in zip(shape, strides, real.stride())), name


def image_in_a_batch(image):
    return image.permute(2, 0, 1)[None]


KERNEL = randn(3, 3, 1, 1)
LAYERS = {
    "batch_norm": lambda x: F.batch_norm(image_in_a_batch(x), torch.zeros(3), torch.ones(3)),
    "convolution": lambda x: F.conv2d(image_in_a_batch(x) / 255, KERNEL),
    "interpolation": lambda x: F.interpolate(image_in_a_batch(x) / 255, scale_factor=2.0),
}


def written_when_flat(layer):
    def model(x):
        y = layer(x)
        y.flatten(1).add_(1)
        return y

    return model


@pytest.mark.parametrize("dynamic", [None, [{0: DYNAMIC}]])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_reshape_is_a_view_where_it_is_in_pytorch(layer, dynamic):
    others = [[randn(7, 5, 3)]] if dynamic else []
    support.check(written_when_flat(LAYERS[layer]), randn(4, 5, 3), dynamic=dynamic, replay=others)


def test_strides_that_the_trace_gets_wrong_are_noticed(monkeypatch):
    monkeypatch.setattr(repeats, "evident_form", lambda *args: None)
    with pytest.raises(ExportError, match="differs from its own run"):
        support.export(written_when_flat(LAYERS["convolution"]), randn(4, 5, 3))


def test_a_layout_that_depends_on_pytorchs_mode_is_refused():
    pooled = written_when_flat(lambda x: F.max_pool1d(x.transpose(1, 2), 2))
    with pytest.raises(ExportError, match="differs from its own run"):
        support.export(pooled, randn(4, 5, 3))


def test_a_formula_that_has_no_value_at_size_one():
    def model(x):
        return torch.ones(2 ** (len(x) - 2)).reshape(-1, 1).expand(-1, 2).contiguous()

    support.check(model, randn(4), dynamic=[{0: DYNAMIC}], replay=[[randn(6)]])


def test_autocast_changes_a_repeated_call():
    def model(x):
        wide = F.linear(x, WEIGHT)
        with torch.autocast("cpu"):
            narrow = F.linear(x, WEIGHT)
        return wide * narrow.element_size(), F.linear(x, WEIGHT)

    support.check(model, randn(3, 6), dynamic=True, replay=[[randn(5, 6)]])


def test_a_result_is_reshaped_in_place_between_two_calls():
    def model(x):
        return x.sum(1).unsqueeze_(0), x.sum(1), x.cos().t_(), x.cos()

    support.check(model, randn(3, 6), dynamic=True, replay=[[randn(1, 2)]])
