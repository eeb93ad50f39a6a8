"""`export` as people call it."""

import collections
import concurrent.futures
import copy
import dataclasses
import inspect
import io
import os
import pathlib
import subprocess
import sys

import onnx
import pytest
import torch
from parameterized import parameterized
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from onnxscript_ops import ExportError, export
from tests import support


class Pair(nn.Module):
    def forward(self, x, y):
        return x + y, x * y


def small_network():
    return nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, 2)).eval()


def shapes(values):
    return {value.name: [getattr(n, "value", n) for n in value.shape] for value in values}


def test_it_has_every_argument_and_default_of_the_stock_exporter():
    ours = inspect.signature(export).parameters
    for name, stock in inspect.signature(torch.onnx.export).parameters.items():
        assert (ours[name].default, ours[name].kind) == (stock.default, stock.kind), name


@parameterized.expand(
    [
        ("report", True),
        ("profile", True),
        ("training", torch.onnx.TrainingMode.TRAINING),
        ("operator_export_type", torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK),
        ("export_modules_as_functions", True),
        ("autograd_inlining", False),
    ]
)
def test_an_argument_that_cannot_be_honoured_raises(name, value):
    with pytest.raises(ExportError, match=f"`{name}` cannot be honoured"):
        export(nn.ReLU(), (torch.ones(2),), **{name: value})


def test_a_bare_tensor_and_a_plain_function():
    x = torch.randn(3)
    program = export(lambda signal: signal.sin(), x)
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert [value.name for value in program.model.graph.inputs] == ["signal"]
    assert_close(program(x)[0], x.sin())


def test_nested_and_keyword_only_inputs_and_nested_outputs():
    class Model(nn.Module):
        def forward(self, pair, table, *, scale):
            return {"sum": pair[0] + pair[1], "more": [table["a"] * scale, None]}

    a, b, c, scale = torch.randn(4, 3)
    program = export(Model(), ([a, b], {"a": c}), kwargs={"scale": scale})
    assert_close(program([a, b], {"a": c}, scale=scale), (a + b, c * scale))


def test_a_dict_at_the_end_of_args_is_keywords_as_in_the_stock_exporter():
    x, y = torch.randn(2, 3)
    assert_close(export(Pair(), (x, {"y": y}))(x, y=y), (x + y, x * y))


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    largest: torch.Tensor


Extremes = collections.namedtuple("Extremes", "low high")


def test_dataclass_and_named_tuple_outputs():
    x = torch.randn(3)
    program = export(lambda x: (Result(x.sum(), x.max()), Extremes(-x, x + 1)), x)
    assert_close(program(x), (x.sum(), x.max(), -x, x + 1))


def test_none_and_numbers_among_the_inputs_are_constants():
    def model(x, bias, scale, y):
        return x * scale + y if bias is None else bias

    x, y = torch.randn(2, 3)
    program = export(model, (x, None, 2.5, y))
    assert [value.name for value in program.model.graph.inputs] == ["x", "y"]
    assert_close(program(x, None, 2.5, y)[0], x * 2.5 + y)
    with pytest.raises(ValueError, match="exported with 2.5"):
        program(x, None, 3.0, y)


