import pytest
import torch
from torch import nn

from tests.support import DYNAMIC, check, export, op_types, run

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with proj")

ANY_LENGTH_AND_BATCH = [{0: DYNAMIC, 1: DYNAMIC}]


def check_at_any_size(network, dtype=torch.float32, **options):
    first, *others = (torch.randn(*sizes, 4, dtype=dtype) for sizes in [(2, 5), (1, 1), (7, 3)])
    replay = [(x,) for x in others]
    return check(network.to(dtype), first, replay=replay, dynamic=ANY_LENGTH_AND_BATCH, **options)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
)
def test_each_layer_is_one_node(kind, options):
    types = op_types(check_at_any_size(kind(4, 6, **options)))
    assert types[kind.__name__] == options.get("num_layers", 1)
    assert "Loop" not in types


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_float64_keeps_its_precision(kind):
    check_at_any_size(kind(4, 6, bidirectional=True), torch.float64, rtol=1e-12, atol=1e-12)


def test_projections():
    check_at_any_size(nn.LSTM(4, 6, 2, proj_size=3, bidirectional=True), opset_version=14)


def test_relu_passes_nan_on():
    x = torch.randn(3, 2, 4)
    x[1, 0, 0] = torch.nan
    check(nn.RNN(4, 6, nonlinearity="relu"), x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_empty_batch_does_not_abort_the_runtime(kind):
    empty = (torch.randn(3, 0, 4),)
    check(kind(4, 6), torch.randn(3, 2, 4), replay=[empty], dynamic=ANY_LENGTH_AND_BATCH)


def test_given_state_and_no_batch_axis():
    check(nn.LSTM(4, 6, 2), torch.randn(5, 4), (torch.randn(2, 6), torch.randn(2, 6)))


def test_dropout_between_layers_only_in_training():
    network, x = nn.GRU(4, 6, 2, dropout=0.5), torch.randn(5, 2, 4)
    assert "Dropout" not in op_types(export(network, x))

    def training(x, *weights):
        return torch.gru(x, x.new_zeros(2, 2, 6), weights, True, 2, 0.5, True, False, False)

    inputs = x, *(weight.detach() for weight in network.parameters())
    _, dropped = run(export(training, *inputs), *inputs)
    _, whole = network.eval()(x)
    torch.testing.assert_close(dropped[0], whole[0])
    assert not torch.allclose(dropped[1], whole[1], atol=1e-3)
