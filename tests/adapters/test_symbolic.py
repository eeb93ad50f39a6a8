"""`autograd.Function.symbolic` and `register_custom_op_symbolic`."""

import onnxscript
import pytest
import torch
from onnxscript import opset17
from torch import randn
from torch.onnx import symbolic_helper

from onnxscript_ops import ExportError
from tests import support
from tests.support import DYNAMIC

ROWS = [{0: DYNAMIC}]


def function(real, symbolic, placeholder=None):
    class Plugin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            return (placeholder if placeholder and torch.onnx.is_in_onnx_export() else real)(*args)

    Plugin.symbolic = staticmethod(symbolic)
    apply = Plugin.apply  # bound before the export, as libraries do
    return lambda *args: apply(*args)


def constant(g, value):
    return g.op("Constant", value_t=torch.tensor(value))


def test_the_symbolic_is_exported_and_not_the_placeholder():
    top = function(
        lambda x, k: tuple(x.topk(k)),
        lambda g, x, k: g.op("TopK", x, constant(g, [k]), outputs=2),
        lambda x, k: (x.new_zeros(x.shape[0], k), x.new_zeros(x.shape[0], k).long()),
    )
    support.check(lambda x: top(x.sigmoid(), 2), randn(3, 5), dynamic=ROWS, replay=[[randn(4, 5)]])


def test_a_size_that_the_data_decides_is_not_the_placeholders():
    found = function(
        lambda x: x.nonzero(),
        lambda g, x: g.op("Transpose", g.op("NonZero", x), perm_i=[1, 0]),
        lambda x: torch.zeros(7, 1, dtype=torch.long),
    )

    def model(x):
        places = found(x > 0)
        return x[places[:, 0]], torch.arange(places.shape[0])

    support.check(model, randn(6), replay=[[randn(6).abs()], [-randn(6).abs()]])


@pytest.mark.parametrize("opset", [14, 20])
def test_old_spellings_and_the_old_exporters_helpers(opset):
    @symbolic_helper.parse_args("v", "i")
    def symbolic(g, x, axis):
        from torch.onnx import symbolic_opset9

        assert symbolic_helper._get_tensor_sizes(x) == [None, 5]
        total = g.op("ReduceSum", symbolic_opset9.relu(g, x), axes_i=[axis], keepdims_i=0)
        return g.op("Mul", g.op("Unsqueeze", total, axes_i=[0]), constant(g, 2))

    doubled = function(lambda x, axis: 2 * x.relu().sum(axis)[None], symbolic)
    options = {"dynamic": ROWS, "replay": [[randn(4, 5)]], "opset_version": opset}
    support.check(lambda x: doubled(x, 1) + 1, randn(3, 5), **options)


@pytest.mark.parametrize("forward", [torch.nn.functional.gelu, lambda x: numeric_gelu(x)])
def test_a_node_of_another_domain(forward):
    gelu = function(forward, lambda g, x: g.op("Neg", g.op("Neg", g.op("com.microsoft::Gelu", x))))
    options = {"dynamic": ROWS, "replay": [[randn(4, 5)]]}
    program = support.check(lambda x: gelu(x).flatten() * 2, randn(3, 5), **options)
    assert program.model.opset_imports["com.microsoft"] == 1


def numeric_gelu(x):
    """It reads the data through a pointer, as an extension does."""
    x.data_ptr()
    return torch.nn.functional.gelu(x)


def test_a_dynamic_size_as_an_argument():
    scaled = function(
        lambda x, n: x * n, lambda g, x, n: g.op("Mul", x, g.op("Cast", n, to_i=1)), lambda x, n: x
    )
    support.check(lambda x: scaled(x, x.shape[0]), randn(3), dynamic=ROWS, replay=[[randn(4)]])


def test_a_symbolic_that_calls_onnxscript():
    @onnxscript.script(onnxscript.values.Opset("tests.scripts", 1))
    def Leaky(x, slope: float):
        return opset17.LeakyRelu(x, alpha=slope)

    leaky = function(
        lambda x: x.where(x > 0, x / 4), lambda g, x: g.onnxscript_op(Leaky, x, slope_f=0.25)
    )
    assert support.op_types(support.check(leaky, randn(5))) == {"LeakyRelu": 1}


def test_a_symbolic_that_fails_is_refused():
    with pytest.raises(ExportError, match="Plugin.symbolic fails with ZeroDivisionError"):
        support.export(function(torch.relu, lambda g, x: 1 / 0), randn(2))


@torch.library.custom_op("tests::joined", mutates_args=())
def joined(
    xs: list[torch.Tensor], bias: torch.Tensor | None, gain: float, how: str
) -> torch.Tensor:
    return gain * getattr(torch, how)(torch.cat(xs))


joined.register_fake(lambda xs, bias, gain, how: torch.cat(xs))


def test_a_registered_symbolic_gets_every_argument_as_a_value():
    @symbolic_helper.parse_args("v", "v", "v", "s")
    def symbolic(g, xs, bias, gain, how):
        assert symbolic_helper._is_none(bias)
        whole = g.op("Concat", *symbolic_helper._unpack_list(xs), axis_i=0)
        return g.op("Mul", g.op(how.title(), whole), gain)

    def model(x):
        return joined([x, -x], None, 1.5, "tanh")

    torch.onnx.register_custom_op_symbolic("tests::joined", symbolic, 9)
    try:
        support.check(model, randn(3), dynamic=ROWS, replay=[[randn(4)]])
    finally:
        torch.onnx.unregister_custom_op_symbolic("tests::joined", 9)
    with pytest.raises(ExportError, match="no translation"):
        support.export(model, randn(3))


def test_a_function_that_forward_defines_and_that_inherits_its_symbolic():
    class Negated(torch.autograd.Function):
        symbolic = staticmethod(lambda g, x: g.op("Neg", x))

    def model(x):
        class Placeholder(Negated):
            forward = staticmethod(lambda x: x * 0 if torch.onnx.is_in_onnx_export() else -x)
            setup_context = staticmethod(lambda ctx, inputs, output: None)

        return Placeholder.apply(x)

    support.check(model, randn(3))
    assert "forward" not in vars(Negated)
