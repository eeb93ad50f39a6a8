import torch

from tests.consistency.samples import aten, call, prims, samples


@samples(aten.lift.default, aten._lazy_clone.default)
def unchanged(make):
    yield call(make(2, 3))
    yield call(make())


@samples(aten._reshape_alias.default)
def reshape_alias(make):
    yield call(make(2, 6), [3, 4], [4, 1])


@samples(aten.moveaxis.int)
def moveaxis(make):
    yield call(make(2, 3, 4), 0, -1)
    yield call(make(2, 3, 4), -1, 1)


@samples(aten.view.dtype, prims.view_of_dtype.default)
def view_dtype(make):
    if make.dtype.is_complex:
        yield call(make(2, 3), make.dtype.to_real())
    elif make.dtype in (torch.float32, torch.float64):
        yield call(make(3, 4), make.dtype.to_complex())
    elif not make.dtype.is_floating_point:
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            yield call(make(2, 8), dtype)


@samples(prims.iota.default)
def iota(make):
    options = {"dtype": make.dtype, "device": torch.device("cpu"), "requires_grad": False}
    yield call(5, start=2, step=3, **options)
    yield call(4, start=9, step=-2, **options)
    yield call(0, start=0, step=1, **options)


@samples(prims.broadcast_in_dim.default)
def broadcast_in_dim(make):
    yield call(make(3, 1), [2, 3, 4, 5], [1, 3])
    yield call(make(), [2], [])


@samples(prims.collapse.default, prims.collapse_view.default)
def collapse(make):
    yield call(make(2, 3, 4), 0, 1)
    yield call(make(2, 3, 4), 2, 2)


@samples(prims.copy_strided.default)
def copy_strided(make):
    yield call(make(2, 3), [1, 2])


@samples(prims.split_dim.default)
def split_dim(make):
    yield call(make(2, 12), 1, 3)
