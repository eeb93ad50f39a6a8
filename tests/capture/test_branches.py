"""Python's branches keep both arms."""

import dataclasses
import functools
import io
import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import onnxscript_ops
from tests import support
from tests.capture.programs import assert_equal, equal_at, exported, rows, signs, stops_at_last

BOTH = signs(1, -1)
torch.manual_seed(0)
LINEAR = nn.Linear(3, 3)


@equal_at(rows(6, 7, 1), has=["If"])
def test_the_truth_of_a_size(x):
    if x.shape[0] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return x.view(-1, 2, 3).mean(1)


@equal_at(BOTH, has=["Where"], lacks=["If"])
def test_cheap_arms_need_no_if(x):
    return x * 2 if x.sum() > 0 else -x


@equal_at(signs(1, -1, 10, 0), has=["If"])
def test_early_returns(x):
    if x.max() > 5:
        return LINEAR(x).sum(0, keepdim=True)
    elif x.min() < 0:
        return x[:2]
    if not x.any():
        return x + 1
    return LINEAR(x)


@equal_at([*signs(1, -1, 10), *rows(1, 9)])
def test_and_or_not(x):
    if x.shape[0] > 2 and (x[2].sum() < 0 or not x.max() < 5):
        x = x.cumsum(0)
    return x * (2 if 1 < x.shape[0] <= 4 else 3)


@equal_at(rows(4, 0, 1))
def test_an_arm_that_would_fail_on_the_other_inputs(x):
    if x.numel() == 0:
        return x.new_zeros(3)
    return x.max(0).values


@equal_at(rows(0, 4, 1))
def test_an_arm_that_would_fail_on_the_example(x):
    return x[-1] if len(x) else x.new_zeros(3)


@equal_at(rows(1, 5, 2))
def test_a_decoder_traced_at_one_token(x):
    q = x[None, None]
    return F.scaled_dot_product_attention(q, q, q, is_causal=x.shape[0] > 1)


@equal_at(rows(3, 8, 20))
def test_the_arms_give_numbers(x):
    n = x.shape[0]
    if n < 5:
        step, gain = 1, 0.5
    elif n < 10:
        step, gain = 2, 1
    else:
        step, gain = n // 5, n / 3
    return x[step:] * gain


@equal_at(rows(3, 4, 8))
def test_membership_and_shapes(x):
    if x.shape[0] in (3, 8):
        x = x + 1
    if x.shape != (4, 3):
        x = x.flip(0)
    if tuple(x.shape[:1]) == (8,):
        x = x * 3
    return x


@equal_at(BOTH)
def test_an_arm_writes_in_place(x):
    y = x * 1
    view = y[0]
    if x.mean() < 0:
        y[:, 1] = 7
        y += 1
    return y, view


@dataclasses.dataclass
class Scores:
    value: torch.Tensor
    weight: float


@equal_at(BOTH)
def test_the_arms_write_to_objects(x):
    found, scores, items = {"a": x}, Scores(x, 1.0), [x, x]
    if x.sum() > 0:
        found["a"], scores.weight = x.exp(), 2.5
    else:
        items[1], scores.value = x.sin(), x.cos()
    return found["a"] + items[1] + scores.value * scores.weight


@equal_at(BOTH)
def test_the_arms_fill_a_list_differently(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x * 2)
    return torch.cat(parts)


@equal_at(rows(4, 5, 1))
def test_none_on_one_arm(x):
    mask = None
    if x.shape[0] % 2:
        mask = torch.ones_like(x).tril()
    y = LINEAR(x)
    return y if mask is None else y * mask


def _mask_if_odd(x):
    if x.shape[0] % 2 == 0:
        return None
    return torch.ones_like(x).tril()


@equal_at(rows(4, 5))
def test_none_from_a_helper(x):
    mask = _mask_if_odd(x * 2)
    limit = 3 if x.shape[0] > 4 else None
    return (x if mask is None else x * mask)[:limit]


