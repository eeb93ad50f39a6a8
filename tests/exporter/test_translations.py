"""Whose translation runs, and what is said when there is none."""

import collections
import sys

import onnx_ir as ir
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from onnxscript import FLOAT, opset18
from parameterized import parameterized
from torch import nn
from torch.testing import assert_close

import onnxscript_ops
from onnxscript_ops import ExportError, evaluate, export, implements, translation_table
from onnxscript_ops.registry import aten, declarations
from tests import support


def define(name, function):
    """A `torch.library` operator of one tensor and one factor."""
    schema = "(Tensor x, float factor=2.0) -> Tensor"
    operator = torch.library.custom_op(f"tests::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(lambda x, factor=2.0: torch.empty_like(x))
    return operator


def scaled_sine(x, factor=2.0):
    return x.sin() * factor


first_unknown, second_unknown = define("first", scaled_sine), define("second", scaled_sine)


@pytest.fixture(autouse=True)
def registry_restored():
    table = declarations.declarations()
    saved = {key: list(translations) for key, translations in table.items()}
    yield
    for key in list(table):
        if key in saved:
            table[key] = saved[key]
        elif getattr(key[0], "namespace", "") == "tests":
            del table[key]


def torchlib_calls(job):
    """The functions of torchlib's operator modules that a job runs."""
    called = set()

    def watch(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_name.startswith(("aten_", "prims_", "operator_")):
            if "torch_lib" in code.co_filename:
                called.add(code.co_name)

    sys.setprofile(watch)
    try:
        job()
    finally:
        sys.setprofile(None)
    return called


def test_no_torchlib_translation_is_called():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GLU(), nn.Softsign()).eval()
    args, table = (torch.randn(2, 4),), translation_table()
    torch.onnx.export(nn.ReLU().eval(), args, verbose=False)  # its imports need not be watched
    assert torchlib_calls(lambda: torch.onnx.export(model, args, verbose=False))
    assert not torchlib_calls(lambda: export(model, args))
    assert not torchlib_calls(
        lambda: torch.onnx.export(model, args, custom_translation_table=table, verbose=False)
    )


def test_the_table_gives_our_results_inside_the_stock_exporter():
    def model(x):
        pooled = F.avg_pool2d(x, 2, divisor_override=3)
        return pooled, x.cumprod(1), x.reshape(x.shape[0] * 2, -1) * (x.shape[0] / 2), x.clone()

    program = torch.onnx.export(
        support.Function(model),
        (torch.randn(2, 2, 4, 4),),
        dynamic_shapes=(({0: "batch"},),),
        custom_translation_table=translation_table(),
        verbose=False,
    )
    x = torch.randn(3, 2, 4, 4)
    assert_close(program(x), model(x))


def test_the_table_keeps_small_constants_from_the_stock_optimizer():
    def model(x):
        return x + 1e-8, x[0] - 1e-9, x * 1.000001, torch.special.i0(x)

    x, table = torch.tensor([0.0, 3.0, 7.5]), translation_table()
    program = torch.onnx.export(
        support.Function(model), (x,), custom_translation_table=table, verbose=False
    )
    assert_close(program(x), model(x), rtol=5e-7, atol=0)


def test_one_error_lists_every_unsupported_operator():
    def model(x):
        x = first_unknown(x).relu()
        x = second_unknown(x)
        return first_unknown(x)

    with pytest.raises(ExportError, match="2 operators cannot be exported") as caught:
        export(model, torch.ones(2))
    first, second = caught.value.unsupported
    line = model.__code__.co_firstlineno
    assert (first.op, first.count) == ("tests.first.default", 2)
    assert (second.op, second.count) == ("tests.second.default", 1)
    assert first.source.endswith(f"test_translations.py:{line + 1}")
    assert second.source.endswith(f"test_translations.py:{line + 2}")
    assert str(first) in str(caught.value)
    assert "onnxscript_ops.implements" in first.way_out


def test_an_axis_that_the_model_fixes_is_not_made_static_unnoticed():
    with pytest.raises(ExportError, match="to be dynamic"):
        export(lambda x: x.view(4), torch.ones(4), dynamic_shapes=({0: torch.export.Dim("n")},))


def test_a_users_operator_serves_every_entry_point():
    @implements(first_unknown, compute="wide")
    def translate(x, factor):
        return opset18.Sin(x) * factor

    x = torch.randn(3).bfloat16()
    assert_close(evaluate(first_unknown, x, 4.0), x.sin() * 4)
    support.check(lambda x: first_unknown(x), x, opset_version=14)
    model, table = support.Function(first_unknown), translation_table()
    stock = torch.onnx.export(model, (x,), custom_translation_table=table, verbose=False)
    assert_close(stock(x)[0], x.sin() * 2)


def test_a_users_translation_replaces_ours():
    implements(aten.relu.default)(lambda x: opset18.Max(x, 0))
    assert support.op_types(support.check(torch.relu, torch.randn(3))) == {"Max": 1}


def test_no_overload_is_registered_twice():
    table = declarations.declarations()
    assert [key for key, translations in table.items() if len(translations) > 1] == []


@parameterized.expand(
    [
        (lambda x, factor: opset18.Cast(x, to=ir.DataType.DOUBLE), "gives torch.float64"),
        (lambda x, factor: opset18.Concat(x, x, axis=0), r"not the shape \[3\]"),
        (lambda x: x, "argument `factor`: 5.0 is not implemented"),
        (lambda x, factor: x if x[0] > 0 else -x, "Python branches on a value"),
    ]
)
def test_a_faulty_translation_is_caught_by_name(function, message):
    implements(first_unknown)(function)
    with pytest.raises(ExportError, match=f"tests.first.default.*{message}"):
        evaluate(first_unknown, torch.ones(3), 5.0)


def test_an_old_opset_names_the_lowest_that_works():
    implements(second_unknown)(
        lambda x, factor: opset18.LpPool(x[None, None], kernel_shape=[1], ceil_mode=1)[0, 0]
    )
    with pytest.raises(ExportError, match="pass opset_version=18 or higher"):
        support.export(second_unknown, torch.ones(3), opset_version=14)


@onnxscript.script()
def sine(x: FLOAT) -> FLOAT:
    return opset18.Sin(x)


@onnxscript.script()
def scripted(x: FLOAT, factor: float = 2.0) -> FLOAT:
    if opset18.ReduceMax(x, keepdims=0) < 1000.0:  # noqa: SIM108
        y = sine(x)
    else:
        y = opset18.Identity(x)
    return y * opset18.Constant(value_float=factor)


def traced(x, factor=2.0):
    assert (x.dtype, x.shape[0]) == (ir.DataType.FLOAT, 3)
    return opset18.Sin(x) * opset18.ReduceMax(opset18.Constant(value_floats=[factor]), [0])


@parameterized.expand([(traced, 14), (traced, 20), (scripted, 20)])
def test_a_table_written_for_the_stock_exporter_is_honoured(function, opset):
    table = {torch.ops.tests.first.default: function}
    model = lambda x: first_unknown(x + 1, 3.0) + first_unknown(x)  # noqa: E731
    support.check(model, torch.randn(3), custom_translation_table=table, opset_version=opset)


def test_a_table_may_use_another_domain_and_wins_over_our_translation():
    microsoft = onnxscript.values.Opset("com.microsoft", 1)

    @onnxscript.script()
    def fused(x: FLOAT) -> FLOAT:
        return microsoft.Gelu(x)

    table = {aten.gelu.default: fused}
    program = support.check(lambda x: F.gelu(x) + 1, torch.randn(3), custom_translation_table=table)
    domains = collections.Counter(node.domain for node in program.model.graph)
    assert domains["com.microsoft"] == program.model.opset_imports["com.microsoft"] == 1


def test_evaluate_gives_what_the_overload_gives():
    x = torch.randn(2, 4)
    original = x.clone()
    assert_close(evaluate(aten.max.dim, x, 1), tuple(x.max(1)))
    assert_close(evaluate(aten.add_.Tensor, x, 1, alpha=2), x + 2)
    assert_close(evaluate(aten.view_as_complex.default, x[:, :2]), torch.complex(x[:, 0], x[:, 1]))
    assert evaluate(aten.item.default, x[0, 0]) == x[0, 0].item()
    assert torch.equal(x, original)
    with pytest.raises(TypeError, match="has several overloads"):
        evaluate(aten.add, x, x)


def test_the_public_names():
    assert sorted(onnxscript_ops.__all__) == [
        "ExportError",
        "InputError",
        "Report",
        "Summary",
        "VerificationError",
        "aten",
        "compare",
        "evaluate",
        "export",
        "export_for_generation",
        "export_pretrained",
        "implements",
        "patched",
        "translation_table",
        "verify",
        "verify_pretrained",
    ]
