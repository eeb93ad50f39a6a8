from tests.consistency.samples import aten, call, samples


@samples(aten.sym_size.int)
def sym_size(make):
    yield call(make(2, 3), -1)
    yield call(make(0, 4), 0)


@samples(aten.sym_numel.default)
def sym_numel(make):
    yield call(make(2, 3))
    yield call(make())


@samples(aten.sym_stride.int)
def sym_stride(make):
    yield call(make(2, 3, 4), 0)
    yield call(make(2, 3), -1)
