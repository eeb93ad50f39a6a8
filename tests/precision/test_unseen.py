"""Calls that no sample shows: longer inputs, later steps, other branches and other tokens."""

import pytest
import torch
from torch import nn

from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.float16.narrowing import emulated
from tests.precision.support import UNSEEN, WIDTH, X, around, error, export, narrow_products
from tests.quantized.support import Holder

ROWS = ({0: "rows"},)


def layers(names):
    return {name: nn.Linear(WIDTH, WIDTH) for name in names}


def reasons(program):
    return " ".join(kept.reason for kept in program.precision.wide)


def test_a_layer_after_a_sum_over_a_dynamic_axis_does_not_overflow():
    program = export(model := around(lambda x: (x + 9).sum(0)), "float16", dynamic_shapes=ROWS)
    assert narrow_products(program) == [True, False]
    assert error(program, model, UNSEEN.repeat(600, 1)) < 0.01


def test_a_layer_after_a_mean_over_a_dynamic_axis_is_narrow():
    program = export(around(lambda x: (x + 9).mean(0)), "float16", dynamic_shapes=ROWS)
    assert narrow_products(program) == [True, True]


def test_a_loop_adds_small_terms_to_a_large_total():
    def total(x):
        found = torch.full([WIDTH], 1000.0)
        for row in x:
            found = found + row.abs() / 20
        return found

    program = export(model := around(total), "float16", dynamic_shapes=ROWS)
    assert error(program, model, UNSEEN.repeat(100, 1)) < 0.01


@torch.no_grad()
def test_state_that_decays_slowly_still_decays():
    def step(m, x):
        m.level = m.level * 0.9999 + m.a(x) * 0.001
        return m.b(m.level)

    model = Holder(step, **layers("ab"))
    model.register_buffer("level", torch.full_like(X, 10))
    program = export(model, "float16", state=True)
    assert program.precision.samples == 3 and all(narrow_products(program))
    session, level = emulated(program.model), model.level
    for _ in range(300):
        (actual, level), expected = session.run([UNSEEN, level]), model(UNSEEN)
    assert relative_error(actual, expected) < 0.01


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_loop_that_waits_for_convergence_is_not_rounded(precision):
    def settle(m, x):
        z, change, steps = x, torch.ones(()), torch.zeros((), dtype=torch.int64)
        while (change > 1e-5) & (steps < 200):
            following = (m.a(z) + x).tanh()
            z, change, steps = following, (following - z).abs().max(), steps + 1
        return z * (steps < 200)

    program = export(model := Holder(settle, **layers("a")), precision)
    assert program(UNSEEN)[0].any() and error(program, model) < program.precision.tolerance
    assert "loop that ends when floats compare" in reasons(program)


def test_a_loop_that_waits_for_a_token_is_narrow():
    def decode(m, x):
        token, steps = torch.zeros(1, dtype=torch.int64), torch.zeros((), dtype=torch.int64)
        while (token != 3).any() & (steps < 5):
            token, steps = m.a(x[token % 16]).argmax(-1), steps + 1
        return token

    assert all(narrow_products(export(Holder(decode, **layers("a")), "float16")))


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_an_expert_that_was_given_no_row_stays_wide(precision):
    def route(m, x):
        chosen = (x[:, 0] > 10).nonzero()[:, 0]
        return m.a(x).index_add(0, chosen, m.b(x[chosen] * 3000) / 3000)

    program = export(model := Holder(route, **layers("ab")), precision)
    assert error(program, model, UNSEEN + 50) < program.precision.tolerance
    assert "b.weight" in {kept.what for kept in program.precision.wide}


def test_a_token_that_no_sample_has_does_not_overflow():
    model = Holder(lambda m, x: m.a(m.rows(x) * 30), rows=nn.Embedding(9, WIDTH), **layers("a"))
    model.rows.weight.data[8] *= 3000
    program = export(model, "float16", torch.arange(4))
    assert error(program, model, torch.full([4], 8)) < 0.01


def test_int4_in_a_branch_loads():
    def choose(m, x):
        return torch.cond(x.sum() > 0, lambda: m.a(x), lambda: m.b(x))

    program = export(model := Holder(choose, **layers("ab")), "int4", X.abs(), samples=[-X.abs()])
    assert error(program, model) < 0.25 and program.precision.size < 0.3 * 8 * WIDTH**2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_does_not_swallow_what_is_not_finite(value):
    program, x = export(around(torch.tanh), "int8"), UNSEEN.clone()
    x[0, 0] = value
    with pytest.raises(Exception, match="holds no NaN or infinity"):
        program(x)
