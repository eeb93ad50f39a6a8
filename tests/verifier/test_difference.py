import math

import pytest
import torch

from onnxscript_ops.verifier.difference import Tolerance, jitter, measure
from tests.verifier.support import sample

NAN, INF, LOWEST = math.nan, math.inf, torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    "actual, expected, symptom",
    [
        ([NAN, INF, -INF, 1.0], [NAN, INF, -INF, 1.00001], ""),
        ([NAN, 1.0], [1.0, 1.0], "values"),
        ([1.0, 1.0], [NAN, 1.0], "values"),
        ([1e38, 1.0], [INF, 1.0], "values"),
        ([-INF], [INF], "values"),
        ([1.1e-20, 1e-20], [1e-20, 1e-20], "values"),  # small results count as much as large ones
        ([1e-9, 1.0], [0.0, 1.0], ""),
        ([LOWEST, 1.0], [LOWEST, 2.0], "values"),  # a mask does not widen the tolerance
        ([2**60 + 1], [2**60], "values"),
        ([True], [False], "values"),
        (1.0, 2.0, "values"),
        ([], [], ""),
        ([1.0], 1.0, "shape"),
        ([1], [1.0], "dtype"),
    ],
)
def test_what_counts_as_a_difference(actual, expected, symptom):
    assert measure(torch.tensor(actual), torch.tensor(expected), Tolerance()).symptom == symptom


def test_the_worst_element_is_named():
    difference = measure(torch.tensor([[1.0, 2.5, 7.0]]), torch.tensor([[1.0, 2, 3]]), Tolerance())
    assert difference.detail == "2 of 3 elements differ: 7 at [0, 2], expected 3"
    assert difference.absolute == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_jitter_moves_the_last_bits_both_ways(dtype):
    x = sample(1000).to(dtype) / 3
    up, down = (jitter(x, 0, trial) - x for trial in (0, 1))
    assert (up != 0).float().mean() > 0.4
    assert (up.abs() <= 2 * torch.finfo(dtype).eps * x.abs()).all()
    assert torch.equal(up.sign(), -down.sign())


def test_jitter_keeps_ties_round_numbers_and_exact_halves():
    tied = jitter(sample(1).expand(50).contiguous(), 1e-6, 0)
    assert tied.unique().numel() == 1
    exact = torch.tensor([0.0, 2.5, -96.0, INF])
    assert torch.equal(jitter(exact, 1e-6, 0), exact)
    assert torch.equal(jitter(sample().half(), 0, 0), sample().half())


@pytest.mark.parametrize("mask", [-1e9, -1e4, -100.0])
@pytest.mark.parametrize("masked", [1, 50, 98])
@pytest.mark.parametrize("added", [False, True])
def test_a_mask_does_not_widen_the_tolerance_for_the_rest(mask, masked, added):
    x = sample(100) / 100
    expected = torch.where(torch.arange(100) < masked, mask + x * added, x)
    expected[0] = 2 * mask
    assert measure(expected * (1 + 1e-6), expected, Tolerance()).agrees
    flipped = torch.cat([expected[:-1], -x[-1:]])
    assert not measure(flipped, expected, Tolerance()).agrees


def test_large_values_with_a_spread_are_no_mask():
    x = sample(100) * 1e6
    assert measure(x + 1, x, Tolerance()).agrees
