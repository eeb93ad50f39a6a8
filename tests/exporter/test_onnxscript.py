"""Translations that are written with onnxscript, and that call ours."""

import itertools

import numpy as np
import onnxscript
import pytest
import torch
import torch.nn.functional as F
from onnxscript import BOOL, FLOAT, INT64, opset9, opset10, opset11, opset17, opset18, script
from torch import randn
from torch.testing import assert_close

import onnxscript_ops
from onnxscript_ops import ExportError, aten, authoring, evaluate, implements
from onnxscript_ops.registry import declarations
from tests import support
from tests.support import DYNAMIC, Function

_names = itertools.count()
ROWS = {"dynamic": [{0: DYNAMIC}]}
microsoft = onnxscript.values.Opset("com.microsoft", 1)


def define(function, schema="(Tensor x) -> Tensor"):
    name = f"scripted::op{next(_names)}"
    operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
    operator.register_fake(function)
    return operator


def through_stock(model, x, table):
    options = {"dynamic_shapes": (({0: DYNAMIC},),), "verbose": False}
    return torch.onnx.export(Function(model), (x,), custom_translation_table=table, **options)


def check_every_entry_point(operator, x, other):
    def model(x):
        return operator(x)

    assert_close(evaluate(operator, other), operator(other))
    support.check(model, x, replay=[[other]], **ROWS)
    overload = operator._opoverload
    program = through_stock(model, x, {overload: onnxscript_ops.translation_table()[overload]})
    assert_close(program(other)[0], operator(other))


@script(default_opset=opset18)
def cube_over_square(x, gain: float):
    return gain * x * x * x / (x * x)


def test_a_script_gets_defaults_and_promotion():
    operator = define(lambda x, gain=0.1: gain * x, "(Tensor x, float gain=0.1) -> Tensor")
    implements(operator, compute="wide")(cube_over_square)
    check_every_entry_point(operator, randn(2).half(), torch.tensor([300, 2, 1]).half())
    x = randn(3, dtype=torch.float64)
    assert_close(evaluate(operator, x), operator(x), rtol=1e-14, atol=0)


@script()
def magnitude(x: FLOAT) -> FLOAT:
    if opset18.ReduceSum(x, keepdims=0) > 0.0:  # noqa: SIM108
        y = opset18.Identity(x)
    else:
        y = aten.neg(x)
    return y


@script()
def repeated(x: FLOAT, times: int) -> FLOAT:
    y = magnitude(x)
    for _ in range(times):
        y = aten.softmax(y, -1) + y
    going = opset18.ReduceMax(y, keepdims=0) < 100.0
    while going:
        y = y * 2.0
        going = opset18.ReduceMax(y, keepdims=0) < 100.0
    return y


def _repeated(x, times=2):
    y = x * x.sum().sign()
    for _ in range(times):
        y = y.softmax(-1) + y
    return y * 2 ** (100 / y.max()).log2().ceil()


def test_branches_loops_and_calls_in_a_script():
    operator = define(_repeated, "(Tensor x, int times=2) -> Tensor")
    implements(operator)(repeated)
    check_every_entry_point(operator, randn(2, 3).abs(), -randn(4, 3).abs())


def test_a_plain_translation_calls_a_script():
    operator = define(lambda x: 2 * x * x.sum().sign())
    implements(operator)(lambda x: magnitude(x) * 2)
    check_every_entry_point(operator, randn(2).abs(), -randn(4).abs())


@script()
def chosen(x, index: INT64, mask: BOOL):
    return opset18.Where(mask, opset18.Gather(x, index), 0.0)


def test_a_scripts_indices_and_masks_are_not_promoted():
    schema = "(Tensor x, Tensor index, Tensor mask) -> Tensor"
    operator = define(lambda x, index, mask: x[index] * mask, schema)
    implements(operator, compute="wide")(chosen)
    args = randn(3).half(), torch.tensor([2, 0], dtype=torch.int32), torch.tensor([True, False])
    assert_close(evaluate(operator, *args), operator(*args))


@script()
def old_softmax(x):
    return opset11.Softmax(x)


def flat_softmax(x):
    return x.flatten(1).softmax(1).view_as(x)


OLD = [
    (flat_softmax, old_softmax),
    (flat_softmax, lambda x: opset11.Softmax(x, axis=1)),
    (lambda x: x.flatten(1).log_softmax(1).view_as(x), lambda x: opset11.LogSoftmax(x)),
    (
        lambda x: x.sum(1)[None],
        lambda x: opset11.Unsqueeze(opset11.ReduceSum(x, axes=[1], keepdims=0), axes=[0]),
    ),
    (lambda x: x.clamp(min=0.5), lambda x: opset10.Clip(x, min=0.5)),
    (lambda x: F.pad(x, (0, 1), value=2), lambda x: opset10.Pad(x, pads=[0] * 5 + [1], value=2.0)),
    (lambda x: x[:, 1:3].clone(), lambda x: opset9.Slice(x, starts=[1], ends=[3], axes=[1])),
    (lambda x: x.topk(2)[0], lambda x: opset9.TopK(x, k=2)[0]),
    (lambda x: x.repeat_interleave(2, 2), lambda x: opset9.Upsample(x, [1.0, 1.0, 2.0])),
    (
        lambda x: torch.view_as_real(torch.fft.fft(x, dim=1)).clone(),
        lambda x: opset17.DFT(opset17.Unsqueeze(x, [3])),
    ),
]


