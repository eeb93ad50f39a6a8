"""Scripts that were written for either of the stock exporters."""

import inspect

import pytest
import torch
from torch import nn, randn
from torch.onnx import export as imported_before
from torch.testing import assert_close

from onnxscript_ops import export, patched


def test_the_old_defaults_are_evaluation_mode_and_one_file(tmp_path):
    model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Dropout())
    model[0].eval()
    x = randn(3, 40)
    program = export(model, x, tmp_path / "m.onnx", dynamo=False)
    assert [module.training for module in model.modules()] == [True, False, True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert_close(program(x)[0], model.eval()(x))


def test_the_old_exporter_takes_a_list_as_one_argument():
    a, b = randn(2, 3)
    assert_close(export(lambda pair: pair[0] - pair[1], [a, b], dynamo=False)([a, b])[0], a - b)


@pytest.mark.parametrize(
    "given",
    [["a", "b"], ["a", "k", "b"], ["a", "none", "k", "b"], ["a", "k", "b", "weight", "bias"]],
)
def test_surplus_input_names(given):
    example = randn(2), None, 3, randn(2)
    options = {"input_names": given, "dynamic_axes": {"b": [0]}}
    inputs = export(lambda x, none, k, y: (x * k, y), example, **options).model.graph.inputs
    assert [(x.name, x.shape.is_static()) for x in inputs] == [("a", True), ("b", False)]


def test_patched_sends_the_stock_call_to_us_and_ends():
    model, x, parameters = nn.ReLU().eval(), randn(2), inspect.signature(torch.onnx.export)
    with pytest.raises(ZeroDivisionError), patched(output_names=["ours"]):
        assert inspect.signature(torch.onnx.export) == parameters
        for call in (torch.onnx.export, imported_before):
            result = call(model, x, dynamo=False, output_names=["theirs"]).model
            assert (result.producer_name, result.graph.outputs[0].name) == (
                "onnxscript_ops",
                "ours",
            )
        raise ZeroDivisionError
    assert torch.onnx.export.__code__.co_name == "export"
