"""Where PyTorch rejects an index the graph stops, and elsewhere it gives the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.ao.nn import quantized

from onnxscript_ops import runtimes
from tests import support

X = torch.linspace(0.1, 1.6, 16).reshape(4, 4)
#: Functions of X and of two indices, which are 1 and 2 in the example.
CALLS = {
    "embedding": lambda x, i: F.embedding(i.int(), x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "offsets": lambda x, i: F.embedding_bag(tensor([0, 1, 2]), x, i - 1),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "one_hot of a size": lambda x, i: F.one_hot(i, 2 * i[1].item()),
    "gather": lambda x, i: x.gather(0, i[None]),
    "gather rows": lambda x, i: x[None].gather(1, i[None, :, None].expand(1, 2, 4)),
    "take_along_dim": lambda x, i: x[0].take_along_dim(i),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_select of a scalar": lambda x, i: x[0, 0].index_select(0, i[:1] - 1),
    "range": lambda x, i: x[torch.arange(i[0].abs().item())],
    "range of a mask": lambda x, i: (x > 1)[torch.arange(i[0].abs().item())],
    "narrow": lambda x, i: x.narrow(0, i[0].item(), 2),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add rows": lambda x, i: x.scatter_add(0, i[:, None].expand(2, 4), x),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, None, :2], i[None, None], 2),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, ignore_index=-4),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "multilabel": lambda x, i: F.multilabel_margin_loss(x[0], torch.cat([tensor([0, -1]), i])),
    "ctc_loss": lambda x, i: F.ctc_loss(x[:, None], tensor([[1, 2]]), i[:1], tensor([1])),
    "bincount": lambda x, i: torch.bincount(i),
    "repeat_interleave": lambda x, i: x[:2].repeat_interleave(i, 0, output_size=3),
    "segment_reduce": lambda x, i: torch.segment_reduce(x[0, :3], "sum", lengths=i),
    "sorter": lambda x, i: torch.searchsorted(x[0, :2], x[1], sorter=i % 2 - (i < 0) * 2),
    "pivots": lambda x, i: torch.lu_unpack(x[:2, :2], i.int())[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_the_graph_stops_where_pytorch_raises(name):
    function, rejected = CALLS[name], 0
    program = support.export(function, X, tensor([1, 2]))
    run = support.loaded(program)
    for first in (-5, -4, -1, 1, 3, 4, 5):
        index = tensor([first, 2])
        try:
            expected = function(X, index)
        except (IndexError, RuntimeError):
            rejected += 1
            with pytest.raises(runtimes.RunError):
                run(X, index)
        else:
            torch.testing.assert_close(run(X, index)[0], expected)
    assert rejected and not [x for x in program.assumptions if not x.raises]


def test_a_quantized_embedding_stops_at_a_negative_token():
    program = support.check(quantized.Embedding(4, 4), tensor([1, 2]))
    with pytest.raises(runtimes.RunError):
        support.run(program, tensor([-1, 2]))


def test_indices_that_cannot_be_negative_cost_nothing():
    def model(x):
        return x.gather(1, x.argmax(1, keepdim=True)), F.embedding(torch.arange(len(x)), x)

    program = support.check(model, X, dynamic=[{0: support.DYNAMIC}])
    assert "Less" not in support.op_types(program)


def test_an_embedding_needs_no_check_and_the_textbook_graph_no_guard():
    layer, tokens = torch.nn.Embedding(4, 2), tensor([1, 2])
    assert "ScatterElements" not in support.op_types(support.export(layer, tokens))
    assert support.op_types(support.export(layer, tokens, assume_finite=True)) == {"Gather": 1}
