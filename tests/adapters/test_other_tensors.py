"""Packed sequences, sparse matrices, NumPy's arrays, flex_attention, `.data` and checkpoints."""

import numpy as np
import pytest
import torch
from torch import nn, randn, tensor
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from onnxscript_ops import ExportError, export
from tests import support
from tests.support import DYNAMIC

ROWS, BOTH = {0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}


def check_rows(model, *shape, **options):
    more = randn(shape[0] + 2, *shape[1:])
    return support.check(model, randn(shape), dynamic=[ROWS], replay=[[more]], **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.RNN(3, 4, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
        lambda: nn.LSTM(3, 4, proj_size=2, bidirectional=True),
    ],
)
def test_a_recurrent_network_over_packed_sequences(make):
    network = make().eval()

    def model(x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, hidden = network(packed)
        return pad_packed_sequence(y, batch_first=True, padding_value=7), network(packed, hidden)[1]

    replay = [(randn(2, 7, 3), tensor([1, 6])), (randn(1, 1, 3), tensor([1]))]
    example = randn(3, 5, 3), tensor([2, 5, 3])
    program = support.check(model, *example, dynamic=[BOTH, ROWS], replay=replay)
    assert "NonZero" not in support.op_types(program)
    if network.mode != "RNN_RELU" and not network.proj_size:
        assert "Loop" not in support.op_types(program)


def test_the_data_of_a_packed_sequence():
    network = nn.GRU(3, 4)

    def model(x, lengths):
        packed = pack_padded_sequence(x, lengths)
        y, _ = network(packed._replace(data=packed.data.tanh()))
        y.data.mul_(2)
        return packed.data, packed.batch_sizes, pad_packed_sequence(y, total_length=9)

    replay = [(randn(7, 2, 3), tensor([6, 1]))]
    support.check(model, randn(5, 3, 3), tensor([5, 3, 2]), dynamic=[BOTH, ROWS], replay=replay)


def test_lengths_in_a_list_leave_the_batch_dynamic():
    def model(x, lengths):
        return pad_packed_sequence(pack_padded_sequence(x, lengths.data.tolist(), True))

    replay = [(randn(2, 7, 3), tensor([6, 1]))]
    support.check(model, randn(3, 5, 3), tensor([5, 3, 2]), dynamic=[BOTH, ROWS], replay=replay)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence_of_pieces_that_the_data_sizes(side):
    def model(x, counts):
        return pad_sequence(x.split(counts.tolist()), side == "left", -1, side)

    support.check(model, randn(9, 2), tensor([2, 4, 3]), replay=[(randn(9, 2), tensor([8, 1, 0]))])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["from a list", "scripted", "traced"])
def test_other_ways_to_pack(how):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = nn.LSTM(3, 4)

        def forward(self, x, lengths):
            y, (hidden, _) = self.network(pack_padded_sequence(x, lengths, enforce_sorted=False))
            return pad_packed_sequence(y)[0], hidden

    model, example = Model().eval(), (randn(5, 3, 3), tensor([2, 5, 3]))
    given = {
        "from a list": lambda: lambda x, lengths: model(x, lengths.tolist()),
        "scripted": lambda: script(model),
        "traced": lambda: trace(model, example),
    }[how]()
    other = randn(5, 3, 3), tensor([4, 1, 2])
    assert_close(export(given, example)(*other), model(*other))


def sparse_matrix():
    return (randn(5, 5) * (torch.rand(5, 5) > 0.6)).to_sparse()


@pytest.mark.parametrize("held", ["buffer", "attribute", "csr"])
def test_products_with_a_sparse_constant(held):
    class Model(nn.Module):
        def forward(self, x):
            a = self.matrix
            return torch.sparse.mm(a, x.T), a @ x[0], x @ a.t(), torch.addmm(x.T, a, x.T, beta=2)

    model, matrix, x = Model(), sparse_matrix(), randn(4, 5)
    if held == "attribute":
        model.matrix = matrix
    else:
        model.register_buffer("matrix", matrix.to_sparse_csr() if held == "csr" else matrix)
    buffers = dict(model.named_buffers())
    assert_close(export(model, randn(3, 5), dynamic_shapes=(ROWS,))(x), model(x))
    assert dict(model.named_buffers()).keys() == buffers.keys()


