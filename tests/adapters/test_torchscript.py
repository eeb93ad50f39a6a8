"""TorchScript: modules, children and helpers, scripted or traced.

PyTorch 2.16 has the functions that make them only in private modules.
"""

import io
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace
from torch.testing import assert_close

from onnxscript_ops import export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Result(NamedTuple):
    pooled: torch.Tensor
    parts: list[torch.Tensor]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout())
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.memory = nn.LSTM(8, 4, batch_first=True)
        self.gains = [2.0, 3.0]

    def forward(self, signal, shift: float = 0.5):
        x = F.interpolate(self.stem(signal), scale_factor=2.0).transpose(1, 2)
        x = self.memory(self.layer(x))[0]
        parts = [part * gain + shift for part, gain in zip(x.chunk(2, -1), self.gains)]
        halves = x.reshape(x.size(0) * 2, x.size(1) // 2, -1).to(torch.float64)
        return Result(halves.mean(1) + torch.arange(4, dtype=x.dtype), parts)


def reloaded(module):
    save(module, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def check(model, eager, example, other):
    program = export(model, example, dynamic_shapes=({0: "batch"},))
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(eager(other))
    assert_close(list(program(other)), expected, rtol=1e-4, atol=1e-5)
    return program


class Flat(Network):
    def forward(self, signal):
        pooled, parts = super().forward(signal)
        return pooled, *parts


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model, x: script(model),
        lambda model, x: reloaded(script(model)),
        lambda model, x: freeze(script(model)),
    ],
)
def test_a_scripted_model(compiled):
    model, x = Network().eval(), randn(3, 2, 7)
    program = check(compiled(model, x), model, x, randn(5, 2, 7))
    assert program.model.graph.inputs[0].name == "signal"


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("saved", [False, True])
def test_a_traced_model_keeps_its_sizes_dynamic(saved):
    model, x = Flat().eval(), randn(3, 2, 7)
    traced = trace(model, x, check_trace=False)
    check(reloaded(traced) if saved else traced, model, x, randn(5, 2, 7))


def test_a_child_keeps_its_weights_names_and_its_place():
    child = script(nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    model = nn.Sequential(child, nn.Linear(4, 2), nn.Linear(2, 4), child).eval()
    program = check(model, model, randn(2, 4), randn(3, 4))
    assert {"0.0.bias", "3.0.bias"} & set(program.model.graph.initializers)
    assert model[0] is child


def gate(x, sizes: list[int], scale: float | None = None):
    table = {"left": x[..., : sizes[0]].tanh(), "right": x[..., sizes[0] :].sigmoid()}
    y = table["left"] * table["right"]
    for _ in range(len(sizes)):
        y += 1
    return y if scale is None else y * scale


def test_helpers_and_modules_that_are_no_children():
    helper, layer = script(gate), script(nn.Linear(2, 3))
    traced = trace(lambda x: x.view(x.size(0), 1, -1).cos(), randn(2, 3))

    def model(x):
        return traced(layer(helper(x, [2, 2], scale=3.0)))

    check(model, model, randn(2, 4), randn(3, 4))
    check(traced, traced, randn(2, 3), randn(4, 3))


def test_named_tuples_name_the_outputs():
    program = export(script(Network().eval()), randn(3, 2, 7), output_names="keys")
    assert [x.name for x in program.model.graph.outputs] == ["pooled", "parts.0", "parts.1"]
