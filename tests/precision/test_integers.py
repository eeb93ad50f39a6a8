"""precision="int8" and "int4"."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ops.optimized import runtime_op_types
from tests.precision.support import UNSEEN, WIDTH, X, around, error, export, stored_types
from tests.quantized.support import FLOAT_PRODUCTS, Holder, randn
from tests.quantized.test_torchao import CONTRIB, quantized


@pytest.mark.parametrize(
    ("precision", "target", "kernel"),
    [
        ("int8", "onnxruntime", "DynamicQuantizeMatMul"),
        ("int8", CONTRIB, "DynamicQuantizeMatMul"),
        ("int4", "onnxruntime", "MatMulNBits"),
        ("int4", "onnx", "MatMulNBits"),
    ],
)
def test_linear_layers_run_on_integer_kernels(precision, target, kernel):
    model = around(F.relu)
    weight = model.a.weight
    program = export(model, precision, target=target)
    found = runtime_op_types(program)
    assert found[kernel] == 2 and not FLOAT_PRODUCTS & set(found)
    assert stored_types(program) == [precision.upper()] * 2
    assert program.precision.error == pytest.approx(error(program, model, X), rel=0.05)
    assert error(program, model) < program.precision.tolerance
    assert model.a.weight is weight and type(weight) is nn.Parameter


def test_each_kind_of_weight_is_stored_once_and_tables_that_are_not_learnt_stay():
    def function(m, ids):
        x = m.table(ids) * m.cosines
        x = torch.addmm(m.bias, x, m.columns) + x @ m.rows.T
        return F.linear(m.conv(x.T).T, m.table.weight)

    model = Holder(function, table=nn.Embedding(50, WIDTH), conv=nn.Conv1d(WIDTH, WIDTH, 3))
    model.columns, model.rows = (nn.Parameter(randn(WIDTH, WIDTH, seed=n)) for n in (2, 3))
    model.bias = nn.Parameter(randn(WIDTH))
    model.register_buffer("cosines", X.cos())
    program = export(model, "int8", torch.arange(16))
    assert stored_types(program) == ["FLOAT", *["INT8"] * 4]
    assert error(program, model, torch.arange(30, 46)) < 0.05


def with_outliers():
    """`a` gets features of 300 that it gives no weight, and that hide the others once rounded."""
    offset = torch.zeros(WIDTH).index_fill(0, torch.tensor(0), 300)
    model = around(F.relu)
    model.function = lambda m, x: m.b(m.a(x + offset).relu())
    model.a.weight.data[:, 0] = 0
    return model


def test_the_kernel_that_rounds_is_left_out_where_it_would_break_the_tolerance():
    program = export(model := with_outliers(), "int4", tolerance=0.15, target=CONTRIB)
    levels = [x.attributes.get_int("accuracy_level") for x in program.model.graph]
    assert list(filter(None, levels)) == [1, 4] and error(program, model) < 0.15
    (kept,) = program.precision.wide
    assert (kept.module, kept.what) == ("a", "a.weight") and "input is not rounded" in kept.reason


def test_large_features_are_smoothed_so_that_the_integer_kernel_can_stay():
    program = export(model := with_outliers(), "int8", tolerance=0.05)
    assert runtime_op_types(program)["DynamicQuantizeMatMul"] == 2
    assert error(program, model) < 0.05


def test_a_weight_that_loses_too_much_in_int4_takes_int8():
    model = around(F.relu)
    model.function = lambda m, x: m.a(x) + m.b(x) / 10
    program = export(model, "int4", tolerance=0.03)
    assert stored_types(program) == ["INT4", "INT8"] and error(program, model) < 0.03
    assert [(x.module, x.reason[-4:]) for x in program.precision.wide] == [("a", "int8")]


def test_a_model_that_came_quantized_gets_the_quick_kernel_under_a_tolerance():
    program = export(model := quantized("int4", around(F.relu)), "int4", tolerance=0.02)
    assert runtime_op_types(program)["MatMulNBits"] == 2
    assert 1e-4 < error(program, model) < 0.02


def test_a_layer_that_no_sample_runs_stays_wide():
    model = around(F.relu)
    model.function = lambda m, x: torch.cond(x.sum() > 0, lambda: m.a(x), lambda: m.b(x))
    program = export(model, "int8", X.abs())
    assert stored_types(program) == ["FLOAT", "INT8"]
    assert error(program, model, -UNSEEN.abs()) < 1e-5 < error(program, model, UNSEEN.abs()) < 0.05
