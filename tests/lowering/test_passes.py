"""Translation knows no target, and every entry point goes through the target's passes."""

import dataclasses
import pathlib
import re

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from onnxscript_ops import targets
from onnxscript_ops.exporter import evaluation
from onnxscript_ops.graph import op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.importer import scripts
from onnxscript_ops.lowering import Rules, lower
from onnxscript_ops.translation import walk
from tests.ops.optimized import runtime_op_types
from tests.support import Function, check, export, op_types

aten = torch.ops.aten


def test_translation_keeps_composites_whole():
    def model(x, weight):
        y = F.linear(F.max_pool2d(x, 2), weight)
        return F.scaled_dot_product_attention(y, y, y).sigmoid().topk(2)

    program = torch.export.export(Function(model), (torch.randn(1, 2, 8, 8), torch.randn(3, 4)))
    graph = walk.translate(program, Builder(11)).model.graph
    expected = ["WindowMaxima", "Linear", "DotProductAttention", "Sigmoid", "Ranking"]
    assert [node.op_type for node in graph] == expected


def test_no_translation_can_ask_about_the_target():
    package = pathlib.Path(onnxscript_ops.__file__).parent
    assert not hasattr(Builder(20), "target")
    for folder in ("ops", "numerics", "graph", "registry"):
        for path in (package / folder).rglob("*.py"):
            assert not re.search(r"onnxscript_ops\.(lowering|targets)", path.read_text("utf-8")), (
                path
            )


@pytest.fixture
def target_with_a_pass(monkeypatch):
    rules = Rules("tanh_as_sinh")
    rules.replacing("Tanh")(op.Sinh)
    base = targets.find("onnxruntime")
    marked = dataclasses.replace(base, passes=(rules, *base.passes))
    monkeypatch.setitem(targets.TARGETS, "marked", lambda name: marked)
    yield "marked"
    targets.find.cache_clear()


def test_a_pass_serves_every_entry_point_and_reaches_subgraphs(target_with_a_pass):
    target, x = target_with_a_pass, torch.randn(3)
    branching = export(
        lambda x: torch.cond(x.sum() > 0, torch.tanh, torch.cos, (x,)), x, target=target
    )
    table = onnxscript_ops.translation_table(target=target)
    stock = torch.onnx.export(
        torch.nn.Tanh().eval(), (x,), custom_translation_table=table, verbose=False
    )
    single = evaluation.single_call(aten.tanh.default, [x], {}, None, target)[0]
    for model in (branching.model, stock.model, single):
        found = {node.op_type for node in model.graph.all_nodes()}
        assert "Sinh" in found and "Tanh" not in found


def test_a_norm_is_fused_inside_a_branch():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.rand(2, 8)
    program = check(lambda x: torch.cond(x.sum() > 0, norm, torch.cos, (x,)), x, opset_version=23)
    assert op_types(program)["RMSNormalization"] == 1


def test_one_error_lists_what_translation_and_lowering_refuse():
    def model(x, n):
        return torch.hash_tensor(x), n.view(torch.float8_e4m3fn).float()

    with pytest.raises(onnxscript_ops.ExportError) as caught:
        export(model, torch.ones(2), torch.ones(2, dtype=torch.uint8))
    refused = {entry.op: entry for entry in caught.value.unsupported}
    assert any("hash_tensor" in name for name in refused)
    assert "BitCast" in refused["aten.view.dtype"].reason
    assert "test_passes.py" in refused["aten.view.dtype"].source


def test_a_node_that_no_result_needs_is_not_refused():
    x = torch.randn(2, 8)
    assert op_types(check(torch.nn.LayerNorm(8), x, target="tensorrt")) == {"LayerNormalization": 1}


def centred(x):
    return x - x.mean(-1, keepdim=True)


def mean_square(x, power=2, axis=-1, keepdim=True):
    return x.pow(power).mean(axis, keepdim=keepdim)


NEAR_NORMS = {
    "mean minus x": lambda x: (c := x.mean(-1, keepdim=True) - x) / (mean_square(c) + 1e-5).sqrt(),
    "no keepdim": lambda x: (c := x - x.mean(-1)) / (mean_square(c, keepdim=False) + 1e-5).sqrt(),
    "other axes": lambda x: (c := centred(x)) / (mean_square(c, axis=0) + 1e-5).sqrt(),
    "sixth power": lambda x: (c := centred(x)) / (mean_square(c, 6) + 1e-5).sqrt(),
    "upside down": lambda x: (mean_square(c := centred(x)) + 1e-5).sqrt() / c,
    "varying eps": lambda x: (c := centred(x)) / (mean_square(c) + x[:, :1].abs()).sqrt(),
    "rms, no keepdim": lambda x: x / (mean_square(x, keepdim=False) + 1e-5).sqrt(),
    "rms, sixth power": lambda x: x / (mean_square(x, 6) + 1e-5).sqrt(),
    "rms, upside down": lambda x: (mean_square(x) + 1e-5).sqrt() / x,
    "rms, first axis": lambda x: x / (mean_square(x, axis=0) + 1e-5).sqrt(),
    "rms, varying eps": lambda x: x / (mean_square(x) + x[:, :1].abs()).sqrt(),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", NEAR_NORMS)
def test_what_is_nearly_a_norm_is_not_taken_for_one(name, optimize):
    x, weight, bias = torch.randn(8, 8), torch.randn(8), torch.randn(8)
    check(lambda x: NEAR_NORMS[name](x) * weight + bias, x, optimize=optimize, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("divide", [lambda c, v: c / v.sqrt(), lambda c, v: c * v.rsqrt()])
def test_a_true_layer_norm_is_one_node(divide):
    weight, bias = torch.randn(8), torch.randn(8)

    def model(x):
        c = centred(x)
        return divide(c, mean_square(c) + 1e-5) * weight + bias

    assert runtime_op_types(check(model, torch.randn(2, 3, 8))) == {"LayerNormalization": 1}


class Guarded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(3, 3))
        self.scores = torch.nn.Parameter(torch.arange(4.0))

    def forward(self, q):
        attended = F.scaled_dot_product_attention(q, q, q, self.mask)
        return attended, self.scores.amax(), self.scores.argmax(), self.scores.topk(2).indices


def test_guards_hold_for_weights_that_are_replaced():
    model, q = Guarded().eval(), torch.randn(1, 1, 3, 4)
    program = onnxscript_ops.export(model, (q,))
    model.mask[0] = -torch.inf
    model.scores.data[1] = torch.nan
    program.apply_weights({name: x.clone() for name, x in model.state_dict().items()})
    torch.testing.assert_close(tuple(program(q)), model(q), equal_nan=True)


def test_no_pass_touches_a_check():
    builder = Builder(11)
    with scripts.recording(builder):
        x = builder.wrap(ir.Value(name="x"), torch.float32, [2])
        checks = []
        for number in range(2):
            with builder.subgraph() as nodes:  # so that each is recorded
                checks.append(op.Gather(builder.constant(torch.ones(1)), 0))
            nodes[0].name = f"assumption {number}"
            builder.nodes += nodes
        model = walk.assemble(builder, [x.ir], [("y", x * checks[0] * checks[1])])
    lower(model.graph, builder, targets.find("onnxruntime"))
    names = [node.name for node in model.graph if node.op_type == "Gather"]
    assert names == ["assumption 0", "assumption 1"]
