"""Branches, loops and regions."""

import warnings

import torch
from parameterized import parameterized
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from tests import support
from tests.support import DYNAMIC


@parameterized.expand([(14,), (23,)])
def test_nested_branches_with_several_outputs(opset):
    def model(x, y):
        def positive(x, y):
            return torch.cond(y.sum() > 0, lambda: (x + 1, y * 2), lambda: (x - 1, y.clone()))

        return torch.cond(x.sum() > 0, positive, lambda x, y: (x.cos(), y * x.shape[0]), (x, y))

    x, y, longer = torch.rand(3), torch.rand(2), torch.rand(5)
    replay = [(-longer, y), (longer, -y)]
    support.check(model, x, y, replay=replay, dynamic=[{0: DYNAMIC}, None], opset_version=opset)


def test_a_branch_on_a_size_and_branches_of_different_lengths():
    def model(x):
        return torch.cond(x.shape[0] > 4, lambda: x[:2] * 2, lambda: torch.cat([x, x])) + 1

    support.check(model, torch.randn(6), replay=[(torch.randn(3),)], dynamic=[{0: DYNAMIC}])


def test_a_branch_that_uses_weights_and_complex_values():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x, z):
            return torch.cond(x.sum() > 0, lambda: z * self.layer(x), lambda: z * z)

    x, z = torch.rand(2, 3), torch.randn(2, 3, dtype=torch.complex64)
    support.check(Model(), x, z, replay=[(-x, z)])


def test_a_loop_in_a_loop_may_run_no_times():
    def model(x, limit):
        def outer(count, x):
            (x,) = while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))
            return count + 1, x * 3 + 1

        return while_loop(lambda count, x: count < limit, outer, (torch.tensor(0), x))

    x = 10 * torch.randn(4)
    replay = [(x, torch.tensor(0)), (x[:1], torch.tensor(5))]
    support.check(model, x, torch.tensor(2), replay=replay, dynamic=[{0: DYNAMIC}, None])


@parameterized.expand([(False,), (True,)])
def test_scan_with_several_carries_and_outputs(reverse):
    def model(total, xs, gain):
        def step(carry, x):
            total, peak = carry[0] + x * gain, torch.maximum(carry[1], x.max())
            return (total, peak), (total * 2, peak + 1)

        return scan(step, (total, torch.zeros(())), xs, reverse=reverse)

    def feed(steps, width):
        return torch.randn(width), torch.randn(steps, width), torch.randn(())

    dynamic = [{0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}, None]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Python branches")  # those of dynamo's guards do not count
        support.check(model, *feed(4, 3), replay=[feed(1, 5), feed(7, 2)], dynamic=dynamic)


def test_bfloat16_crosses_branches_and_loops_at_an_opset_that_lacks_it():
    def model(total, xs):
        def step(total, x):
            return total + x, torch.cond(x[0] > 0, lambda: total * x, lambda: total - x)

        return scan(step, total, xs)

    total, xs = torch.randn(3).bfloat16(), torch.randn(6, 3).bfloat16()
    support.check(model, total, xs, opset_version=14, **support.EXACT)


def test_map_with_a_branch_inside():
    def model(xs, y):
        def row(x, y):
            return torch.cond(x.sum() > 0, lambda: x + y, lambda: x - y), x.sum()

        return map_rows(row, xs, y)

    y, dynamic = torch.randn(3), [{0: DYNAMIC}, None]
    support.check(model, torch.randn(4, 3), y, replay=[(torch.randn(6, 3), y)], dynamic=dynamic)


def test_a_write_inside_a_no_grad_region():
    def model(x):
        y = x * 2
        with torch.no_grad():
            row = y[0]
            row.add_(1)
        row.mul_(2)
        return y

    support.check(model, torch.randn(2, 3))


def test_autocast_regions():
    def model(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            low = torch.nn.functional.linear(x, w) @ w
            mixed = torch.einsum("ij,jk->ik", x, w)
            with torch.autocast("cpu", enabled=False):
                full = x @ w
        return low, mixed, full

    x, w = torch.randint(-4, 4, (2, 3)) + 0.001, torch.randint(-2, 3, (3, 3)).float()
    support.check(model, x, w)


def test_a_size_that_depends_on_the_data():
    def model(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n] * n, torch.zeros(n + 1), x * (x.sum().item() / 2)

    x = torch.randn(5)
    support.check(model, x, torch.tensor(2), replay=[(x, torch.tensor(0)), (x, torch.tensor(5))])


def test_arithmetic_on_sizes():
    def model(x):
        n = x.shape[0]
        numbers = [n // 2, (3 - n) // 2, (3 - n) % 4, n**2, n / 4, n**0.5, torch.sym_max(n, 5)]
        numbers += [torch.sym_int(n * 0.7), round(n / 2), -n, abs(4 - n), n * 0.1 + 1]
        return [x.double() * number for number in numbers]

    replay = [(torch.randn(n),) for n in (1, 3, 10)]
    support.check(model, torch.randn(6), replay=replay, dynamic=True, rtol=1e-14, atol=0)


def test_the_condition_of_a_loop_sees_the_new_value_of_a_python_counter():
    def model(x):
        count, y = torch.ops.higher_order.while_loop(
            lambda count, y: 2 * count < y.shape[0],
            lambda count, y: (count + 1, y + 2 * count),
            (0, x),
            (),
        )
        return y, x * count

    support.check(model, torch.ones(5), replay=[(torch.ones(8),)], dynamic=[{0: DYNAMIC}])
