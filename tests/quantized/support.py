"""Holds the graph of a quantized model against the model."""

import copy

import torch

import onnxscript_ops
from onnxscript_ops import runtimes
from tests.support import as_onnx

FLOAT_PRODUCTS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Holder(torch.nn.Module):
    """Layers, and a function of them and of the input."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def export(model, x, axes=(0,), **options):
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)]
    return onnxscript_ops.export(model, (x,), dynamic_shapes=shapes, verbose=False, **options)


def results(program, model, x, optimize=True):
    """Pairs of the runtime's result and PyTorch's."""
    session = runtimes.resolve().load(program.model_proto.SerializeToString(), optimize=optimize)
    with torch.no_grad():
        expected = as_onnx(model(copy.copy(x)))
    return list(zip(session.run({program.model.graph.inputs[0].name: x}), expected, strict=True))


def assert_equal_but_for_ties(actual, expected, step):
    """A value on the edge between two levels may fall on either side. Few values are there."""
    assert actual.shape == expected.shape and expected.unique().numel() > 3
    difference = (actual - expected).abs()
    assert difference.max() <= 1.01 * step
    assert (difference > step / 100).float().mean() <= 0.03


def stored_bytes(program):
    return sum(x.const_value.nbytes for x in program.model.graph.initializers.values())
