"""Reductions, sorting and histograms."""

import torch

from tests.consistency.invariants import compared_by
from tests.consistency.samples import aten, call, samples


@samples(aten._is_all_true.default, aten._is_any_true.default)
def truth_tests(make):
    yield call(make(2, 3))
    yield call(make(4) == make(4))
    yield call(torch.ones(3, dtype=make.dtype))
    yield call(torch.zeros(3, dtype=make.dtype))


@samples(aten.norm.ScalarOpt_dtype)
def norm_in_another_dtype(make):
    yield call(make(3, 4), 3, dtype=torch.promote_types(make.dtype, torch.float64))
    yield call(make(5), None, dtype=make.dtype)


@samples(aten.norm.ScalarOpt_dim_dtype)
def norm_along_axes_in_another_dtype(make):
    yield call(make(3, 4), 1, [-1], True, dtype=torch.promote_types(make.dtype, torch.float64))
    yield call(make(2, 3, 4), -2, [0, 2], False, dtype=make.dtype)


@samples(aten._unique.default)
def unique(make):
    yield call(make(3, 2).repeat(2, 2), True, True)
    yield call(make(4).repeat(2))


@samples(aten.unique_consecutive.default)
def unique_slices(make):
    yield call(make(3, 2).repeat_interleave(2, 0), True, True, 0)
    yield call(make(2, 3).repeat_interleave(3, 1), dim=-1)
    yield call(make(3).repeat_interleave(2), False, True, 0)


@samples(aten.histogramdd.int_bins)
def histogramdd(make):
    yield call(make(20, 2), 3)
    yield call(make(4, 5, 2), 2, [-5.0, 5.0, -9.0, 2.0], make(4, 5, low=0), True)


def _ordered_ties(call, indices):
    """An unstable sort may give equal elements in any order."""
    x, dim = call["self"], call["dim"]
    if call.arguments.get("stable") or x.ndim == 0:
        return [indices]
    return [x.gather(dim, indices), indices.sort(dim).values]


compared_by(aten.argsort.default, aten.argsort.stable)(_ordered_ties)


@compared_by(aten.sort.default, aten.sort.stable)
def sort(call, values, indices):
    return [values, *_ordered_ties(call, indices)]
