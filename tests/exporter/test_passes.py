"""Clean-up makes the graph smaller, and changes no result."""

import torch
import torch.nn.functional as F
from parameterized import parameterized
from torch import nn

from tests import support
from tests.support import DYNAMIC, EXACT, check, op_types


def test_a_small_epsilon_stays():
    check(lambda x: (x + 1e-8, x * (1 + 1e-6)), torch.tensor([0.0, 1e-9, 3.0]), **EXACT)


def test_negative_zero_is_not_zero():
    def model(x):
        return 1 / (x * 0.0), 1 / (x * -0.0), x / torch.tensor(-0.0), x / torch.tensor(0.0)

    check(model, torch.tensor([1.0, -2.0]), **EXACT)


@parameterized.expand([(torch.bfloat16,), (torch.float16,), (torch.int8,), (torch.bool,)])
def test_a_narrowing_round_trip_rounds_inputs_constants_and_weights(dtype):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.table = nn.Parameter(100 * torch.rand(16)), 100 * torch.rand(16)

        def forward(self, x):
            return [y.to(dtype).float() + x for y in (x, self.table, self.weight)]

    check(Model(), 100 * torch.rand(16), **EXACT)


def test_a_widening_round_trip_is_dropped():
    program = check(lambda x: x.double().float().sin(), torch.randn(3))
    assert op_types(program) == {"Sin": 1}


def test_common_dead_and_constant_nodes_go_unless_optimize_is_off():
    def model(x):
        x.cos()
        return x.sin() + x.sin() * torch.arange(3.0).exp()

    x = torch.randn(3)
    assert op_types(check(model, x)) == {"Sin": 1, "Mul": 1, "Add": 1}
    plain = op_types(check(model, x, optimize=False))
    assert (plain["Sin"], plain["Exp"]) == (2, 1)


def test_equal_random_calls_are_not_merged():
    program = support.export(lambda x: torch.rand_like(x) - torch.rand_like(x), torch.ones(100))
    assert support.run(program, torch.ones(100))[0].std() > 0.2


def test_chains_of_reshapes_and_transposes_collapse():
    def model(x):
        y = x.flatten(1).unsqueeze(1).view(x.shape[0], 4, 3)
        return y.transpose(0, 1).permute(2, 1, 0).transpose(0, 1)

    program = check(
        model, torch.randn(2, 3, 4), replay=[(torch.randn(0, 3, 4),)], dynamic=[{0: DYNAMIC}]
    )
    assert op_types(program) == {"Reshape": 1, "Transpose": 1}


def test_a_size_is_read_once():
    def model(x):
        return [x.new_ones(x.shape[0] + 1, 2) * (x + n).sum() for n in (1, 2, 3)]

    assert op_types(check(model, torch.randn(4), dynamic=True))["Shape"] == 1


def test_a_large_constant_is_not_stored():
    program = check(lambda x: x + torch.ones(300, 300).tril(), torch.randn(300))
    assert program.model_proto.ByteSize() < 10_000


def conv_and_norm(**options):
    model = nn.Sequential(nn.Conv2d(4, 6, 3, **options), nn.BatchNorm2d(6), nn.ReLU()).eval()
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data.uniform_(0.5, 2)
    return model


@parameterized.expand([({},), ({"bias": False, "groups": 2},)])
def test_batch_norm_folds_into_the_convolution_before_it(options):
    program = check(conv_and_norm(**options), torch.randn(2, 4, 5, 5))
    assert op_types(program) == {"Conv": 1, "Relu": 1}


def test_batch_norm_stays_where_the_convolution_is_used_elsewhere():
    conv, norm, _ = conv_and_norm()
    program = check(lambda x: norm(conv(x)) + conv(x), torch.randn(2, 4, 5, 5))
    assert op_types(program)["BatchNormalization"] == 1


@parameterized.expand([(torch.float16,), (torch.bfloat16,)])
def test_the_standard_target_keeps_half_types(dtype):
    def model(x, w):
        return F.softmax((x @ w + x).tanh() * 2, -1)

    x, w = torch.randn(2, 4, 4).to(dtype)
    types = op_types(support.export(model, x, w, target="onnx"))
    assert types == dict.fromkeys(["MatMul", "Add", "Tanh", "Mul", "Softmax"], 1)


@parameterized.expand([(torch.float16,), (torch.bfloat16,)])
def test_weights_stay_in_their_stored_type(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype)
    program = check(model, torch.randn(2, 3, 8).to(dtype), rtol=0.05, atol=0.05)
    weights = [
        value for value in program.model.graph.initializers.values() if value.shape[-1:] == (8,)
    ]
    assert len(weights) == 4
    assert {value.const_value.raw.dtype for value in weights} == {dtype}
