"""A graph's draws are held against PyTorch's own, by the Kolmogorov-Smirnov distance."""

import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from tests.support import DYNAMIC, EXACT, Function, check, export, op_types, run

COUNT = 20_000
#: Two samples of one distribution are further apart less than once in 10^9 times.
FURTHEST = (11 * 2 / COUNT) ** 0.5


@pytest.fixture(autouse=True)
def seeded():
    onnxruntime.set_seed(7)
    torch.manual_seed(7)


def distance(a, b):
    a, b = (x.flatten().double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    below_a, below_b = (torch.searchsorted(x, points, right=True) / len(x) for x in (a, b))
    return (below_a - below_b).abs().max().item()


def drawn(model, *args, **options):
    return run(export(model, *args, **options), *args)


DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand float16": lambda x: torch.rand_like(x, dtype=torch.float16),
    "uniform": lambda x: x.double().uniform_(-3, 5),
    "randn": torch.randn_like,
    "randn complex": lambda x: torch.randn(x.shape, dtype=torch.complex64).abs(),
    "normal in place": lambda x: x.clone().normal_(2, 3),
    "normal": lambda x: torch.normal(x, 4 * x),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.25),
    "exponential": lambda x: x.clone().exponential_(3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.long().geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(0.3 * x),
    "bernoulli of a number": lambda x: x.bool().bernoulli_(0.8),
    "bernoulli by default": lambda x: x.clone().bernoulli_(),
    "bernoulli of a tensor": lambda x: x.long().bernoulli_(0.1 * x[:1]),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint, high bits": lambda x: torch.randint_like(x, 2**61, dtype=torch.int64),
    "randint, low bits": lambda x: torch.randint(2**61, x.shape) % 16,
    "randint below a size": lambda x: torch.randint(x.shape[0], x.shape),
    "random": lambda x: x.to(torch.int8).random_(),
    "with replacement": lambda x: torch.tensor([0, 1, 5, 0, 2, 0.0]).multinomial(x.shape[0], True),
    "one of each row": lambda x: (x[:, None] * torch.arange(5)).multinomial(1),
    "second of each row": lambda x: (x[:, None] * torch.arange(5) ** 2).multinomial(3)[:, 1],
    "gamma": lambda x: torch._standard_gamma(0.3 * x),
    "dirichlet": lambda x: torch._sample_dirichlet(x[:, None] * torch.tensor([0.4, 2, 5]))[:, 1],
    "binomial, few": lambda x: torch.binomial(7 * x, 0.3 * x),
    "binomial": lambda x: torch.binomial(900 * x, 0.8 * x),
    "poisson, rare": lambda x: torch.poisson(0.7 * x),
    "poisson": lambda x: torch.poisson(1234.5 * x),
    "dropout": lambda x: F.dropout(x, 0.75),
    "native_dropout": lambda x: torch.native_dropout(x, 0.75, None)[0],
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, 0.1, 0.4, True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    program = export(DRAWS[name], torch.ones(9), dynamic=[{0: DYNAMIC}])
    (actual,), expected = run(program, torch.ones(COUNT)), DRAWS[name](torch.ones(COUNT))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert distance(actual, expected) < FURTHEST


def test_the_whole_range_of_int64():
    arguments = (torch.zeros(COUNT, dtype=torch.int64), -(2**63), None)
    op = getattr(torch.ops.aten.random, "from")
    assert distance(onnxscript_ops.evaluate(op, *arguments), op(*arguments)) < FURTHEST


def test_the_distance_tells_distributions_apart():
    assert distance(torch.randn(COUNT), 1.25 * torch.randn(COUNT)) > FURTHEST


def three_streams(x):
    return [torch.rand_like(x) for _ in range(3)]


def dependence(a, b, c):
    return distance((a.double() - 2 * b + c) % 1, torch.rand(COUNT))


def test_the_runtime_alone_gives_dependent_streams():
    assert dependence(*drawn(three_streams, torch.ones(COUNT), target="onnx")) > FURTHEST


@pytest.mark.parametrize("opset", [14, 22, 28])
def test_streams_are_independent(opset):
    a, b, c = drawn(three_streams, torch.ones(COUNT), opset_version=opset)
    assert distance(a, torch.rand(COUNT)) < FURTHEST
    assert dependence(a, b, c) < FURTHEST
    assert torch.corrcoef(torch.stack([a, b, c])).triu(1).abs().max() < 0.05


@pytest.mark.parametrize("opset", [20, 22])
def test_one_number_a_run_is_uniform(opset):
    program = export(torch.rand_like, torch.ones(1), opset_version=opset)
    session = onnxruntime.InferenceSession(ir.to_proto(program.model).SerializeToString())
    feed = {session.get_inputs()[0].name: torch.ones(1).numpy()}
    numbers = torch.tensor([session.run(None, feed)[0].item() for _ in range(COUNT)])
    assert distance(numbers, torch.rand(COUNT)) < FURTHEST
    assert torch.corrcoef(torch.stack([numbers[1:], numbers[:-1]]))[0, 1].abs() < 0.05


def test_first_draws_are_not_alike():
    firsts = torch.cat(drawn(lambda x: [torch.rand_like(x) for _ in range(12)], torch.ones(1)))
    assert firsts.std() > 0.1


def test_streams_differ_under_the_stock_exporter():
    x, table = torch.ones(COUNT), onnxscript_ops.translation_table()
    program = torch.onnx.export(
        Function(three_streams), (x,), custom_translation_table=table, verbose=False
    )
    assert dependence(*run(program, x)) < FURTHEST


def test_two_branches_draw_different_numbers():
    def model(x):
        return [torch.cond(x.sum() > 0, torch.rand_like, torch.clone, (x,)) for _ in range(2)]

    a, b = drawn(model, torch.ones(100))
    assert (a != b).all()


def test_the_open_end_is_never_reached():
    (x,) = drawn(lambda x: torch.rand_like(x, dtype=torch.bfloat16), torch.ones(COUNT))
    assert 0 <= x.min() < x.max() < 1


def test_permutations_and_samples_without_replacement_repeat_nothing():
    for picks in drawn(lambda x: (torch.randperm(50), x.multinomial(50)), 1 + torch.rand(50)):
        assert picks.sort().values.tolist() == list(range(50)) != picks.tolist()


def test_whole_channels_are_dropped():
    (y,) = drawn(lambda x: F.dropout2d(x, 0.5), torch.ones(8, 16, 3, 3))
    assert (y == y[..., :1, :1]).all()
    assert y.unique().tolist() == [0, 2]


def test_dropout_costs_nothing_in_evaluation():
    def model(x):
        return F.alpha_dropout(F.dropout2d(F.dropout(x, 0.5, False), 0.5, False), 0.5).relu()

    assert op_types(check(model, torch.randn(2, 3, 4, 5), **EXACT)) == {"Relu": 1}


def test_a_generator_is_refused():
    generator = torch.Generator()
    with pytest.raises(onnxscript_ops.ExportError, match="generator"):
        onnxscript_ops.evaluate(torch.ops.aten.rand.generator, [3], generator=generator)
