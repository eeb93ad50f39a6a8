import pytest
import torch
import torch.nn.functional as F

from tests.support import DYNAMIC, EXACT, check, op_types

IMAGE = [{0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC}]


def with_edge_values(*size, dtype=torch.float32):
    """Ties, NaN, the lowest finite number, and windows of nothing but -inf."""
    inf, lowest = torch.inf, torch.finfo(dtype).min
    values = torch.tensor([torch.nan, inf, lowest, lowest, 1, 1, -2, *[-inf] * 18], dtype=dtype)
    return values[torch.randint(len(values), size, generator=torch.Generator().manual_seed(0))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_maxima_and_their_indices_at_edge_values(dtype):
    def model(x):
        return (
            F.max_pool2d(x, 2),
            F.max_pool2d(x.relu() if dtype == torch.float64 else x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, 2, 3, 1, dilation=2, ceil_mode=True, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            F.adaptive_max_pool2d(x, 1, return_indices=True),
        )

    # With 16 channels, ONNX Runtime takes its blocked kernels.
    finite = torch.randn(2, 16, 8, 7).round().to(dtype)
    check(model, with_edge_values(2, 16, 8, 7, dtype=dtype), replay=[(finite,)], **EXACT)


def test_windows_of_nothing_but_minus_infinity():
    check(lambda x: F.max_pool2d(x, 2), torch.full((1, 16, 4, 4), -torch.inf))


def test_the_guard_is_short_after_relu():
    program = check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), with_edge_values(1, 16, 6, 6))
    assert op_types(program).total() <= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_zero_padding_is_not_taken_for_the_padding_of_the_pool(dtype):
    x = torch.randint(-9, -1, (1, 2, 4, 4)).to(dtype)
    check(lambda x: F.max_pool2d(F.pad(x, [1, 1, 1, 1]), 2), x, **EXACT)


@pytest.mark.parametrize("opset", [14, 22])
def test_ceil_mode_at_every_remainder(opset):
    def model(x):
        return (
            F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 3, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, 3, 1, ceil_mode=True, divisor_override=5),
        )

    replay = [(torch.randn(1, 2, n, n + 1),) for n in (1, 2, 3, 4, 5)]
    check(model, torch.randn(2, 2, 13, 14), replay=replay, dynamic=IMAGE, opset_version=opset)


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-1.20"])
def test_forms_that_an_old_runtime_gets_wrong(target):
    def model(x):
        means = F.avg_pool2d(F.pad(x, [1, 0]), 3, 1, 1, count_include_pad=False)
        return means, F.max_pool2d(x.masked_fill(x < 1, -torch.inf), 2, return_indices=True)

    check(model, torch.randn(2, 2, 4, 6), target=target)


def test_an_overhang_as_long_as_the_kernel():
    x = torch.randint(2, (2, 2, 8), dtype=torch.uint8)
    check(lambda x: F.max_pool1d(x, 2, 3, 0, 3, ceil_mode=True, return_indices=True), x)


def test_int64_is_exact():
    x = 2**58 + torch.randint(-9, 9, (1, 2, 5, 6))
    check(
        lambda x: (F.max_pool2d(x, 2, 1, 1, return_indices=True), F.avg_pool2d(-x, 3, 2, 1, True)),
        x,
        **EXACT,
    )


def test_adaptive_pooling_serves_any_size():
    def model(x):
        return F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (4, 1), True)

    sizes = [(1, 2, 1, 1), (3, 2, 2, 23), (0, 2, 5, 5)]
    replay = [(torch.randn(size),) for size in sizes] + [(with_edge_values(2, 2, 7, 9).clamp(-9),)]
    check(model, torch.randn(2, 2, 12, 8), replay=replay, dynamic=IMAGE)


@pytest.mark.parametrize(("size", "op_type"), [(1, "GlobalAveragePool"), (3, "AveragePool")])
def test_regular_adaptive_windows_are_one_node(size, op_type):
    program = check(lambda x: F.adaptive_avg_pool2d(x, size), torch.randn(2, 3, 6, 7))
    assert op_types(program) == {op_type: 1}


def test_fractional_pooling_with_given_samples():
    def model(x, samples):
        return F.fractional_max_pool2d(x, (2, 3), (3, 4), None, True, _random_samples=samples)

    replay = [(with_edge_values(1, 2, 5, 17), torch.rand(1, 2, 2))]
    dynamic = [*IMAGE, {0: DYNAMIC}]
    check(model, torch.randn(3, 2, 9, 8), torch.rand(3, 2, 2), replay=replay, dynamic=dynamic)


def test_unpooling_undoes_pooling_at_any_size():
    def model(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    check(model, torch.randn(2, 3, 8, 6), replay=[(torch.randn(1, 3, 2, 10),)], dynamic=IMAGE)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32], ids=str)
def test_a_window_wholly_in_the_padding_gives_the_lowest_integer(dtype):
    check(lambda x: F.max_pool2d(x, 2, 1, 1, 2), torch.ones(1, 1, 1, 1, dtype=dtype), **EXACT)
