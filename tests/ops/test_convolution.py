import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxscript_ops.runtimes import RunError
from tests.support import DYNAMIC, EXACT, check, op_types, run

aten = torch.ops.aten


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_layer_is_one_node(dtype):
    layer = nn.Conv2d(4, 6, (3, 2), padding="same", dilation=(1, 3), groups=2).to(dtype)
    images = [torch.randn(size, dtype=dtype) for size in [(2, 4, 6, 7), (1, 4, 1, 1), (0, 4, 3, 2)]]
    dynamic = [dict.fromkeys((0, 2, 3), DYNAMIC)]
    program = check(
        layer, images[0], replay=[(x,) for x in images[1:]], dynamic=dynamic, rtol=2e-3, atol=2e-3
    )
    assert op_types(program) == {"Conv": 1}


def test_a_depthwise_layer_on_sequences_is_computed_as_an_image():
    layer = nn.Conv1d(16, 16, 5, stride=2, padding=4, dilation=2, groups=16)
    replay = [(torch.randn(1, 16, 1),)]
    program = check(layer, torch.randn(2, 16, 9), replay=replay, dynamic=[{0: DYNAMIC, 2: DYNAMIC}])
    (node,) = (node for node in program.model.graph if node.op_type == "Conv")
    assert list(node.attributes["kernel_shape"].value) == [1, 5]


def test_same_padding_follows_a_dynamic_kernel():
    check(
        lambda x, w: F.conv1d(x, w, padding="same"),
        *(torch.randn(2, 3, 9), torch.randn(4, 3, 5)),
        replay=[(torch.randn(2, 3, 12), torch.randn(4, 3, 7))],
        dynamic=[{2: DYNAMIC}, {2: torch.export.Dim.AUTO}],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_output_padding_may_exceed_the_stride(dtype):
    def feed(*size):
        return [torch.randn(s, dtype=dtype) for s in (size, (4, 3, 2, 3), (6,))]

    check(
        lambda x, w, b: F.conv_transpose2d(x, w, b, (1, 2), (1, 0), (2, 1), 2, (3, 1)),
        *feed(2, 4, 5, 3),
        replay=[feed(1, 4, 1, 1)],
        dynamic=[dict.fromkeys((0, 2, 3), DYNAMIC), None, None],
    )


@pytest.mark.parametrize("kernel", [None, {2: DYNAMIC}], ids=["static kernel", "dynamic kernel"])
def test_padding_may_crop_all_of_a_transposed_convolution_but_no_more(kernel):
    def model(x, w, b):
        return F.conv_transpose1d(x, w, b, stride=2, padding=3, output_padding=1)

    w, b = torch.randn(3, 4, 3), torch.randn(4)
    program = check(model, torch.randn(2, 3, 5), w, b, dynamic=[{2: DYNAMIC}, kernel, None])
    # Only some of PyTorch's kernels return this; the others raise.
    (empty,) = run(program, torch.randn(2, 3, 2), w, b)
    assert empty.shape == (2, 4, 0)
    with pytest.raises(RunError):
        run(program, torch.randn(2, 3, 1), w, b)


def test_an_upsampling_layer_is_one_node_at_any_size():
    layer = nn.ConvTranspose2d(3, 4, 4, stride=2, padding=1)
    dynamic, replay = [dict.fromkeys((0, 2, 3), DYNAMIC)], [(torch.randn(1, 3, 1, 1),)]
    program = check(layer, torch.randn(2, 3, 5, 4), replay=replay, dynamic=dynamic)
    assert op_types(program) == {"ConvTranspose": 1}


def test_float64_keeps_its_precision():
    layer = nn.Conv3d(4, 2, 2, stride=(1, 2, 3), padding=1, groups=2).double()
    check(layer, torch.randn(2, 4, 3, 4, 5).double(), rtol=1e-13, atol=1e-13)


def test_integers_are_exact_and_wrap_round():
    x, w = torch.randint(-(2**62), 2**62, (2, 2, 2, 3, 3)).unbind()
    check(
        lambda x, w: (F.conv2d(x, w, padding=1), F.conv_transpose2d(x, w, stride=2)), x, w, **EXACT
    )
