"""What Python computes from a dynamic size stays dynamic, whatever the example's sizes are."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.programs import equal_at, rows, stops_at_last
from tests.support import check

torch.manual_seed(0)
ATTENTION = nn.MultiheadAttention(8, 2, batch_first=True).eval()
LAYER = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
TABLE = torch.randn(16, 3)
NO_BRANCH = {"lacks": ["If", "ScatterElements"]}


def images(*sizes):
    return [[(1, 2, *size)] for size in sizes]


def pairs(*counts):
    return [[(a, 3), (b, 3)] for a, b in counts]


@equal_at([[(2, 1, 8)], [(3, 4, 8)], [(1, 1, 8)]], **NO_BRANCH)
def test_attention_traced_with_one_token(x):
    return ATTENTION(x, x, x)[0]


@equal_at([[(1, 5, 8)], [(3, 5, 8)]], **NO_BRANCH)
def test_an_encoder_layer_traced_at_batch_one(x):
    return LAYER(x)


@equal_at(rows(1, 4, 0), **NO_BRANCH)
def test_a_transpose_traced_with_one_row(x):
    return x.t().reshape(-1), x[None].permute(2, 0, 1).flatten(1)


@equal_at(rows(0, 4, 1), **NO_BRANCH)
def test_an_empty_example(x):
    return torch.cat([x, TABLE[:2]]).softmax(0)


@equal_at(rows(1, 4, 2))
def test_contiguous_copies_only_where_it_must(x):
    y = x * 1
    y.t().contiguous().add_(1)
    return y


@equal_at(rows(2, 3, 1, 5))
def test_reshape_copies_only_where_it_must(x):
    y = x * 1
    turned = y.t().reshape(-1, 3)
    y[0] = 2
    return turned * 1


@equal_at(pairs((5, 5), (1, 5), (5, 1), (2, 2)), **NO_BRANCH)
def test_sizes_that_are_equal_in_the_example_still_broadcast(x, y):
    z = x + y
    return z.mean(0) * z.shape[0] + x.shape[0] - 2 * y.shape[0]


@equal_at(pairs((4, 4), (1, 3), (5, 1)), **NO_BRANCH)
def test_a_difference_of_sizes_that_is_zero_in_the_example(x, y):
    z, extra = x + y, x.shape[0] - y.shape[0]
    return z * extra, z + extra * 0.5


@equal_at(rows(4, 1, 2, 3, 5))
def test_the_remainder_of_a_float(x):
    return (x + 1 if x.shape[0] / 2 % 1 > 0 else x) * int(x.shape[0] % 1.7)


@equal_at(pairs((1, 5), (5, 5), (4, 1)), **NO_BRANCH)
def test_a_size_that_broadcasts_in_the_example(x, y):
    return (x * y).reshape(-1)


def test_a_dozen_sizes_that_broadcast_in_one_call():
    example = [torch.randn(3), *torch.randn(12, 1)]
    other = [torch.randn(5), *torch.randn(12, 1)]
    check(lambda *xs: sum(torch.broadcast_tensors(*xs)), *example, dynamic=True, replay=[other])


@equal_at(pairs((4, 4), (2, 7), (1, 1)), **NO_BRANCH)
def test_unrelated_sizes_that_are_equal_in_the_example(x, y):
    return (x @ y.t()).view(x.shape[0] * y.shape[0]), y.new_ones(x.shape[0])


@equal_at(images((8, 8), (13, 16), (2, 3)), **NO_BRANCH)
def test_int_of_a_ratio(x):
    return F.interpolate(x, size=(int(x.shape[2] / 2), int(x.shape[3] / 2)))


@equal_at(rows(16, 9, 1, 10), **NO_BRANCH)
def test_int_of_a_root(x):
    side = int(x.shape[0] ** 0.5)
    return x[: side * side].view(side, side, 3), x[: int(math.sqrt(len(x)))]


@equal_at(rows(8, 15, 1), **NO_BRANCH)
def test_len(x):
    return x[::2].sum(0) / len(x[::2])


@equal_at(images((8, 8), (4, 40), (9, 16)))
def test_min_of_a_float_and_a_ratio(x):
    return x * min(1.0, 16 / x.shape[3]) + max(x.shape[2:])


@equal_at(rows(8, 1, 9, 16, 1000))
def test_logarithms_and_roundings(x):
    n = x.shape[0]
    padded = F.pad(x, (0, 0, 0, 2 ** math.ceil(math.log2(n)) - n))
    return padded * math.log(n) + round(n / 4) + math.floor(n * 0.3) + float(n) ** -0.5


@equal_at(images((8, 6), (3, 5)), **NO_BRANCH)
def test_numpy_on_sizes(x):
    count = int(np.prod(x.shape[1:]))
    return x.view(-1, count) / float(np.sqrt(x.shape[3])) + int(np.ceil(x.shape[2] / 3))


@equal_at(images((8, 6), (3, 5)), **NO_BRANCH)
def test_sizes_that_pass_through_containers(x):
    h, w = map(int, x.shape[2:])
    quotient, remainder = divmod(h * w, 4)
    sizes = {"flat": list(x.size())[:2] + [math.prod((h, w))]}
    return x.view(*sizes["flat"])[..., remainder:] * quotient * x.shape[2:].numel()


@equal_at(images((8, 6), (3, 5)))
def test_a_tensor_made_of_sizes(x):
    return torch.tensor([x.shape[2], x.shape[3]]) * 2, torch.tensor(x.shape[2:]).float().prod()


@equal_at(images((8, 6), (3, 5)))
def test_a_size_in_a_message_decides_nothing(x):
    message = f"{x.shape[2]} rows of {x.shape}"
    assert x.ndim == 4, message
    return x + 1


@equal_at(rows(6, 3, 5, 8))
def test_a_negative_power(x):
    return x * 2 ** (x.shape[0] - 5) + x.shape[0] ** -1


@equal_at(rows(6, 7, 9))
def test_a_piece_of_a_split_that_is_not_always_the_last(x):
    return x.split(x.shape[0] // 2)[1] * 1


@equal_at(rows(6, 7, 2))
def test_the_pieces_of_a_chunk(x):
    first, second = x.chunk(2)
    return first * 1, second * 1


@equal_at(rows(6, 5, 7, 1))
def test_the_last_piece_and_their_number(x):
    return x.split(3)[-1] * len(torch.chunk(x, 4))


@stops_at_last(rows(6, 5, 7), warning="== 2")
def test_pieces_that_python_keeps_are_counted(x):
    return [*x.split(3)]


@equal_at([[(4, 5, 3)], [(2, 3, 6)]])
def test_sizes_in_subscripts(x):
    a, b, c = x.shape
    y, at = x.clone(), torch.tensor([0, 1])
    y[a - 1] = 2
    y[at, ..., c // 2] = x[0, :, 1]
    y[..., None, b - 2, x[0, 0] > 0] += 1
    return y, x[at, b // 2, at], x[[0, a - 1]], x[x[..., 0] > 0, : c - 1], x[x[:, 0, 0].argmax(), 1]


@equal_at(rows(6, 2, 1))
def test_a_diagonal_shorter_than_the_examples(x):
    return x.clone().fill_diagonal_(7)


@equal_at(rows(4, 16, 1), **NO_BRANCH)
def test_a_slice_of_a_table(x):
    return x + TABLE[: x.shape[0]]


@equal_at(rows(4, 9, 1, 0), **NO_BRANCH)
def test_slices_that_the_example_does_not_fill(x):
    return x[:6] * x[:6].shape[0], x[-6:].sum(0) * len(x[2:]), x[1:-1:2]


@equal_at(rows(9, 4, 1), **NO_BRANCH)
def test_a_slice_that_the_example_fills(x):
    window = x[:6]
    return window.reshape(window.shape[0] * 3)


@stops_at_last(rows(4, 2, 1), warning="!= 1")
def test_squeeze_cannot_change_a_rank(x):
    return x.squeeze().sum(0)


@equal_at(images((9, 8), (16, 7), (1, 1)), **NO_BRANCH)
def test_same_padding_many_times(x):
    for _ in range(8):
        h, w = (max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:])
        x = F.avg_pool2d(F.pad(x, (w // 2, w - w // 2, h // 2, h - h // 2)), 3, 2)
    return x


@equal_at(rows(40, 7, 90), **NO_BRANCH)
def test_many_chained_slices(x):
    for _ in range(30):
        x = x[1:][: x.shape[0] - 1]
    return x


@equal_at([[(2, 7), torch.tensor([3, 5])], [(2, 7), torch.tensor([7, 1])]])
def test_sizes_from_data(x, lengths):
    a, b = lengths.tolist()
    resized = F.interpolate(x[None], size=int(lengths.sum()), mode="linear")
    return x[:, : lengths.max().item()], torch.ones(a * b).reshape(a, b), resized


@equal_at([[(6,)], [torch.ones(6)], [-torch.ones(6)]])
def test_a_mask_decides_a_length(x):
    kept = x[x > 0]
    return kept[:3], torch.arange(len(kept)), kept.new_zeros(kept.numel(), 2)


def _filtered_by_itself(x):
    filters = x[:, :, :2, :2].reshape(-1, 1, 2, 2)
    return F.conv2d(x.flatten(0, 1)[None], filters, None, 2, 1, groups=x.shape[0] * 2)


def _grid(x, align_corners):
    return F.affine_grid(TABLE[:2].expand(x.shape[0], 2, 3), x.size(), align_corners)


def _halves(x):
    return tuple(math.ceil(n / 2) + 1 for n in x.shape[2:])


ARGUMENTS = {
    "linspace": lambda x: (torch.linspace(-1, len(x), x.shape[3]), torch.linspace(2, 9, len(x))),
    "logspace": lambda x: torch.logspace(0, 1, steps=x.shape[3]),
    "windows": lambda x: (torch.hann_window(len(x)), torch.hamming_window(x.shape[3], False)),
    "frequencies": lambda x: (torch.fft.fftfreq(x.shape[3]), torch.fft.rfftfreq(x.shape[2], 0.5)),
    "one_hot": lambda x: F.one_hot(x.argmax(3), x.shape[3]),
    "indices": lambda x: (torch.triu_indices(*x.shape[2:], 1), torch.tril_indices(*x.shape[2:])),
    "affine_grid": lambda x: (_grid(x, True), _grid(x, False)),
    "scale": lambda x: F.scaled_dot_product_attention(x, x, x, scale=math.log(x.shape[2])),
    "groups": _filtered_by_itself,
    "global pooling": lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool1d(x[0], x.size(3))),
    "max pooling": lambda x: F.max_pool2d(x, _halves(x), 2, 1, ceil_mode=True),
    "average pooling": lambda x: (
        F.avg_pool2d(x, _halves(x), padding=1, ceil_mode=True),
        F.avg_pool2d(x, _halves(x), 2, 1, count_include_pad=False),
    ),
    "ranges": lambda x: (x[range(len(x)), 0], x[..., list(range(0, x.shape[3], 2))]),
    "repeated lists": lambda x: (torch.cat([x.sum(0)] * len(x)), torch.tensor([0.5] * x.shape[3])),
    "constructors": lambda x: (x.new_tensor(x.shape[2:]), torch.FloatTensor([x.shape[2], 1])),
    "numbers": lambda x: x * math.hypot(*x.shape[2:]) if (x.shape[2] / 2).is_integer() else x,
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_that_is_computed_from_sizes(name):
    equal_at([[(1, 2, 6, 8)], [(2, 2, 9, 5)], [(3, 2, 4, 4)]])(ARGUMENTS[name])()
