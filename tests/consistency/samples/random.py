"""These are judged by shape and dtype. tests/ops/test_random.py tests the distributions."""

import torch

from tests.consistency.samples import aten, call, prims, samples


@samples(aten._standard_gamma.default, aten._sample_dirichlet.default, aten.poisson.default)
def of_positive_parameters(make):
    yield call(make(2, 3, low=1, high=9))
    yield call(make(0, 3))


@samples(aten.binomial.default)
def binomial(make):
    yield call(torch.full((2, 3), 7, dtype=make.dtype), make(2, 3, low=0, high=1))


@samples(aten.rrelu_with_noise_functional.default)
def rrelu_with_noise_functional(make):
    yield call(make(2, 3), make(2, 3))
    yield call(make(2, 3), make(2, 3), 0.1, 0.4, True)


@samples(aten.bernoulli.Tensor)
def bernoulli_of_a_tensor(make):
    yield call(make(2, 3), make(3, low=0, high=1, dtype=torch.float32))


@samples(aten.bernoulli.p)
def bernoulli_of_a_number(make):
    yield call(make(2, 3), 0.25)


@samples(aten.rand.generator)
def rand(make):
    yield call([2, 3], generator=None, dtype=make.dtype)


@samples(aten.rand_like.generator, aten.random.default)
def like_a_tensor(make):
    yield call(make(2, 3), generator=None)


@samples(getattr(aten.random, "from"))
def random_from(make):
    yield call(make(2, 3), 0, 2)
    yield call(make(2, 3), 1, None)


@samples(aten.random.to)
def random_to(make):
    yield call(make(2, 3), 2)


@samples(aten.randperm.default)
def randperm(make):
    yield call(5, dtype=make.dtype)
    yield call(0)


@samples(aten.randperm.generator)
def randperm_with_a_generator(make):
    yield call(5, generator=None, dtype=make.dtype)


def options(make):
    return {"dtype": make.dtype, "device": torch.device("cpu")}


@samples(prims.normal.default)
def normal(make):
    yield call([2, 3], mean=1.0, std=2.0, requires_grad=False, **options(make))


@samples(prims.uniform.default)
def uniform(make):
    yield call([2, 3], low=1.0, high=2.0, stride=[3, 1], **options(make))
