"""`verify` tells the rounding of integer kernels from a fault."""

import onnx_ir as ir
import pytest
from torch import nn

from onnxscript_ops import runtimes, verify
from tests.quantized.support import export, randn
from tests.quantized.test_torch_ao import converted
from tests.quantized.test_torchao import CONTRIB, ROWS, quantized

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def checked(program, model, **options):
    return verify(program, model=model, runtime=runtimes.resolve(), **options)


def spoil_a_scale(program, op_types):
    node = [node for node in program.model.graph if node.op_type in op_types][-1]
    scale = node.inputs[2 if node.op_type == "MatMulNBits" else 1]
    scale.const_value = ir.tensor(scale.const_value.numpy() * 1.02, name=scale.name)


def test_activations_that_the_kernel_rounds_are_noted_and_hide_no_fault():
    program = export(model := quantized("int4"), ROWS, target="onnx")
    report = checked(program, model)
    assert report.headline == "Agrees" and "rounds activations to int8" in report.notes[0]
    assert not checked(program, model, rtol=1e-4).ok
    spoil_a_scale(program, {"DequantizeLinear", "MatMulNBits"})
    assert not checked(program, model).ok


def test_the_runtimes_own_kernel_needs_no_allowance():
    program = export(model := quantized("int4"), ROWS, target=CONTRIB)
    report = checked(program, model, rtol=1e-4)
    assert report.headline == "Agrees" and not report.notes
    spoil_a_scale(program, {"MatMulNBits"})
    assert not checked(program, model).ok


def test_values_on_the_edge_between_two_levels_are_rounding():
    x = randn(4, 4, 32, 32)
    model = converted(nn.Sequential(nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)), x)
    program = export(model, x)
    assert checked(program, model).headline == "Agrees up to rounding"
    spoil_a_scale(program, {"QuantizeLinear"})
    assert not checked(program, model).ok
