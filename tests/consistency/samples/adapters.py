"""Operators that a capture meets only in derivatives and in jagged tensors."""

import math

import torch

from tests.consistency.samples import aten, call, samples


@samples(aten._cdist_backward.default)
def cdist_backward(make):
    if make.dtype in (torch.float32, torch.float64):
        a, b = make(2, 3, 4), make(2, 5, 4)
        b[:, 0] = a[:, 0]
        for p in (2.0, 1.0, 0.0, 0.5, 3.0, math.inf):
            yield call(make(2, 3, 5), a, b, p, aten._cdist_forward(a, b, p, 2))


@samples(aten._jagged_to_padded_dense_forward.default)
def jagged_to_padded(make):
    yield call(make(7, 3), [torch.tensor([0, 3, 3, 7])], [5], 1.0)
    yield call(make(7, 2), [torch.tensor([0, 2, 7])], [3])


@samples(aten._padded_dense_to_jagged_forward.default)
def padded_to_jagged(make):
    yield call(make(3, 5, 2), [torch.tensor([0, 3, 3, 7])], 7)
    yield call(make(2, 4, 3), [torch.tensor([0, 4, 5])])


@samples(aten._efficientzerotensor.default, reference=torch.zeros)
def zero_tangent(make):
    yield call([2, 3], dtype=make.dtype)
