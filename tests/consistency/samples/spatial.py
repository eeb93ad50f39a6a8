import torch

from tests.consistency.samples import aten, call, samples


@samples(aten._adaptive_avg_pool2d_backward.default)
def adaptive_avg_pool2d_backward(make):
    yield call(make(2, 2, 3, 4), make(2, 2, 7, 8))
    yield call(make(2, 5, 1), make(2, 3, 4))


@samples(aten.avg_pool2d_backward.default)
def avg_pool2d_backward(make):
    x = make(2, 2, 6, 7)
    for options in [(True, True, None), (True, False, None), (False, True, 5)]:
        settings = ([3, 2], [2, 3], [1, 1], *options)
        yield call(make(*aten.avg_pool2d(x.real.float(), *settings).shape), x, *settings)


@samples(aten.max_pool3d_with_indices_backward.default)
def max_pool3d_with_indices_backward(make):
    x, settings = make(2, 2, 4, 3, 5), ([2, 2, 3], [1, 2, 1], [1, 0, 1], [1, 1, 1], True)
    indices = aten.max_pool3d_with_indices(x.real.float(), *settings)[1]
    yield call(make(*indices.shape), x, *settings, indices)


@samples(aten.conv_tbc.default)
def conv_tbc(make):
    yield call(make(5, 2, 3), make(2, 3, 4), make(4))
    yield call(make(5, 2, 3), make(3, 3, 4), make(4), 2)


@samples(aten.convolution_backward.default)
def convolution_backward(make):
    wanted = [True] * 3
    settings = ([2, 3], [1, 0], [1, 2], False, [0, 0], 2)
    yield call(make(2, 6, 3, 2), make(2, 4, 6, 8), make(6, 2, 3, 2), [6], *settings, wanted)
    settings = ([2], [1], [3], True, [2], 2)
    yield call(make(2, 6, 12), make(2, 4, 5), make(4, 3, 2), [6], *settings, wanted)


@samples(aten.col2im.default)
def col2im(make):
    yield call(make(2, 12, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1])
    yield call(make(6, 6), [5, 4], [3, 2], [1, 2], [1, 1], [2, 3])


@samples(aten._upsample_bicubic2d_aa.default, aten._upsample_lanczos2d_aa.default)
def antialiased(make):
    yield call(make(2, 3, 9, 4), [4, 7], False)
    yield call(make(1, 2, 9, 4), [5, 6], False, 0.6, 1.7)
    yield call(make(1, 2, 9, 4), [3, 4], True)


@samples(aten._upsample_bicubic2d_aa.vec, aten._upsample_lanczos2d_aa.vec)
def antialiased_vec(make):
    yield call(make(2, 3, 9, 4), [4, 7], False, None)
    yield call(make(1, 2, 9, 4), None, False, [0.6, 1.7])


@samples(aten.affine_grid_generator.default)
def affine_grid_generator(make):
    if make.dtype.is_floating_point:  # torch.nn.functional.affine_grid takes nothing else
        yield call(make(2, 2, 3), [2, 3, 4, 5], False)
        yield call(make(2, 3, 4), [2, 1, 3, 1, 2], True)


def scales(make, count):
    return make(count, low=0.05, high=0.5, dtype=torch.float32)


def zero_points(make, count, dtype=torch.int32):
    return make(count, low=0, high=9, dtype=dtype)


@samples(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine_cachemask.default,
)
def fake_quantize_per_tensor(make):
    yield call(make(3, 4), 0.05, 100, 0, 255)
    yield call(make(), 0.7, -1, -8, 7)
    yield call(make(5), 1e-3, 0, -4000, 4000)


@samples(aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize_with_tensors(make):
    yield call(make(3, 4), scales(make, 1), zero_points(make, 1), 0, 127)


@samples(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if_enabled(make):
    yield call(make(3, 4), scales(make, 1), zero_points(make, 1), torch.tensor([1]), 0, 127)
    yield call(make(3, 4), scales(make, 1), zero_points(make, 1), torch.tensor([0]), 0, 127)


@samples(
    aten.fake_quantize_per_channel_affine.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
)
def fake_quantize_per_channel(make):
    yield call(make(2, 3, 4), scales(make, 3), zero_points(make, 3), 1, -128, 127)
    yield call(make(4, 3), scales(make, 4), zero_points(make, 4, torch.float32), 0, 0, 15)


@samples(aten._fake_quantize_learnable_per_tensor_affine.default)
def fake_quantize_learnable_per_tensor(make):
    yield call(make(3, 4), scales(make, 1), zero_points(make, 1, torch.float32), 0, 255)


@samples(aten._fake_quantize_learnable_per_channel_affine.default)
def fake_quantize_learnable_per_channel(make):
    yield call(make(3, 4), scales(make, 4), zero_points(make, 4, torch.float32), 1, 0, 255)