def test_hooks_that_the_model_adds_are_undone_with_its_other_changes():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.is_hooked = nn.Identity(), False

        def forward(self, x):
            if not self.is_hooked:
                self.inner.register_forward_hook(lambda module, args, y: y + 1)
                self.is_hooked = True
            return self.inner(x) if x.sum() > 0 else -x

    model = Lazy()
    program = onnxscript_ops.export(model, torch.ones(2))
    assert program(torch.ones(2))[0].tolist() == model(torch.ones(2)).tolist() == [2, 2]


@equal_at(rows(4, 5))
def test_none_on_one_arm_inside_a_loop(x):
    is_odd, size = False, None
    if x.shape[0] % 2:
        is_odd = True
    for _ in range(2):
        if is_odd:
            size = x.shape[:1]
        x = F.interpolate(x.t()[None], size=size, scale_factor=None if size else 2.0)[0].t()
    return x


@equal_at(BOTH)
def test_other_ranks_and_strings_that_do_not_last(x):
    if x.sum() > 0:
        y, how = x[0], "sum"
    else:
        y, how = x.double(), "mean"
    return getattr(y, how)().float()


@equal_at(BOTH)
def test_inside_with_and_try(x):
    with torch.no_grad():
        try:
            if x.sum() > 0:
                x = x.sqrt()
        finally:
            x = x + 1
    return x


def _logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Base(nn.Module):
    def forward(self, x):
        return x + 1


class Gate(Base):
    __gain = 3

    @_logged
    def forward(self, x, *, floor=0.0):
        def shrink(y):
            return y / y.norm() if y.norm() > 1 else y

        if x.sum().item() > floor:
            return super().forward(x) * self.__gain
        return shrink(x)

    @staticmethod
    def fold(x):
        return Gate.fold(x[::2]) if x.shape[1] == 4 else x if x.mean() > 0 else x.flip(1)


@equal_at(signs(1, -1, -0.01))
def test_methods_decorators_and_closures(x):
    return Gate()(x), Gate.fold(x)


@equal_at(BOTH)
def test_builtins_on_tensors(x):
    if all(row.sum() > 0 for row in x) and any(x[0] > 0):
        x = x.log()
    if torch.equal(x, -x.abs()) or torch.allclose(x, x * 0):
        x = x * max(x.sum(), x[0, 0])
    return x * float(x.mean()) + int(x.max() > 0)


@equal_at([[torch.ones(3)], [torch.tensor([1.0, torch.nan, 2.0])]])
def test_mending_bad_values(x):
    if torch.isnan(x).any():
        x = torch.nan_to_num(x)
    return x.softmax(0)


@equal_at(signs(1, -1, 9))
def test_a_nested_branch_that_only_writes(x):
    y = x * 1
    if x.sum() > 0:
        if x.max() > 5:
            y[0] = 0
    return y


@equal_at(rows(3, 6), has=["If"])
def test_a_branch_inside_torch_cond(x):
    return torch.cond(x.sum() > -99, lambda y: y * 2 if y.shape[0] > 4 else y - 1, torch.sin, (x,))


@stops_at_last(signs(0.5, 0.1, 2))
def test_an_arm_that_raises_is_a_check(x):
    if x.max() > 1:
        raise ValueError("not probabilities")
    return x.logit()


@stops_at_last(rows(4, 8, 5))
def test_assert_is_a_check(x):
    assert x.shape[0] % 2 == 0, f"{x.shape[0]} is odd"
    return x[::2] + 1


@stops_at_last(rows(4, 8, 9))
def test_torch_check_is_a_check(x):
    torch._check(x.shape[0] < 9)
    return x + 1


@stops_at_last(signs(1, 2, -1))
def test_a_distribution_validates_its_arguments(x):
    return torch.distributions.Normal(x, x, validate_args=True).log_prob(x * 2)


@stops_at_last([*rows(2, 4, 6), *rows(7)])
def test_a_check_inside_an_arm(x):
    if x.shape[0] > 4:
        assert x.shape[0] % 2 == 0
        return x[::2]
    return x + 1


@stops_at_last(signs(1, 2, -1), warning="one path leaves a float32 tensor of rank 2")
def test_results_of_other_ranks_are_checked(x):
    return x + 1 if x.sum() > 0 else x.sum()


