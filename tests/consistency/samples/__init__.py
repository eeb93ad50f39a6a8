"""Samples for the overloads that OpInfo does not reach, one module for each family.

    @samples(aten.hardtanh_backward.default)
    def hardtanh_backward(make):
        yield call(make(2, 3), make(2, 3), -1.0, 1.0)
        yield call(make(), make(), 0.0, 6.0)

The function is run for each dtype. Calls that PyTorch rejects are left out.
"""

import collections
import functools
import importlib
import pkgutil

import torch

aten, prims = torch.ops.aten, torch.ops.prims

_generators = collections.defaultdict(list)


def samples(*overloads, reference=None):
    """Register a generator of calls that suit each of the overloads.

    For an overload that PyTorch cannot run on a CPU, `reference` takes the same arguments and
    gives the same results, or the first few of them.
    """

    def register(generator):
        for op in overloads:
            _generators[op].append((generator, reference))
        return generator

    return register


def call(*args, **kwargs):
    return list(args), kwargs


class Make:
    """Makes random tensors: from -9 to 9 and of the dtype under test, unless told otherwise."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __call__(self, *shape, low=None, high=None, dtype=None):
        dtype = dtype or self.dtype
        return torch.testing.make_tensor(shape, dtype=dtype, device="cpu", low=low, high=high)


@functools.cache
def generators():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return dict(_generators)
