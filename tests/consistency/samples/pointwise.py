import torch

from tests.consistency.samples import aten, call, prims, samples

DTYPES = (torch.bool, torch.float16, torch.float64)


@samples(aten.to.other)
def to_other(make):
    for dtype in DTYPES:
        yield call(make(2, 3), make(4, dtype=dtype))
    yield call(make(), make(1), False, True)


@samples(prims.convert_element_type.default)
def convert_element_type(make):
    for dtype in DTYPES:
        yield call(make(2, 3), dtype)