_WITHOUT_SOURCE = eval(compile("lambda x: x + 1 if x.shape[0] > 2 else x", "gone.py", "eval"))


@stops_at_last(rows(4, 3, 2), warning="> 2, at gone.py:1")
def test_code_without_source_is_checked(x):
    return _WITHOUT_SOURCE(x)


def test_the_cost_is_linear_in_the_number_of_branches():
    calls = io.StringIO()  # a list would be put back as it was

    def model(x):
        calls.write(".")
        for threshold in range(24):
            if x.sum() > threshold:
                x = x.sin().cumsum(0)
        return x

    program, feeds = exported(model, signs(1, 30, -1))
    assert len(calls.getvalue()) <= 3 and support.op_types(program)["If"] == 24
    for args in feeds:
        assert_equal(program, model, args)


def test_a_plain_model_is_captured_once_and_no_function_stays_rewritten():
    calls = io.StringIO()  # a list would be put back as it was

    def plain(x):
        calls.write(".")
        return x.view(x.shape[0] * 3) if x.ndim == 2 else x

    exported(plain, rows(1, 4))
    assert calls.getvalue() == ".."  # the real run, and one trace

    def deciding(x):
        return x + 1 if x.sum() > 0 else x

    code = deciding.__code__
    exported(deciding, BOTH)
    assert deciding.__code__ is code


@equal_at(signs(1, -1))
def test_a_list_that_may_stay_empty(x):
    found = []
    for row in x:
        if row.sum() < 0:
            continue
        found.append(row[None])
    return torch.cat(found) if found else x.new_zeros(0, 3)


@equal_at(rows(3, 4, 5, 6))
def test_a_choice_among_layers_and_numbers(x):
    layers = nn.ModuleList([LINEAR, nn.Tanh(), nn.Identity()])
    return layers[x[0].argmax()](x) * (1, 2.5, 4, 8)[2 - x.shape[0]]


@equal_at(signs(1, -1))
def test_a_float_that_may_be_nan(x):
    return x if math.isnan(x.log().sum().item()) else x * 2


@equal_at([[torch.tensor([n])] for n in (3, 20)])
def test_a_count_that_becomes_a_tensor_may_be_compared(positions):
    cache = types.SimpleNamespace(length=8)
    if positions.max() > cache.length:
        cache.length = positions.max()
    return positions * 2 if cache.length > 8 else positions


def _halved_to_one_row(x):
    return x if x.shape[0] <= 1 else _halved_to_one_row(x[: x.shape[0] // 2] + 1)


@stops_at_last(rows(6, 1, 40, 5000), warning="it recurs")
def test_recursion_is_followed_to_a_depth(x):
    return _halved_to_one_row(x)


@equal_at(signs(1, -1, 9))
def test_nested_branches_under_no_grad(x):
    with torch.no_grad():
        if int(x.sum().sign()) in (0, 1):
            with torch.enable_grad():
                x = x.cumsum(0) if x.max() > 5 else x.cumsum(1)
    return LINEAR(x)


def _scaled(x, factor):
    if not isinstance(factor, float):
        raise TypeError("the factor must be a float")
    return x * factor


@equal_at(rows(6, 3, 1))
def test_an_arm_that_validates_the_type_of_a_size(x):
    if x.shape[0] > 1:
        if x.shape[0] > 4:
            x = _scaled(x, x.shape[0] / 2)
    return x


@equal_at(signs(1, -1))
def test_other_calls_in_a_rewritten_function_mean_what_they_did(x):
    table = np.exp([0.0, 1.0, 2.0], dtype=np.float32)
    y = torch.from_numpy(np.tanh(x.numpy())) * torch.from_numpy(table) * max([], default=2)
    return y + len(list()) if x.sum() > 0 else torch.as_tensor(data=[1.0]) * y  # noqa: C408


@equal_at(BOTH, lacks=["If"])
def test_a_branch_on_a_constant_tensor_is_settled(x):
    return x.cumsum(0) if torch.zeros(3)[0].item() > 1 else x.cumsum(1)
