"""A capture that fails prints nothing, and says in a few lines where and what to do."""

import functools

import pytest
import scipy.special
import torch

from onnxscript_ops import ExportError, export
from onnxscript_ops.lowering.target import Lowering


def fail_outside_the_model(x):
    raise AssertionError


fail_outside_the_model.__code__ = fail_outside_the_model.__code__.replace(
    co_filename=torch.overrides.__file__
)


def outside_pytorch(x):
    return torch.from_numpy(scipy.special.erf(x.numpy()))


def size_as_a_key(x):
    return x * functools.cache(abs)(x.shape[0])


def fixed_size(x):
    return x * ord("abcdef"[x.shape[0]])


def broken(x):
    return x @ x


def raising(x):
    raise NotImplementedError("no such mode")


def past_an_assertion(x):
    return fail_outside_the_model(x)


@pytest.mark.parametrize(
    "model, words",
    [
        (outside_pytorch, "custom_op"),
        (size_as_a_key, "key of a dict"),
        (fixed_size, "leave that axis out"),
        (broken, "call the model on the example"),
        (raising, "no such mode"),
        (past_an_assertion, "the tracer cannot follow"),
    ],
)
def test_the_message(model, words, capfd):
    with pytest.raises(ExportError, match=words) as caught:
        export(model, torch.ones(4, 3), dynamic_shapes=({0: "rows"},))
    lines = str(caught.value).splitlines()
    assert len(lines) <= 3 and caught.value.__cause__ is not None
    assert f"test_failures.py:{model.__code__.co_firstlineno + 1}: " in lines[1]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("model", [size_as_a_key, fixed_size])
def test_a_static_axis_is_a_way_out(model):
    x = torch.ones(4, 3)
    torch.testing.assert_close(export(model, x)(x)[0], model(x))


def test_a_fault_in_a_pass_is_explained(monkeypatch):
    monkeypatch.setattr(Lowering, "_annotate", fail_outside_the_model)
    with pytest.raises(ExportError, match="optimize=False") as caught:
        export(torch.nn.ReLU(), torch.ones(2))
    assert isinstance(caught.value.__cause__, AssertionError)
