"""Python that looks at a value, catches an error, or keeps objects: right, checked, or refused."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import numbers
import threading

import numpy as np
import pytest
import torch

from onnxscript_ops import ExportError
from tests.capture.programs import equal_at, exported, rows, signs, stops_at_last

BOTH = signs(1, -1)
CAUGHT = "the model catches"


def refused(given, words):
    def decorate(model):
        def test():
            with pytest.raises(ExportError, match=rf"(?s){words}.*test_semantics.py:\d+"):
                exported(model, given)

        return test

    return decorate


@stops_at_last(rows(4, 2, 9), warning=CAUGHT)
def test_a_handler_that_the_example_runs(x):
    try:
        best = x.topk(5, 0).values
    except RuntimeError:
        best = x
    return best.sum(0)


@stops_at_last([[(3, 3), (3, 3)], [(4, 3), (4, 3)], [(5, 3), (2, 3)]], warning=CAUGHT)
def test_a_handler_for_sizes_that_do_not_broadcast(x, y):
    try:
        return x + y
    except RuntimeError:
        return x


@stops_at_last(rows(8, 6, 4), warning=CAUGHT)
def test_a_suppressed_index(x):
    y = x.sum(0)
    with contextlib.suppress(IndexError):
        y = y + x[5]
    return y


@stops_at_last([[2 * torch.eye(3)], [torch.ones(3, 3)]], warning=CAUGHT)
def test_a_handler_for_a_singular_matrix(x):
    try:
        return torch.linalg.inv(x)
    except torch.linalg.LinAlgError:
        return x


@stops_at_last(BOTH, warning=CAUGHT)
def test_a_handler_for_the_maximum_of_nothing(x):
    try:
        return x[x > 0].max()
    except RuntimeError:
        return x.new_zeros(())


def validated(x):
    if x.sum() < 0:
        raise ValueError
    return x


@stops_at_last(signs(-1, -2, 1), warning=CAUGHT)
def test_a_raise_in_a_helper_that_is_caught(x):
    try:
        return validated(x) * 2
    except ValueError:
        return -x


@stops_at_last(BOTH)
def test_a_handler_for_another_class_changes_nothing(x):
    try:
        return validated(x) * 2
    except KeyError:
        return -x


@stops_at_last(rows(6, 4, 2), warning="unset")
def test_a_variable_that_a_loop_may_leave_unset(x):
    for row in x[3:]:
        last = row
    try:
        return last
    except NameError:
        return torch.ones(3)


@stops_at_last(rows(4, 7, 5), warning=CAUGHT)
def test_a_size_that_is_looked_up_under_a_handler(x):
    try:
        return x * {4: 2.0, 7: 3.0}[x.shape[0]]
    except Exception:
        return x


@equal_at(BOTH)
def test_a_bare_except_does_not_end_the_search_for_branches(x):
    try:
        return x + 1 if (x.sum() > 0).item() is True else x - 1
    except:  # noqa: E722
        return x * 0


@equal_at(rows(4, 7))
def test_the_types_of_symbols(x):
    n, peak = x.shape[0], x.abs().max().item()
    answers = isinstance(n, int), isinstance(peak, numbers.Real), type(x) is torch.Tensor
    return x * sum(answers) * (type(n / 2) is float) * (not isinstance(n, float))


@equal_at(rows(7, 4))
def test_the_identity_of_a_tensor_that_one_arm_leaves_alone(x):
    skip = x
    if x.shape[0] > 5:
        x = x * 0.5
    return x + skip if x is not skip else x


@functools.lru_cache
def gain(n):
    return 1 / n


@equal_at(rows(4, 7))
def test_a_cache_that_takes_a_size(x):
    return x * gain(x.shape[0])


@equal_at(signs(1, 500), has=["Clip"])
def test_a_message_does_not_cost_its_branch(x):
    if (peak := x.abs().max()) > 100:
        message = f"clipping {peak:.2f}" + " of %d rows" % len(x)  # noqa: UP031
        logging.getLogger(__name__).debug(message)
        x = x.clamp(-100, 100)
    return x * 2


@refused(rows(4, 7), "is to be dynamic")
def test_text_that_picks_a_weight(x):
    return x * {"rows 7": 2.0}.get(f"rows {len(x)}", 1.0)


@refused(rows(4, 7), "text that holds")
def test_text_that_a_function_in_c_reads(x):
    return x * 2 if "7x3".startswith(f"{len(x)}x") else x


@stops_at_last(signs(1, 2, -1), warning="id of its result")
def test_a_merged_tensor_as_a_key(x):
    gains = {x: 3}
    if x.sum() < 0:
        x = -x
    return x * gains.get(x, 1)


@equal_at(BOTH)
def test_an_arm_writes_to_objects_of_python_and_of_pytorch(x):
    options, y = argparse.Namespace(scale=1.0), x * 1
    y.gain = 1.0
    if x.sum() < 0:
        options.scale, y.gain = 5.0, 3.0
    return y * options.scale * y.gain


@stops_at_last(BOTH, warning="iterator")
def test_an_iterator_behind_a_closure(x):
    take = functools.partial(next, itertools.count(2))
    if x.sum() < 0:
        x = x * take()
    return x + take()


@stops_at_last(BOTH, warning="PCG64")
def test_a_seeded_generator_in_an_arm(x):
    generator = np.random.default_rng(0)
    if x.sum() < 0:
        x = x * generator.random()
    return x + generator.random()


@stops_at_last(BOTH, warning="order")
def test_the_order_of_keys(x):
    def filled():
        if x.sum() < 0:
            parts["a"], parts["b"] = x, x * 2
        else:
            parts["b"], parts["a"] = x * 3, x * 4

    parts = {}
    filled()
    return torch.cat(list(parts.values()))


@dataclasses.dataclass
class Sum:
    total: torch.Tensor


@equal_at(BOTH)
def test_a_picked_object_may_be_read(x):
    first, second = Sum(x + 1), Sum(x * 3)
    return (first if x.sum() > 0 else second).total


@stops_at_last(BOTH, warning="picks an object")
def test_a_picked_object_is_written_to(x):
    first, second = Sum(x + 1), Sum(x * 3)
    (first if x.sum() > 0 else second).total = x * 0
    return first.total, second.total


@stops_at_last([[(2, 4)], [(2, 3)], [(2, 6)]], warning="shares memory")
def test_a_crop_that_is_whole_in_the_example(x):
    y = x * 1
    y[:, :4].contiguous().add_(1)
    return y


@equal_at([[(2, 4)], [(2, 6)]])
def test_a_write_to_a_crop_alone_needs_no_check(x):
    return (x * 1)[:, :4].contiguous().relu_()


@stops_at_last(BOTH, warning="shares memory")
def test_the_layout_after_a_branch(x):
    y = x.t() * 1
    if x.sum() > 0:
        y = y * 2
    y.contiguous().add_(1)
    return y


@equal_at(rows(4, 1, 0))
def test_is_contiguous_at_the_smallest_sizes(x):
    return x.sum() + (2 if x.t().is_contiguous() else 3)


@equal_at(rows(4, 7))
def test_a_dynamic_tuple_and_a_late_generator(x):
    earlier = later = tuple(row * 2 for row in x)
    later += (x[0],)
    factor = 1.0
    scaled = (row * factor for row in x)
    factor = 5.0
    return torch.stack(earlier), torch.stack(later), sum(scaled)


@refused(rows(4, 7), "read twice")
def test_a_zip_that_is_read_twice(x):
    pairs = zip(x, x)
    return sum(a for a, _ in pairs) + sum(b for _, b in pairs)


@stops_at_last(BOTH, warning="may stop before")
def test_all_stops_before_an_effect(x):
    tried = []
    is_positive = all(tried.append(t) or t.sum() > 0 for t in (x, x + 1))
    return x * len(tried) * is_positive


@stops_at_last(rows(6, 5, 2), warning="sum of nothing")
def test_the_sum_of_nothing(x):
    return x.sum() + sum(row for row in x[4:])


@equal_at([[torch.ones(4).half()], [torch.full((100,), 1000.0).half()]])
def test_listed_numbers_are_as_wide_as_pythons(x):
    return torch.tensor(sum(x.tolist()) / len(x))


@equal_at(rows(9, 50, 7))
def test_floor_division_and_remainder_of_floats(x):
    return x[: int(len(x) / 100 // 0.02)] + len(x) % 0.1


@equal_at([[(4, 3)], [torch.tensor([[1.0, 2, 3], [math.nan, 0, 0]])]])
def test_nan_in_python(x):
    total = x.sum().item()
    return max(row.sum() for row in x) + (1 if total != total else 2)


def test_an_integer_that_outgrows_64_bits_stops_the_graph():
    def model(x):
        return x.sum() + 1 / math.prod([2 ** len(x)])

    program, (small, large) = exported(model, rows(4, 70))
    torch.testing.assert_close(program(*small)[0], model(*small))
    with pytest.raises(Exception, match="assumption"):
        program(*large)


@refused(BOTH, "another thread")
def test_a_thread_that_writes_to_a_tensor(x):
    worker = threading.Thread(target=lambda: x.mul_(2))
    worker.start()
    worker.join()
    return x


def test_a_model_that_tells_a_tracer_apart_is_refused_at_that_line():
    def model(x):
        x = x.sin()
        x = x * 3 if "Fake" in x.__class__.__name__ else x * 2
        return x.cos()

    with pytest.raises(ExportError, match=r'(?s)differs from its own run.*if "Fake" in'):
        exported(model, BOTH)


@equal_at([[(2, 3)], [(2, 4)]])
def test_a_guard_on_a_stride(x):
    return x + 1 if (x * 2).stride(0) == 3 else x


@equal_at([[(4, 3)], [(1, 3)], [(2, 3)], [(4, 2)]])
def test_whether_contiguous_gives_the_tensor_itself(x):
    turned, cut = x.t(), x[:, :2]
    return x * (2 if turned is turned.contiguous() else 3) + (cut.contiguous() is not cut)