@pytest.mark.parametrize(("meaning", "translation"), OLD)
def test_a_node_of_an_older_opset_keeps_its_meaning(meaning, translation):
    operator, x = define(meaning), randn(2, 4, 5)
    support.check(
        lambda x: operator(x),
        x,
        custom_translation_table={operator: translation},
        rtol=1e-4,
        atol=1e-4,
    )
    implements(operator)(translation)
    support.check(lambda x: operator(x), x, replay=[[randn(3, 4, 5)]], rtol=1e-4, atol=1e-4, **ROWS)


def test_an_old_meaning_that_we_lack_is_refused():
    operator = define(lambda x: x.repeat_interleave(2, 1))
    implements(operator)(lambda x: opset10.Resize(x, [1.0, 2.0]))
    with pytest.raises(ExportError, match="Resize has changed its meaning since opset 10"):
        evaluate(operator, randn(2, 2))


@script()
def fused_gelu(x):
    return opset18.Neg(microsoft.Gelu(x)) * -2.0


@pytest.mark.parametrize(
    "translation",
    [
        fused_gelu,
        lambda x: 2 * authoring.custom_node("com.microsoft::Gelu", x),
        lambda x: aten.mul(
            authoring.custom_node("com.microsoft::Gelu", x).typed(x.dtype, x.shape), 2
        ),
    ],
)
def test_another_domain(translation):
    operator = define(lambda x: 2 * F.gelu(x))
    implements(operator, compute="wide")(translation)
    program = support.check(
        lambda x: operator(x) + 1, randn(3).half(), replay=[[randn(4).half()]], **ROWS
    )
    assert program.model.opset_imports["com.microsoft"] == 1


def gated(x):
    halved = aten.glu(opset18.Neg(x))
    normal = aten.native_layer_norm(halved + 1, [4], None, None, 1e-5)[0]
    return aten.add.Tensor(aten.cumsum(normal, 0), halved, alpha=2) * 2


def _gated(x):
    halved = F.glu(-x)
    return (F.layer_norm(halved + 1, [4]).cumsum(0) + 2 * halved) * 2


def test_a_translation_calls_ours():
    operator, x, other = define(_gated), randn(3, 8), randn(5, 8)
    table = {operator._opoverload: gated}
    support.check(
        lambda x: operator(x), x, replay=[[other]], custom_translation_table=table, **ROWS
    )
    assert_close(through_stock(lambda x: operator(x), x, table)(other)[0], operator(other))
    implements(operator)(gated)
    check_every_entry_point(operator, x, other)


def test_sizes_pass_between_translations():
    operator = define(lambda x: x[x.shape[0] // 2 :] + torch.arange(x.shape[0] - x.shape[0] // 2))

    @implements(operator)
    def translation(x):
        tail = aten.slice(x, 0, x.shape[0] // 2)
        return aten.add(tail, aten.arange(tail.shape[0]))

    support.check(lambda x: operator(x), randn(6), replay=[[randn(9)]], **ROWS)


def test_a_replacement_builds_on_what_it_replaces(monkeypatch):
    key = torch.ops.aten.glu.default, False
    monkeypatch.setitem(declarations.declarations(), key, list(declarations.declarations()[key]))
    implements(aten.glu.default)(lambda x, dim: aten.glu(x, dim) + 1)
    x = randn(2, 4)
    assert_close(evaluate(torch.ops.aten.glu.default, x), F.glu(x) + 1)


def test_on_tensors_and_arrays_it_runs_at_once():
    x = randn(2, 4)
    assert_close(aten.glu(x, 0), F.glu(x, 0))
    assert_close(aten.max(x.numpy(), 1), tuple(part.numpy() for part in x.max(1)))
    assert_close(magnitude(-np.ones(2, np.float32)), np.ones(2, np.float32))


def foreach_cases():
    two = [0.5, 2.0]
    return [
        lambda a, b: torch._foreach_add(a, b, alpha=2) + torch._foreach_mul(a, two),
        lambda a, b: torch._foreach_div(a, a[1][0]) + torch._foreach_pow(2.0, a),
        lambda a, b: torch._foreach_addcmul(a, a, b, two) + torch._foreach_addcdiv(a, a, b, 3),
        lambda a, b: torch._foreach_norm(a) + torch._foreach_norm(a, 1, torch.float64),
        lambda a, b: torch._foreach_maximum(a, b) + torch._foreach_minimum(a, 0.0),
        lambda a, b: (
            torch._foreach_lerp(a, b, 0.25) + torch._foreach_max(a[1:]) + torch._foreach_erf(a)
        ),
        lambda a, b: [torch._foreach_mul_(b, a), torch._foreach_sub_(b, two), b][-1],
        lambda a, b: [torch._foreach_copy_(b[:1], a[:1]), torch._foreach_zero_(b[1:]), b][-1],
    ]


@pytest.mark.parametrize("case", foreach_cases())
def test_foreach(case):
    def model(x):
        return case([x, x[0]], [x.cos(), x[1].exp()])

    support.check(model, randn(3, 2), replay=[[randn(4, 2)]], **ROWS)
