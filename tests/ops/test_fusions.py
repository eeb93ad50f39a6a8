import pytest
import torch
import torch.nn.functional as F

from tests.ops.optimized import runtime_op_types
from tests.support import DYNAMIC, check, op_types


def rms(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 0.1)


SPELLINGS = {
    "llama": lambda x, w: w * rms(x),
    "gemma": lambda x, w: rms(x) * (1 + w),
    "product": lambda x, w: x / (0.1 + (x * x).mean(2, keepdim=True)).sqrt() * w,
    "no weight": lambda x, w: rms(x) + w,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("opset", "kernel"), [(14, "SimplifiedLayerNormalization"), (23, "RMSNormalization")]
)
def test_rms_norm_runs_as_one_kernel(opset, kernel, spelling):
    program = check(SPELLINGS[spelling], torch.randn(2, 3, 8), torch.randn(8), opset_version=opset)
    assert runtime_op_types(program)[kernel] == 1


def test_what_only_looks_like_rms_norm_is_left_alone():
    def model(x, y, w):
        other = y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
        cubes = x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)
        return rms(x, 0) * w, other * w, cubes * w, rms(x.double())

    program = check(model, *torch.randn(2, 8, 8), torch.randn(8), opset_version=23)
    assert "RMSNormalization" not in op_types(program)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


@pytest.mark.parametrize("head_axis", [1, 2])
@pytest.mark.parametrize("opset", [20, 23])
def test_rotary_embedding_after_a_norm(opset, head_axis):
    def model(q, k, angles):
        angles = torch.cat([angles, angles], -1)[None]
        tables = [(1.5 * table).unsqueeze(head_axis) for table in (angles.cos(), angles.sin())]
        return [rotary(rms(x.movedim(1, head_axis)), *tables) for x in (q, k)]

    def feed(batch, length):
        return *torch.randn(2, batch, 3, length, 8), torch.randn(length, 4)

    program = check(
        model,
        *feed(2, 5),
        replay=[feed(1, 1), feed(3, 7)],
        dynamic=[*[{0: DYNAMIC, 2: DYNAMIC}] * 2, {0: DYNAMIC}],
        opset_version=opset,
    )
    types = op_types(program)
    assert (types["RotaryEmbedding"], types["Neg"]) == (2 * (opset >= 23), 0)
    assert types["RMSNormalization"] + types["ReduceMean"] == 2


def test_tables_with_unequal_halves_get_no_rotary_node():
    program = check(rotary, torch.randn(2, 3, 5, 8), *torch.randn(2, 5, 8), opset_version=23)
    assert "RotaryEmbedding" not in op_types(program)


def test_what_only_looks_like_a_rotation_is_left_alone():
    def model(x, y, cos, sin):
        return (
            x * cos + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin,
            x * cos + torch.cat([-y[..., 4:], y[..., :4]], -1) * sin,
            x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin,
        )

    assert op_types(check(model, *torch.randn(2, 2, 3, 5, 8), *torch.randn(2, 5, 8)))["Neg"] == 3


def test_a_residual_is_not_fused_into_the_slow_kernel():
    program = check(
        lambda x, y, w: F.layer_norm(x + y, [8], w, w), *torch.randn(2, 2, 3, 8), torch.randn(8)
    )
    assert runtime_op_types(program) == {"Add": 1, "Reshape": 1, "LayerNormalization": 1}


def spelled_out_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh((2 / torch.pi) ** 0.5 * (x + cubic * torch.pow(x, 3.0))))


def test_gelu_that_is_spelled_out_becomes_one_node_and_a_near_miss_does_not():
    x = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([torch.nan, torch.inf, 1e20, -1e20])])
    assert op_types(check(spelled_out_gelu, x)) == {"Gelu": 1}
    assert "Gelu" not in op_types(check(lambda x: spelled_out_gelu(x, 0.0447), x))


def test_a_mask_that_provably_hides_nothing_costs_nothing():
    def model(q, start):
        mask = (torch.arange(start, start + q.shape[2]) + 0)[None, None, :, None] >= 0
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)

    q, dynamic = torch.randn(1, 2, 5, 4), [{2: torch.export.Dim.DYNAMIC}]
    assert "Range" not in op_types(check(lambda q: model(q, 0), q, dynamic=dynamic))
    assert "Range" in op_types(check(lambda q: model(q, -2), q, dynamic=dynamic))
