import itertools

import torch
import torch.nn.functional as F

from tests.consistency.samples import aten, call, samples


def small(make, *shape):
    return make(*shape, low=-1, high=1)


def flags(make, *shape):
    """A mask that hides some of each row, and never its first element."""
    mask = make(*shape, dtype=torch.bool)
    mask[..., 0] = False
    return mask


@samples(aten._weight_norm.default, aten._weight_norm_interface.default)
def weight_norm(make):
    yield call(make(3, 4, 2), make(3, 1, 1), 0)
    yield call(make(3, 4, 2), make(1, 1, 2), 2)


@samples(aten._weight_norm.default)
def weight_norm_over_other_axes(make):
    yield call(make(3, 4, 2), make(1, 4, 1), 1)
    yield call(make(3, 4), make(), -1)


@samples(aten._log_softmax_backward_data.default)
def log_softmax_backward(make):
    yield call(make(3, 4), small(make, 3, 4), 1, make.dtype)
    yield call(make(3, 4), small(make, 3, 4), 0, make.dtype)


@samples(aten._masked_softmax.default)
def masked_softmax(make):
    yield call(make(2, 3, 4, 4), flags(make, 4, 4), 3, 0)
    yield call(make(2, 3, 4, 4), flags(make, 2, 4), 3, 1)
    yield call(make(3, 5), flags(make, 3, 5), 1, 2)


def _plain_attention(query, key, value, *arguments, is_causal=False, scale=None):
    bias = next((x for x in arguments if isinstance(x, torch.Tensor)), None)
    return (F.scaled_dot_product_attention(query, key, value, bias, 0.0, is_causal, scale=scale),)


@samples(
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_fused_attention_overrideable.default,
    reference=_plain_attention,
)
def gpu_attention(make):
    yield call(*(small(make, 2, 2, 4, 8) for _ in range(3)))
    yield call(*(small(make, 2, 2, 4, 8) for _ in range(3)), is_causal=True, scale=0.5)


@samples(
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    reference=_plain_attention,
)
def gpu_attention_with_bias(make):
    yield call(*(small(make, 2, 2, 4, 8) for _ in range(3)), small(make, 2, 2, 4, 4), True)
    yield call(*(small(make, 2, 2, 4, 8) for _ in range(3)), None, False, is_causal=True)


def _projections(make):
    return [small(make, *shape) for shape in [(24, 8), (24,), (8, 8), (8,)]]


@samples(aten._native_multi_head_attention.default)
def multi_head_attention(make):
    x, y = small(make, 2, 3, 8), small(make, 2, 3, 8)
    yield call(x, x, x, 8, 2, *_projections(make))
    yield call(x, y, y, 8, 2, *_projections(make), flags(make, 2, 3), True, False, 1)
    yield call(x, x, x, 8, 4, *_projections(make), flags(make, 3, 3), True, True, 0)


@samples(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(make):
    for first, mask in [(False, ()), (True, (flags(make, 2, 2, 3, 3), 2))]:
        rest = [small(make, *shape) for shape in [(8,)] * 4 + [(6, 8), (6,), (8, 6), (8,)]]
        yield call(
            small(make, 2, 3, 8), 8, 2, *_projections(make), first, first, 1e-5, *rest, *mask
        )


def _recurrent_samples(network, cell, gates, states):
    def state(make, *shape):
        return [small(make, *shape) for _ in range(states)] if states > 1 else small(make, *shape)

    def weights(make, width, biased):
        shapes = [(gates * 4, width), (gates * 4, 4), *[(gates * 4,)] * 2 * biased]
        return [small(make, *shape) for shape in shapes]

    @samples(network)
    def of_network(make):
        one = weights(make, 3, False)
        yield call(
            small(make, 5, 2, 3), state(make, 1, 2, 4), one, False, 1, 0.0, False, False, False
        )
        two = list(itertools.chain(*(weights(make, width, True) for width in (3, 3, 8, 8))))
        yield call(small(make, 2, 5, 3), state(make, 4, 2, 4), two, True, 2, 0.0, False, True, True)

    @samples(cell)
    def of_cell(make):
        for biased in (False, True):
            yield call(small(make, 2, 3), state(make, 2, 4), *weights(make, 3, biased))


_recurrent_samples(aten.lstm.input, aten.lstm_cell.default, gates=4, states=2)
_recurrent_samples(aten.gru.input, aten.gru_cell.default, gates=3, states=1)
_recurrent_samples(aten.rnn_tanh.input, aten.rnn_tanh_cell.default, gates=1, states=1)
_recurrent_samples(aten.rnn_relu.input, aten.rnn_relu_cell.default, gates=1, states=1)

WINDOWS = [
    getattr(aten, f"{x}_window") for x in ("bartlett", "blackman", "hamming", "hann", "kaiser")
]


@samples(*(x.default for x in (*WINDOWS, aten.fft_fftfreq, aten.fft_rfftfreq)))
def of_length(make):
    for length in (1, 6, 5001):
        yield call(length, dtype=make.dtype)


@samples(*(window.periodic for window in WINDOWS))
def periodic_or_not(make):
    yield call(7, False, dtype=make.dtype)
    yield call(5000, True, dtype=make.dtype)


@samples(aten.hamming_window.periodic_alpha, aten.kaiser_window.beta)
def with_one_parameter(make):
    yield call(5000, False, 0.7, dtype=make.dtype)


@samples(aten.hamming_window.periodic_alpha_beta)
def with_two_parameters(make):
    yield call(5000, True, 0.7, 0.2, dtype=make.dtype)
