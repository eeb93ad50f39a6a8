import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.optimized import runtime_op_types
from tests.support import DYNAMIC, check, export, op_types, run

sdpa = F.scaled_dot_product_attention
SETTINGS = [{}, {"opset_version": 14}, {"opset_version": 23}, {"opset_version": 24}]


def qkv(batch=2, heads=4, key_heads=4, queries=3, keys=5):
    return torch.randn(batch, heads, queries, 8), *torch.randn(2, batch, key_heads, keys, 8)


@pytest.mark.parametrize(("key_heads", "settings"), list(zip([2, 4, 2, 4], SETTINGS)))
def test_masks_of_every_broadcastable_shape(key_heads, settings):
    shapes = [*itertools.product((1, 2), (1, 4), (1, 3), (1, 5)), (3, 5), (1, 5), (4, 3, 5)]
    masks = [torch.rand(shape) < 0.4 for shape in shapes]  # many rows see no key
    masks += [torch.randn(mask.shape).masked_fill(~mask, -torch.inf) for mask in masks[::3]]

    def model(q, k, v, *masks):
        return [sdpa(q, k, v, mask, enable_gqa=True) for mask in masks]

    check(model, *qkv(key_heads=key_heads), *masks, **settings)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_row_of_the_lowest_number_is_not_hidden(settings):
    mask = torch.zeros(3, 5)
    mask[1] = torch.finfo(torch.float32).min
    check(sdpa, *qkv(), mask, **settings)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("dynamic", [None, [{0: DYNAMIC, 2: DYNAMIC}] * 3])
def test_causal_with_unequal_lengths(dynamic, settings):
    sizes = [{"queries": 7}, {"batch": 1, "queries": 1, "keys": 1}, {"batch": 0}, {"keys": 0}]
    replay = [qkv(**size) for size in sizes] if dynamic else []
    check(lambda *x: sdpa(*x, is_causal=True), *qkv(), replay=replay, dynamic=dynamic, **settings)


def test_dynamic_mask_at_any_size():
    def feed(batch, keys):
        return *qkv(batch, key_heads=2, keys=keys), torch.rand(batch, 1, 1, keys) < 0.5

    check(
        lambda *x: sdpa(*x, enable_gqa=True),
        *feed(2, 5),
        replay=[feed(1, 1), feed(0, 4), feed(3, 0)],
        dynamic=[{0: DYNAMIC}, *[{0: DYNAMIC, 2: DYNAMIC}] * 2, {0: DYNAMIC, 3: DYNAMIC}],
    )


def by_expanding(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    "repeat",
    [
        by_expanding,
        lambda x: x.repeat_interleave(2, 1),
        lambda x: torch.stack([x, x], 2).flatten(1, 2),
    ],
)
def test_heads_repeated_by_hand_are_not_copied(repeat):
    program = check(
        lambda q, k, v: sdpa(q, repeat(k), repeat(v)),
        *qkv(key_heads=2),
        replay=[qkv(1, key_heads=2, keys=1)],
        dynamic=[{0: DYNAMIC}, *[{0: DYNAMIC, 2: DYNAMIC}] * 2],
    )
    assert not {"Expand", "Gather", "Tile"} & set(op_types(program))


def test_heads_repeated_in_another_order_are_left_alone():
    def cycled(x):
        return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)

    check(lambda q, k, v: sdpa(q, cycled(k), cycled(v)), *qkv(key_heads=2))


def test_layers_share_what_derives_from_the_mask():
    def model(q, k, v, mask):
        return sdpa(sdpa(sdpa(q, k, v, mask), k, v, mask), k, v, mask)

    program = check(model, *qkv(), torch.rand(2, 1, 1, 5) < 0.5)
    assert op_types(program)["Where"] == 2
    assert runtime_op_types(program)["FusedMatMul"] == 3


def test_the_standard_target_gets_one_node_from_opset_23():
    inputs = *qkv(key_heads=2), torch.randn(2, 1, 1, 5)
    program = check(lambda *x: sdpa(*x, enable_gqa=True), *inputs, opset_version=23, target="onnx")
    assert op_types(program) == {"Expand": 1, "Attention": 1}


def test_float16_products_stay_float16():
    program = check(sdpa, *(x.half() for x in qkv()), rtol=2e-3, atol=2e-3)
    products = [node for node in program.model.graph if node.op_type == "MatMul"]
    assert [node.outputs[0].dtype.name for node in products] == ["FLOAT16"] * 2


def test_float16_scores_are_not_rounded_on_the_way():
    inputs = [(5 * x).half() for x in (*qkv(queries=50), torch.randn(50, 5))]
    (actual,) = run(export(sdpa, *inputs), *inputs)
    expected = sdpa(*(x.double() for x in inputs))
    torch.testing.assert_close(actual.double(), expected, rtol=2e-3, atol=4e-3)


def test_float64_scale_is_not_rounded():
    check(lambda *x: sdpa(*x, scale=0.1), *(x.double() for x in qkv()), rtol=1e-13, atol=1e-13)


def test_dropout_drops_and_rescales():
    q, v = torch.zeros(1, 1, 100, 4), torch.eye(100)[None, None]
    (weights,) = run(export(lambda q, v: sdpa(q, q, v, dropout_p=0.25), q, v), q, v)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(weights.max(), torch.tensor(0.01 / 0.75))


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()

    def feed(batch, length):
        return torch.randn(batch, length, 8), None, (torch.arange(length) > 2).repeat(batch, 1)

    sizes = {0: DYNAMIC, 1: DYNAMIC}
    check(layer, *feed(2, 5), replay=[feed(1, 1)], dynamic=[sizes, None, sizes])


def test_fused_attention_without_its_weights():
    def model(x, *projections):
        return torch._native_multi_head_attention(x, x, x, 8, 2, *projections, None, False)[0]

    check(model, *(torch.randn(shape) / 3 for shape in [(2, 3, 8), (24, 8), (24,), (8, 8), (8,)]))


def test_fused_encoder_layer_in_float16_with_a_dynamic_width():
    def model(x, *p):
        fused = torch.ops.aten._transformer_encoder_layer_fwd
        return fused(x, 8, 2, *p[:4], True, True, 1e-5, *p[4:])

    shapes = [(2, 3, 8), (24, 8), (24,), (8, 8), *[(8,)] * 5, (6, 8), (6,), (8, 6), (8,)]
    inputs = [torch.randn(shape).half() / 4 for shape in shapes]
    check(model, *inputs, dynamic=True, rtol=2e-3, atol=2e-3)
