"""precision="float16"."""

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.float16.narrowing import emulated
from onnxscript_ops.precision.report import UNTRIED
from tests.precision.support import (
    UNSEEN,
    WIDTH,
    X,
    around,
    error,
    export,
    narrow_products,
    stored_types,
)
from tests.quantized.support import Holder, randn


def emulate(body, *inputs):
    graph = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {body}')
    model = ir.from_proto(onnx.shape_inference.infer_shapes(graph))
    return emulated(model).run(inputs)[0]


def test_the_emulation_overflows_where_the_cpu_provider_would_not():
    body = "(float16[2] x) => (float16[2] y) { s = Mul(x, x) y = Div(s, x) }"
    assert emulate(body, torch.tensor([3, 300]).half()).tolist() == [3, torch.inf]


@pytest.mark.parametrize(
    ("depth", "offset", "low", "high"), [(2048, 0, 0.006, 0.0075), (8192, 1, 0.07, 1)]
)
def test_the_emulation_loses_in_long_products_what_webgpu_does(depth, offset, low, high):
    """There, these two are off by 0.0066 and by 0.07."""
    a, b = (randn(16, depth) + offset).half(), ((randn(depth, 64, seed=1) + offset) / 16).half()
    y = emulate("(float16[m, k] a, float16[k, n] b) => (float16[m, n] y) {y = MatMul(a, b)}", a, b)
    assert low < relative_error(y.float(), a.float() @ b.float()) < high


@pytest.mark.parametrize("opset", [11, 20, 28])
def test_an_ordinary_model_is_narrow_throughout_and_keeps_its_edges(opset):
    model = around(F.relu)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    program = export(model, "float16", input_names=["x"], output_names=["y"], opset_version=opset)
    graph = program.model.graph
    assert [x.op_type for x in graph] == ["Cast", "Gemm", "Relu", "Gemm", "Cast"]
    assert [(x.name, x.dtype.name) for x in (*graph.inputs, *graph.outputs)] == [
        ("x", "FLOAT"),
        ("y", "FLOAT"),
    ]
    assert 2 * program.precision.size == program.precision.original_size
    assert error(program, model) < 0.003 and not program.precision.wide
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


#: Each with an input unlike the sample, on which plain float16 would be far off.
DELICATE = {
    "a large square": (lambda x: (60 * x) * (60 * x) / 1000, 5 * UNSEEN),
    "a small square": (lambda x: (x / 100) * (x / 100) * 30000, UNSEEN),
    "an offset": (lambda x: F.layer_norm(x + 1000, [WIDTH]), UNSEEN),
    "a difference": (lambda x: (x + 500) - 500, UNSEEN),
    "exponentials": (lambda x: x.exp() / x.exp().sum(-1, keepdim=True) * 30, 20 * UNSEEN),
    "an epsilon": (lambda x: (x - 9).relu() / ((x - 9).relu() + 1e-12) + x, UNSEEN),
    "a mask": (lambda x: (x + torch.where(x > 9, -1e9, 0.0)).softmax(-1) * 30, UNSEEN),
    "angles": (lambda x: (x * 300).sin(), UNSEEN),
}


@pytest.mark.parametrize("name", DELICATE)
def test_a_delicate_step_stays_wide_and_is_reported(name):
    step, unseen = DELICATE[name]
    program = export(model := around(step), "float16")
    assert error(program, model, unseen) < 0.01
    assert narrow_products(program)[-1] and "FLOAT16" in stored_types(program)
    assert any("test_float16.py" in kept.source for kept in program.precision.wide)


def test_what_leads_to_an_index_is_not_rounded():
    def model(x):
        return (x * 3).long(), x * 2

    program, edge = export(model, "float16"), torch.full_like(X, 0.99999)
    assert torch.equal(emulated(program.model).run([edge])[0], model(edge)[0])


def test_a_graph_in_which_nothing_is_safe_says_so():
    with pytest.warns(UserWarning, match="Nothing in this graph is safe in float16"):
        program = export(torch.exp, "float16")
    assert [kept.what for kept in program.precision.wide] == ["exp"]


def test_positions_beyond_the_samples_keep_their_digits():
    model = around(lambda x: x * (torch.arange(x.shape[0])[:, None] * 0.7).cos())
    program = export(model, "float16", dynamic_shapes=({0: "rows"},))
    assert narrow_products(program) == [True, True]
    assert error(program, model, randn(5000, WIDTH)) < 0.01


def test_a_tight_tolerance_keeps_the_weights_narrow_and_computes_wide():
    program = export(model := around(F.relu), "float16", tolerance=6e-4)
    assert stored_types(program) == ["FLOAT16"] * 2 and not any(narrow_products(program))
    assert error(program, model) < 6e-4
    assert {kept.module for kept in program.precision.wide} >= {"a", "b"}


def test_a_branch_is_narrowed_once_a_sample_takes_it():
    def choose(m, x):
        return torch.cond(x.sum() > 0, lambda: m.a(x), lambda: m.b(x))

    model = Holder(choose, a=nn.Linear(WIDTH, WIDTH), b=nn.Linear(WIDTH, WIDTH))
    program = export(model, "float16", X.abs())
    assert sorted(narrow_products(program)) == [False, True]
    assert {(x.what, x.reason) for x in program.precision.wide} >= {("b.weight", UNTRIED)}
    program = export(model, "float16", X.abs(), samples=[-X.abs()])
    assert narrow_products(program) == [True, True]
    assert error(program, model, -UNSEEN.abs()) < 0.01


def test_the_range_is_watched_inside_a_loop():
    def recur(m, x):
        state, states = torch.zeros(WIDTH), []
        for row in x:
            large = 3000 * m.a(state + row)
            state = (large / 3000).tanh()
            states.append(state)
        return torch.stack(states)

    model = Holder(recur, a=nn.Linear(WIDTH, WIDTH))
    program = export(model, "float16", dynamic_shapes=({0: "steps"},))
    assert "Loop" in [x.op_type for x in program.model.graph] and all(narrow_products(program))
    assert any("overflow" in kept.reason for kept in program.precision.wide)
    assert error(program, model, 20 * randn(5, WIDTH)) < 0.01
