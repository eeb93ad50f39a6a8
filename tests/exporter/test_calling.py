"""A call of the program is rejected if the graph would ignore a part of it."""

import collections
import dataclasses
import enum
import logging
import math

import pytest
import torch
from torch.testing import assert_close

from onnxscript_ops import export, verify

X = torch.arange(3.0)
Two = collections.namedtuple("Two", "first second")


class Mode(enum.Enum):
    PLAIN = 1
    DOUBLE = 2


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    history: list
    log: logging.Logger = logging.getLogger(__name__)


def nested(views, others, table):
    return sum(views) / len(views) + sum(others) * len(table) + table["a"]


def with_settings(request, mode, scale, fill):
    return (request.x * len(request.history) * mode.value * scale).nan_to_num(fill)


@pytest.fixture(scope="module")
def of_containers():
    return export(nested, ([X, X], [X], {"a": X, "n": 1}, {}))


@pytest.fixture(scope="module")
def of_settings():
    return export(with_settings, (Request(X, [1]), Mode.DOUBLE, 1, math.nan))


@pytest.mark.parametrize(
    "args, message",
    [
        (([X, X, X], [X], {"a": X, "n": 1}), "no `views.2`"),
        (([X, X, None], [X], {"a": X, "n": 1}), "no `views.2`"),
        (([X, X, []], [X], {"a": X, "n": 1}), "no `views.2`"),
        (([X], [X, X], {"a": X, "n": 1}), "needs `views.1`"),
        (([X, [X]], [X], {"a": X, "n": 1}), "a single value for `views.1`"),
        ((X, [X], {"a": X, "n": 1}), "a list for `views`"),
        (([X, X], [X], {"a": X, "n": 1, "b": None}), "no `table.b`"),
        (([X, X], [X], {"a": X}), "needs `table.n`"),
        (([X, X], [X], {"a": X, "n": 1}, X), "no `argument 3`"),
        ((X, X, X, X, X), "a list for `views`"),
    ],
)
def test_another_structure_raises(of_containers, args, message):
    with pytest.raises(TypeError, match=message):
        of_containers(*args)


def test_other_containers_and_the_graphs_own_inputs_will_do(of_containers):
    a, b, c, d = torch.randn(4, 3)
    expected = nested([a, b], [c], {"a": d, "n": 1})
    assert_close(of_containers(Two(a, b), (c,), {"n": 1, "a": d})[0], expected)
    assert_close(of_containers(a, b, c, d)[0], expected)
    assert_close(of_containers(a, c, d, views_1=b)[0], expected)
    with pytest.raises(TypeError, match="takes 4 inputs, and got 5"):
        of_containers(a, c, d, d, views_1=b)
    with pytest.raises(TypeError, match="needs `others_0`"):
        of_containers(a, b, table_a=d)


@pytest.mark.parametrize(
    "history, mode, scale, name",
    [
        ([1, 2], Mode.DOUBLE, 1, "request.history"),
        ([1], Mode.PLAIN, 1, "mode"),
        ([1], Mode.DOUBLE, 1.0, "scale"),
        ([1], Mode.DOUBLE, torch.tensor(1), "scale"),
    ],
)
def test_a_changed_constant_raises(of_settings, history, mode, scale, name):
    with pytest.raises(ValueError, match=f"`{name}` is a constant"):
        of_settings(Request(X, history), mode, scale, math.nan)


def test_equal_constants_need_not_be_the_same_objects(of_settings):
    Request.log.isEnabledFor(logging.INFO)  # which fills its cache
    args = Request(-X, [1]), Mode.DOUBLE, 1, float("nan")
    assert_close(of_settings(*args)[0], with_settings(*args))


def test_verify_has_the_objects_of_the_example_and_a_string_is_no_output():
    def model(request):
        return {"kind": "text", "scores": request.x * len(request.history)}

    request = Request(X, [1, 2])
    program = export(model, (request,), output_names="keys")
    assert [value.name for value in program.model.graph.outputs] == ["scores"]
    assert_close(program(request), (2 * X,))
    assert verify(program, model=model).ok
