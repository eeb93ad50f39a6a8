"""Small models, and a graph's error on inputs that its export has not seen."""

import onnx_ir as ir
import torch
from torch import nn

import onnxscript_ops
from onnxscript_ops.precision.error import relative_error
from onnxscript_ops.precision.float16.narrowing import emulated
from tests.quantized.support import Holder, randn

WIDTH = 32
X, UNSEEN = randn(16, WIDTH), randn(16, WIDTH, seed=1)


def around(step):
    """The step between two linear layers."""
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
    return Holder(lambda m, x: m.b(step(m.a(x))), **layers)


def export(model, precision, x=X, **options):
    return onnxscript_ops.export(model, (x,), precision=precision, verbose=False, **options)


@torch.no_grad()
def error(program, model, x=UNSEEN):
    """In float16, with a GPU's roundings."""
    is_half = program.precision.precision == "float16"
    return relative_error(
        (emulated(program.model).run([x]) if is_half else program(x))[0], model(x)
    )


def narrow_products(program):
    nodes = (x for x in program.model.graph.all_nodes() if x.op_type in ("Conv", "Gemm", "MatMul"))
    return [node.outputs[0].dtype == ir.DataType.FLOAT16 for node in nodes]


def stored_types(program):
    """Of the tensors that are larger than a scale or a bias."""
    stored = program.model.graph.initializers.values()
    return sorted(x.dtype.name for x in stored if x.const_value.size >= 8 * WIDTH)
