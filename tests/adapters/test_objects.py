"""Ordinary objects as inputs and outputs, and how a program binds its arguments."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from onnxscript_ops import ExportError, export


@dataclasses.dataclass(frozen=True)
class Request:
    features: torch.Tensor
    gain: float
    dtype: torch.dtype = torch.float64


class Batch(collections.UserDict):
    def __getattr__(self, name):
        if name in vars(self).get("data", ()):
            return self.data[name]
        raise AttributeError(name)


class Slotted:
    __slots__ = ("features", "owner")

    def __init__(self, features):
        self.features, self.owner = features, self


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Request(x, 2.0),
        lambda x: Batch(features=x),
        lambda x: types.SimpleNamespace(features=x, act=torch.tanh),
        Slotted,
    ],
)
@pytest.mark.parametrize("spec", [{0: "n"}, {"features": {0: "n"}}, [{0: "n"}]])
def test_an_object_as_input(make, spec):
    def model(request):
        assert type(request) is type(example)
        return request.features.tanh()

    first, other = randn(3), randn(5)
    example = make(first)
    program = export(model, (example,), dynamic_shapes=(spec,))
    assert names(program.model.graph.inputs) == ["request_features"]
    assert program.model.graph.inputs[0].shape[0].value == "n"
    assert_close(program(make(other))[0], other.tanh())
    assert example.features is first
    assert_close(torch.onnx.ONNXProgram(program.model, None)(make(other))[0], other.tanh())
    assert_close(pytree.tree_map(torch.neg, example).features, -first)


def test_the_rest_of_an_object_is_constant():
    x = randn(3)
    program = export(
        lambda r, dtype: (r.features * r.gain).to(r.dtype).to(dtype), (Request(x, 2.0), torch.half)
    )
    assert_close(program(Request(x, 2.0), torch.half)[0], (x * 2).half())
    with pytest.raises(ValueError, match="exported with 2.0"):
        program(Request(x, 3.0), torch.half)


def test_objects_as_outputs_and_their_keys():
    Pair = collections.namedtuple("Pair", "low high")

    def model(x):
        found = [{"boxes": x + 1, "none": None}, {"boxes": x + 2}]
        return x.sin(), Batch(x=-x), Slotted(x * 2), Pair(x - 1, [x * 3]), found

    x = randn(2)
    program = export(model, x, output_names="keys")
    expected = ["sin", "x.1", "features", "low", "high.0", "4.0.boxes", "4.1.boxes"]
    assert names(program.model.graph.outputs) == expected
    assert_close(program(x), (x.sin(), -x, x * 2, x - 1, x * 3, x + 1, x + 2))


@pytest.mark.parametrize(
    ("family", "settings"), [("Llama", {}), ("Mistral", {"sliding_window": 64})]
)
@torch.no_grad()
@pytest.mark.slow
def test_a_cache_goes_in_and_comes_out(family, settings):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def feed(past, new):
        cache = model(torch.randint(32, (1, past))).past_key_values
        return {"input_ids": torch.randint(32, (1, new)), "past_key_values": cache}

    example, other = feed(3, 2), feed(7, 4)
    shapes = {"input_ids": {1: "new"}, "past_key_values": {2: "past"}}
    program = export(model, kwargs=example, dynamic_shapes=shapes, output_names="keys")
    assert example["past_key_values"].get_seq_length() == 3
    assert names(program.model.graph.outputs)[1].endswith(".layers.0.keys")
    expected = model(**copy.deepcopy(other))
    (layer,) = expected.past_key_values.layers
    assert_close(
        program(**other)[:3], (expected.logits, layer.keys, layer.values), atol=1e-4, rtol=1e-4
    )


class Keywords(nn.Module):
    def forward(self, x, *args, **kwargs):
        return x.sum() + kwargs["ids"].sum() - 2 * kwargs["mask"].sum()


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_shapes": {"ids": {0: "n"}}},
        {"dynamic_shapes": {"x": None, "kwargs": {"ids": {0: "n"}, "mask": None}}},
        {"dynamic_shapes": (None, {0: "n"}, None)},
        {"dynamic_axes": {"ids": {0: "n"}}},
        {"dynamic_axes": {"b": {0: "n"}}, "input_names": ["a", "b", "c"]},
    ],
)
def test_dynamic_axes_reach_through_keywords(options):
    x, ids, mask = randn(2), randn(5), randn(4)
    program = export(Keywords(), (x,), kwargs={"ids": randn(3), "mask": mask}, **options)
    assert program.model.graph.inputs[1].shape[0].value == "n"
    assert_close(program(mask=mask, ids=ids, x=x)[0], Keywords()(x, ids=ids, mask=mask))


def test_dynamic_axes_follow_keywords_that_are_in_another_order():
    options = {"input_names": ["second", "first"], "dynamic_axes": {"second": [0]}}
    program = export(lambda x, y: (x, y), kwargs={"y": randn(2), "x": randn(3)}, **options)
    assert [x.shape.is_static() for x in program.model.graph.inputs] == [False, True]


def test_dynamic_shapes_that_fit_no_input_are_refused():
    with pytest.raises(ExportError, match=r"dynamic_shapes\['r'\] has \['rows'\]"):
        export(
            lambda r: r.features, (Request(randn(2), 1.0),), dynamic_shapes=({"rows": {0: "n"}},)
        )


def test_arguments_bind_by_name():
    a, b = randn(2, 3)
    program = export(lambda x, k, y: x - k * y, (a, 2, b), input_names=["left", "right"])
    for result in (
        program(y=b, x=a),
        program(a, y=b, k=2),
        program(right=b, left=a),
        program(a, b),
    ):
        assert_close(result[0], a - 2 * b)
    with pytest.raises(TypeError, match="takes no `z`"):
        program(x=a, z=b)
    with pytest.raises(TypeError, match="needs `y`"):
        program(x=a)


def test_dicts_bind_by_key():
    a, b = randn(2, 3)
    program = export(lambda d: d["a"] - d["b"], ({"a": a, "b": b}, {}))
    assert_close(program({"b": b, "a": a})[0], a - b)
    assert_close(program(a, b)[0], a - b)
    with pytest.raises(TypeError, match="takes no `d.c`"):
        program({"a": a, "c": b})


@pytest.mark.filterwarnings("ignore:.*already registered")
def test_the_user_can_still_register_a_class():
    @dataclasses.dataclass
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    pair = Pair(randn(2), randn(2))
    for _ in range(2):
        assert_close(
            export(lambda p: p.first - p.second, (pair,))(pair)[0], pair.first - pair.second
        )
        torch.export.register_dataclass(Pair)
