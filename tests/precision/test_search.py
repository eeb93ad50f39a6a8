"""The search, on errors that are known."""

import contextlib
import dataclasses
import math
import re

import pytest
import torch

from onnxscript_ops import ExportError
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.precision.search import search


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    error: float
    gain: float = 1.0
    counts: bool = True


def combined(chosen):
    return math.hypot(*(x.error for x in chosen))


def searched(choices, tolerance, confirm=combined):
    """The outcome, the number of trials, and the most that the progress bar was told of."""
    trials, totals = [], []

    def progress(total):
        totals.append(total)
        return contextlib.nullcontext(lambda: trials.append(1))

    outcome = search(choices, combined, confirm, Goal("int8", tolerance), progress)
    return outcome, len(trials), totals[0]


def test_one_trial_is_enough_if_everything_fits():
    outcome, trials, _ = searched([Choice(1e-4) for _ in range(100)], 0.01)
    assert (len(outcome.narrow), trials) == (100, 1)


def test_a_few_culprits_among_thousands_are_found_in_few_trials():
    culprits = {17: math.inf, 1500: 0.5, 1501: 0.02, 3999: 0.1}
    choices = [Choice(culprits.get(index, 5e-5)) for index in range(4000)]
    outcome, trials, total = searched(choices, 0.01)
    assert [x.error for x in outcome.wide] == [math.inf, 0.5, 0.1, 0.02]
    assert trials <= total < 200


def test_the_tolerance_is_spent_where_it_gains_most():
    small, large = Choice(0.006, gain=1), Choice(0.006, gain=10)
    assert searched([small, large], 0.01)[0].narrow == [large]


def test_more_stays_wide_if_the_real_graph_is_worse_than_the_estimate():
    choices = [Choice(0.001) for _ in range(40)]
    outcome, *_ = searched(choices, 0.01, confirm=lambda chosen: 2 * combined(chosen))
    assert outcome.narrow and outcome.error == 2 * combined(outcome.narrow) <= 0.01


def test_a_refusal_names_a_tolerance_that_works():
    choices = [Choice(0.1), Choice(0.2), Choice(1e-9, counts=False)]
    with pytest.raises(ExportError, match="no layer can be narrowed") as refusal:
        searched(choices, 0.01)
    offered = float(re.search(r"pass tolerance=([\d.]+)", str(refusal.value))[1])
    assert offered < 0.4 and not searched(choices, offered)[0].wide


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([-3e38, 1.5], [-3e38, 1.0], 0.5),
        ([math.nan, -math.inf, 2.0], [math.nan, -math.inf, 2.0], 0),
        ([math.nan, 2.0], [1.0, 2.0], math.inf),
        ([1.0, 2.0], [math.inf, 2.0], math.inf),
        ([0.0], [0.0], 0),
        ([1e-9], [0.0], math.inf),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_the_relative_error(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)


def test_the_relative_error_of_a_tensor_that_is_measured_in_pieces():
    expected, actual = torch.ones(1000, 1001), torch.ones(1000, 1001)
    actual[0, 1], actual[-1, 1] = 4, 5
    actual[500, 0] = expected[500, 0] = -math.inf
    assert relative_error(actual, expected) == pytest.approx(5 / math.sqrt(1000 * 1001 - 1))
