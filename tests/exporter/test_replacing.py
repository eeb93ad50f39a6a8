"""`apply_weights` applies all that it is given, or raises and changes nothing."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from onnxscript_ops import export

X = torch.linspace(-1, 1, 32).reshape(2, 16)


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).eval()


def with_torchao():
    quantize_(model := layers(), Int8WeightOnlyConfig())
    return model


def dynamic():
    return quantization.quantize_dynamic(layers())


def aware():
    model = layers().train()
    model.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
    quantization.prepare_qat(model, inplace=True)(X)
    return model.apply(quantization.disable_observer).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [with_torchao, dynamic, aware])
def test_quantized_weights_are_refused(make):
    program = export(make(), X)
    before = program(X)
    with pytest.raises(ValueError, match="quantized.*export it again"):
        program.apply_weights(make().state_dict())
    program.release()
    assert_close(program(X), before, rtol=0, atol=0)


def test_a_float_weight_of_a_quantized_model_is_replaced_and_no_other():
    model = with_torchao()
    program, bias = export(model, X), model[1].bias.detach().clone()
    (before,) = program(X)
    with pytest.raises(ValueError, match="1.weight is no weight of the graph"):
        program.apply_weights({"1.weight": torch.ones(16, 16)})
    program.apply_weights({"1.bias": bias + 1})
    assert_close(program(X)[0], before + 1)


def test_tied_weights_go_by_either_name_and_must_fit():
    model, new = layers(), torch.randn(16, 16)
    model[1].weight = model[0].weight
    program = export(model, X)
    for weights, message in [
        ({"0.weight": new, "1.weight": -new}, "stored once"),
        ({"0.weight": new, "0.bias": new[0, :1]}, r"cannot become torch.float32\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            program.apply_weights(weights)
    assert_close(program(X)[0], model(X))
    for name, weight in [("0.weight", new), ("1.weight", -new)]:
        program.apply_weights({name: weight.double()})
        model[0].weight.data = weight
        assert_close(program(X)[0], model(X))