def test_a_sparse_matrix_that_forward_builds():
    def model(x, edges, weights):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (x.shape[0],) * 2), x)

    def graph(nodes, edges):
        return randn(nodes, 3), torch.randint(nodes, (2, edges)), randn(edges)

    support.check(model, *graph(4, 9), dynamic=[ROWS, {1: DYNAMIC}, ROWS], replay=[graph(6, 5)])


def with_numpy(x):
    a = x.detach().cpu().numpy()
    a = np.concatenate([np.clip(a, -1, 1), a[:, ::2] * np.array([2.0, 3.0])], axis=1)
    a[:, 0] = np.linalg.norm(a, axis=1)
    wider = np.zeros((a.shape[0], 7))
    wider[:, 1:] = a
    a = wider
    a += a.mean(axis=0, keepdims=True)
    return (
        torch.from_numpy(a),
        torch.tensor(np.where(a > 0, a, 0).astype(np.float32)),
        x + np.tanh(x),
    )


def test_numpy_calls():
    check_rows(with_numpy, 3, 4)
    check_rows(lambda x: torch.as_tensor(np.asarray(x).T.sum(0)), 3, 4)


def test_a_call_that_needs_an_arrays_values_is_refused():
    import scipy.ndimage

    with pytest.raises(ExportError):
        export(lambda x: torch.from_numpy(scipy.ndimage.median_filter(x.numpy(), 3)), randn(5))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    slopes = tensor([0.5, 0.25, 0.1, 0.0])

    def model(q, k):
        mask = create_block_mask(
            lambda b, h, i, j: i > j, None, None, q.shape[2], k.shape[2], "cpu"
        )
        return flex_attention(
            q, k, -k, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, enable_gqa=True
        )

    def expected(q, k):
        distance = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
        bias = (slopes[:, None, None] * distance).masked_fill(distance >= 0, -torch.inf)
        return nn.functional.scaled_dot_product_attention(q, k, -k, bias, enable_gqa=True)

    axes = {0: DYNAMIC, 2: DYNAMIC}
    program = support.export(model, randn(3, 4, 5, 16), randn(3, 2, 7, 16), dynamic=[axes, axes])
    q, k = randn(2, 4, 9, 16), randn(2, 2, 6, 16)
    assert_close(program(q, k)[0], expected(q, k))


def test_data_is_read_written_and_set():
    def model(x):
        y, z = x + 1, x * 2
        y.data.mul_(3)
        z.data = y[:, :1].sin()
        return y.view(x.data.size(0), -1) - x.data.mean(), z + 1

    check_rows(model, 2, 3)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    layer = nn.Linear(3, 3)
    check_rows(lambda x: checkpoint(layer, x, use_reentrant=reentrant), 2, 3)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_tensor_from_a_list(layout):
    def model(x):
        nested = torch.nested.nested_tensor([x, x[::2] + 1, x[:1]], layout=layout).relu()
        return nested.to_padded_tensor(-1.0), *nested.unbind()

    others = [[randn(1, 3)], [randn(8, 3)]]
    support.check(model, randn(5, 3), replay=others, dynamic=[{0: support.DYNAMIC}])


def test_a_jagged_tensor_inside_forward():
    def model(values, offsets):
        nested = torch.nested.nested_tensor_from_jagged(values, offsets)
        y = nn.functional.linear(nested.relu() * 2, values[:3])
        return y.to_padded_tensor(-1.0, (2, 6, 3)), y.sum(1), y.softmax(1).values()

    support.check(model, randn(7, 3), tensor([0, 3, 7]), replay=[(randn(7, 3), tensor([0, 5, 7]))])
