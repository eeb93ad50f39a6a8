"""A user's operators that write to their arguments."""

import pytest
import torch
import torch._export.config
from onnxscript import opset18
from torch.testing import assert_close

from onnxscript_ops import ExportError, export, implements
from tests import support
from tests.support import DYNAMIC


def define(name, schema, function, writes, fake=lambda *args: None):
    operator = torch.library.custom_op(
        f"writing::{name}", function, mutates_args=writes, schema=schema
    )
    operator.register_fake(fake)
    return operator


def scaler(name):
    def scale(x, factor):
        x.mul_(factor)

    return define(name, "(Tensor(a!) x, float factor) -> ()", scale, ["x"])


def _tally(x, total, others):
    before = total.clone()
    total.add_(x)
    for other in others:
        other.sub_(x)
    return before


scale, tabled, untranslated = scaler("scale"), scaler("tabled"), scaler("untranslated")
forgetful = scaler("forgetful")
tally = define(
    "tally",
    "(Tensor x, Tensor(a!) total, Tensor(b!)[] others) -> Tensor",
    _tally,
    ["total", "others"],
    lambda x, total, others: torch.empty_like(total),
)
implements(scale)(lambda x, factor: x * factor)
implements(forgetful)(lambda x, factor: None)
implements(tally)(lambda x, total, others: [total, total + x, *(other - x for other in others)])


@pytest.fixture(params=["as captured", "functionalized", "functionalized the earlier way"])
def check(request):
    """Exports a model of one matrix with dynamic rows, and compares it at two sizes."""
    newer = "earlier" not in request.param

    def check(model, **options):
        captured = torch.export.export(
            support.Function(model), (torch.randn(4, 3),), dynamic_shapes=(({0: DYNAMIC},),)
        )
        if request.param != "as captured":
            with torch._export.config.patch(enable_auto_functionalized_v2_for_export=newer):
                captured = captured.run_decompositions()
        program = export(captured, **options)
        for x in (torch.randn(4, 3), torch.randn(6, 3)):
            assert_close(support.run(program, x), support.as_onnx(model(x)))

    return check


def writing_to(view, operator):
    def model(x):
        y = x + 1
        before = y * 2
        operator(view(y), 3.0)
        return before, y, y.t() - 1

    return model


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[1:], lambda y: y[:, 1]])
def test_what_the_translation_returns_is_written(check, view):
    check(writing_to(view, scale))


def test_results_come_before_what_is_written(check):
    def model(x):
        total, others = x.sin(), [x.cos(), x.exp()]
        return tally(x, total, others), total, others

    check(model)


def test_a_custom_translation_table_writes_too(check):
    table = {tabled: lambda x, factor: opset18.Mul(x, factor)}
    check(writing_to(lambda y: y[1:], tabled), custom_translation_table=table)


def test_a_table_entry_for_an_in_place_operator_writes_through_a_view():
    def model(x):
        y = x * 2
        y[0].add_(x[1]).neg_()
        return y

    table = {torch.ops.aten.add_.Tensor: lambda a, b: opset18.Add(a, b)}
    support.check(model, torch.randn(2, 3), custom_translation_table=table)


def test_without_a_translation_the_operator_is_named(check):
    with pytest.raises(ExportError, match="writing.untranslated.default.* has no translation"):
        check(writing_to(lambda y: y, untranslated))


@pytest.mark.parametrize("table", [None, {forgetful: lambda x, factor: None}])
def test_a_translation_that_leaves_out_the_write_is_refused(check, table):
    with pytest.raises(ExportError, match="then the new value of x"):
        check(writing_to(lambda y: y, forgetful), custom_translation_table=table)


def test_a_like_name_does_not_make_an_operator_the_functional_form_of_another():
    def accumulate(x, total):
        total.add_(x)

    writer = define("sum_", "(Tensor x, Tensor(a!) total) -> ()", accumulate, ["total"])
    namesake = define("sum", "(Tensor x, Tensor total) -> Tensor", torch.add, [], torch.add)
    implements(namesake)(lambda x, total: x + total)
    with pytest.raises(ExportError, match="writing.sum_.default"):
        export(lambda x, total: (writer(x, total), total + 1), (torch.ones(2), torch.ones(2)))