def test_an_integer_input_can_be_dynamic():
    x = torch.randn(9)
    program = export(lambda x, n: x * n, (x, 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert_close(program(x, 5)[0], x * 5)


def test_one_example_tensor_passed_twice_is_two_inputs():
    x, y = torch.randn(2, 3)
    assert_close(export(Pair(), (x, x))(x, y), (x + y, x * y))


def test_an_output_that_is_an_input_a_constant_or_returned_twice():
    def model(x):
        y = x + 1
        return x, y, y, torch.ones(2)

    program = support.check(model, torch.randn(2), output_names=list("abcd"))
    assert [value.name for value in program.model.graph.outputs] == list("abcd")


@parameterized.expand(
    [
        ({"dynamic_shapes": ({0: "batch"}, {0: "batch"})},),
        ({"dynamic_shapes": {"x": {0: Dim("batch")}, "y": (Dim("batch"), None)}},),
        ({"dynamic_axes": {"left": {0: "batch"}, "right": [0], "sum": {0: "batch"}}},),
    ]
)
def test_named_dynamic_axes(options):
    names = {"input_names": ["left", "right"], "output_names": ["sum", "product"]}
    program = export(Pair(), (torch.ones(2, 3), torch.ones(2, 3)), **names, **options)
    graph = program.model.graph
    assert shapes(graph.inputs)["left"] == shapes(graph.outputs)["sum"] == ["batch", 3]
    x, y = torch.randn(2, 1, 3)
    assert_close(program(x, y), (x + y, x * y))


def test_a_derived_size_is_named_by_its_formula():
    program = export(lambda x: torch.cat([x, x]), torch.ones(3), dynamic_shapes=({0: "n"},))
    assert list(shapes(program.model.graph.outputs).values()) == [["2*n"]]


@parameterized.expand(
    [
        ({"input_names": ["a", "a"]}, "'a' is repeated"),
        ({"input_names": ["a"], "output_names": ["a"]}, "'a' is repeated"),
        ({"output_names": ["a", "b", "c"]}, "3 names, but the graph has 2 outputs"),
        ({"output_names": "sum"}, "must be a list of names"),
        ({"dynamic_axes": {"z": [0]}}, r"names \['z'\]"),
        ({"dynamic_axes": {"x": [4]}}, "has 1 axes"),
        ({"dynamic_axes": {"x": [0]}, "dynamic_shapes": (None, None)}, "not both"),
    ]
)
def test_bad_names_are_refused(options, message):
    with pytest.raises(ExportError, match=message):
        export(Pair(), (torch.ones(2), torch.ones(2)), **options)


def test_a_name_that_the_graph_already_uses():
    model, x = small_network(), torch.randn(1, 4)
    program = export(model, x, input_names=["0.bias"], output_names=["relu"])
    assert_close(program(x)[0], model(x))


def test_an_exported_program_fresh_or_loaded():
    def model(x):
        y = x * 2
        y.flatten()[1:3] += 1
        return y

    x, larger = torch.randn(3, 2), torch.randn(5, 2)
    captured = torch.export.export(
        support.Function(model), (x,), dynamic_shapes=(({0: Dim.AUTO},),)
    )
    file = io.BytesIO()
    torch.export.save(captured, file)
    for source in (captured, torch.export.load(file), captured.run_decompositions()):
        program = export(source, input_names=["x"], dynamic_axes={"x": {0: "rows"}})
        assert shapes(program.model.graph.inputs) == {"x": ["rows", 2]}
        assert_close(program(larger)[0], model(larger))
    with pytest.raises(ExportError, match="fixes it at 2"):
        export(captured, input_names=["x"], dynamic_axes={"x": [1]})


def test_tied_weights_are_stored_once():
    embedding, head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
    head.weight = embedding.weight
    program = support.check(nn.Sequential(embedding, head), torch.tensor([[3, 7]]))
    sizes = [value.const_value.size for value in program.model.graph.initializers.values()]
    assert sizes.count(400) == 1


def test_weights_are_not_copied():
    model = small_network()
    stored = export(model, torch.ones(1, 3, 4)).model.graph.initializers.values()
    addresses = {value.const_value.raw.data_ptr() for value in stored}
    assert {parameter.data_ptr() for parameter in model.parameters()} <= addresses


def test_weights_as_inputs():
    model, x = small_network(), torch.randn(1, 4)
    kept = export(model, x, keep_initializers_as_inputs=True).model.graph
    assert {value.name for value in kept.inputs} == {"input", *model.state_dict()}
    assert set(model.state_dict()) <= set(kept.initializers)
    bare = export(model, x, export_params=False)
    assert not set(model.state_dict()) & set(bare.model.graph.initializers)
    weights = [model.state_dict()[value.name] for value in bare.model.graph.inputs[1:]]
    assert_close(support.run(bare, x, *weights)[0], model(x))


def test_apply_weights_takes_a_state_dict():
    model, other, x = small_network(), small_network(), torch.randn(1, 3, 4)
    program = export(model, x)
    program.apply_weights(other.state_dict())
    assert_close(program(x)[0], other(x))


def test_the_model_and_the_inputs_are_left_as_they_were():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.norm(x.mul_(2)) + self.calls

    model, x = Model().train(), torch.randn(4, 3)
    state, original = copy.deepcopy(model.state_dict()), x.clone()
    with pytest.warns(UserWarning) as caught:
        program = export(model, x, state=False)
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(word in messages for word in ("training mode", "writes to x"))
    assert model.training
    assert_close((model.state_dict(), x), (state, original), rtol=0, atol=0)
    assert_close(program(x)[0], copy.deepcopy(model)(x.clone()))


def test_a_tensor_attribute_that_the_model_writes_is_left_as_it_was():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = torch.zeros(2)

        def forward(self, x):
            return x + self.steps.add_(1)

    model = Model()
    program = export(model, torch.ones(2), state=False)
    assert model.steps.tolist() == [0, 0]
    assert program(torch.ones(2))[0].tolist() == [2, 2]


def test_two_exports_in_two_threads():
    models, x = [small_network() for _ in range(4)], torch.randn(2, 4)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(lambda m: export(m, x, dynamic_shapes=({0: "n"},)), models))
    for model, program in zip(models, programs):
        assert_close(program(x)[0], model(x))


def test_each_node_says_where_it_comes_from():
    class Block(nn.Module):
        def forward(self, x):
            return self.helper(x)

        def helper(self, x):
            return x.tanh()

    line = Block.helper.__code__.co_firstlineno + 1
    model = nn.Sequential(collections.OrderedDict(first=nn.Linear(2, 2), block=Block())).eval()
    proto = export(model, torch.ones(1, 2)).model_proto
    origins = [{p.key: p.value for p in node.metadata_props} for node in proto.graph.node]
    assert all({"aten_op", "module", "source"} <= set(origin) for origin in origins)
    assert (origins[0]["aten_op"], origins[0]["module"]) == ("aten.linear.default", "first")
    assert (origins[-1]["aten_op"], origins[-1]["module"]) == ("aten.tanh.default", "block")
    assert origins[-1]["source"].endswith(f"test_arguments.py:{line}")
    assert not any(os.path.isabs(origin["source"]) for origin in origins)
    assert str(pathlib.Path(__file__).parents[2]).encode() not in proto.SerializeToString()
    bare = export(model, torch.ones(1, 2), metadata=False).model_proto
    assert not any(node.metadata_props for node in bare.graph.node)
    onnx.checker.check_model(bare, full_check=True)


def test_it_is_silent_unless_asked(capfd):
    export(nn.ReLU(), torch.ones(2), verbose=False)
    assert capfd.readouterr() == ("", "")
    export(nn.ReLU(), torch.ones(2), verbose=True)
    assert "translating" in capfd.readouterr().err


FRESH_PROCESS = """
import hashlib, logging, sys, warnings
import onnxscript.evaluator, torch

def state():
    return (
        onnxscript.evaluator.default(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.get_num_threads(), torch.random.get_rng_state().tolist(), logging.root.level,
        dict(torch._decomp.decomposition_table), dict(vars(torch.fx.config)),
    )

import torch.fx.config, torch._decomp, torch._refs
before = state()
import onnxscript_ops
assert state() == before
torch.manual_seed(0)
model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
for _ in range(2):
    program = onnxscript_ops.export(model, torch.ones(2, 3, 8), dynamic_shapes=({0: "n", 1: "t"},))
    print(hashlib.sha256(program.model_proto.SerializeToString()).hexdigest())
assert not [name for name in sys.modules if "torch_lib.ops" in name], "torchlib was loaded"
"""


@pytest.mark.slow
def test_importing_changes_nothing_and_the_bytes_are_always_the_same():
    digests = []
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        done = subprocess.run(
            [sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        digests += done.stdout.split()
    assert len(digests) == 4
    assert len(set(digests)) == 1


def test_an_exportable_module_brings_its_own_arguments():
    class Model(torch.onnx.ExportableModule):
        def forward(self, x):
            return x + 1

        def example_arguments(self):
            return (torch.ones(3),), None

        def input_names(self):
            return ["signal"]

        def dynamic_shapes(self):
            return ({0: "length"},)

    assert shapes(export(Model()).model.graph.inputs) == {"signal": ["length"]}
