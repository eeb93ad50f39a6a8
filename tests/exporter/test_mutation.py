"""In-place writes are seen through every alias, as they are in PyTorch."""

import cProfile
import pstats

import pytest
import torch
from parameterized import parameterized

from tests import support

VIEWS = {
    "slice": lambda y: y[1:, ::2],
    "select": lambda y: y[-1],
    "column": lambda y: y[:, 0],
    "flat": lambda y: y.view(-1)[2:5],
    "transposed": lambda y: y.t()[1:],
    "permuted": lambda y: y[None].permute(2, 0, 1)[:2],
    "diagonal": lambda y: y.diagonal(1),
    "narrow": lambda y: y.narrow(1, 1, 2),
    "split": lambda y: y.split(2, 1)[1],
    "unbound": lambda y: y.unbind(1)[2],
    "windows": lambda y: y.unfold(1, 2, 2),
    "detached": lambda y: y.detach(),
    "same_dtype": lambda y: y.to(y.dtype),
    "reshape_that_aliases": lambda y: y.reshape(-1),
    "reshape_that_copies": lambda y: y.t().reshape(-1),
    "dropout_in_inference": lambda y: torch.dropout(y, 0.5, False),
}


@parameterized.expand(VIEWS.items())
def test_a_write_to_a_view_reaches_its_base_and_the_other_views(name, view):
    def model(x):
        y = x + 1
        earlier_view, earlier_copy = y.t(), y.clone()
        part = view(y)
        part.mul_(3)
        y.add_(1)
        return y, part, earlier_view, earlier_copy

    dynamic = [{0: torch.export.Dim("rows", min=3)}]
    support.check(model, torch.randn(3, 4), replay=[(torch.randn(5, 4),)], dynamic=dynamic)


def test_assignments():
    def model(x, index, mask):
        y = torch.zeros_like(x)
        y[0] = 1
        y[1:, 1] = x[1:, 0]
        y[:, index] += x[:, :2]
        y[mask] = -2.0
        y[..., -1:].copy_(x[:1, :1].double())
        return y

    support.check(model, torch.randn(3, 4), torch.tensor([2, 0]), torch.rand(3, 4) > 0.7)


def test_a_write_to_a_constant_leaves_its_twin_alone():
    def model(x):
        first, second = torch.ones(3), torch.ones(3)
        first[1] = x[0]
        return first, second + x

    support.check(model, torch.randn(3))


def test_an_in_place_operator_keeps_the_dtype_of_its_target():
    def model(x, y):
        return x.clone().add_(y), x.clone().gt_(y), x.int().mul_(y.long())

    support.check(model, torch.randn(4), 5 * torch.randn(4).double())


def test_out_arguments_and_changes_of_shape_in_place():
    def model(x):
        y = torch.empty_like(x)
        torch.add(x, 1, out=y)
        z = y.view(2, 3)
        z.t_().unsqueeze_(0).mul_(2)
        return y, z

    support.check(model, torch.randn(6))


def test_as_strided_sees_the_whole_storage():
    def model(x):
        y = x * 2
        window = y[1].as_strided((2, 2), (3, 1))
        window.add_(1)
        return y, window

    support.check(model, torch.randn(3, 4))


def test_writes_to_the_parts_of_a_complex_tensor():
    def model(z):
        w = z * 2
        w.real.add_(1)
        torch.view_as_real(w)[0, 1] = 7.0
        w[1:].mul_(1j)
        return w

    support.check(model, torch.randn(3, dtype=torch.complex64))


@parameterized.expand(
    [
        ("expand", lambda y: y.expand(3, 6)[:1].zero_()),
        ("unfold", lambda y: y.unfold(0, 3, 1)[1].add_(5)),
        ("as_strided", lambda y: y.as_strided((2, 3), (2, 1))[0].mul_(2)),
    ]
)
def test_a_write_through_a_view_that_overlaps_itself(name, write):
    def model(x):
        y = x * 1
        windows = y.unfold(0, 2, 1)
        return write(y) * 1, y, windows * 1

    support.check(model, torch.randn(6))


@pytest.mark.filterwarnings("ignore:The model writes")
def test_buffers_that_view_one_another():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("both", torch.zeros(2, 4))
            self.register_buffer("keys", self.both[0])

        def forward(self, x):
            self.both[0] += x
            return self.keys * 2

    x = torch.randn(4)
    torch.testing.assert_close(support.run(support.export(Cache(), x, state=False), x)[0], 2 * x)


@pytest.mark.filterwarnings("ignore:The model writes")
def test_a_tensor_in_a_closure_is_written_once_and_left_as_it_was():
    held = {"totals": [torch.zeros(4)]}
    program = support.export(lambda x: x + held["totals"][0].add_(1), torch.zeros(4), state=False)
    assert not held["totals"][0].any()
    assert support.run(program, torch.zeros(4))[0].tolist() == [1] * 4


def chained_views(count):
    def model(x):
        y = view = x * 1
        for _ in range(count):
            view = view.t()
        view += 1
        return y

    return model, torch.randn(2, 3)


def written_rows(count):
    def model(x):
        y = x * 1
        for row in y.unbind(0):
            row += 1
        return y

    return model, torch.randn(count, 3)


@pytest.mark.slow
def test_a_long_chain_of_views_needs_no_recursion():
    support.check(*chained_views(1000))


def test_the_work_of_writing_to_every_row_is_linear():
    def calls(count):
        with cProfile.Profile() as profile:
            support.export(*written_rows(count))
        return pstats.Stats(profile).total_calls

    support.check(*written_rows(3))
    assert calls(100) < 12 * calls(10)
