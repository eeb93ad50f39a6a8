"""ONNX Runtime 1.20 fuses Transpose and MatMul into an operator that it has in float32 only."""

import os

import onnx_ir as ir
import pytest
import torch

from onnxscript_ops import runtimes
from tests.support import check, export

X, WEIGHT = torch.arange(24.0, dtype=torch.float64).reshape(2, 3, 4)
linear = torch.nn.functional.linear


def test_the_workaround_keeps_the_result_at_every_size():
    others = [(X[:1], WEIGHT), (X[:0], WEIGHT[:2])]
    check(linear, X, WEIGHT, target="onnxruntime-1.20", dynamic=True, replay=others)


@pytest.mark.skipif("ONNXSCRIPT_OPS_ORT_1_20" not in os.environ, reason="needs ONNX Runtime 1.20")
def test_a_float64_linear_loads_only_with_its_target():
    def model(target):
        return ir.to_proto(export(linear, X, WEIGHT, target=target).model)

    with runtimes.resolve(f"onnxruntime@{os.environ['ONNXSCRIPT_OPS_ORT_1_20']}") as runtime:
        runtime.load(model("onnxruntime-1.20"))
        with pytest.raises(runtimes.LoadError, match="FusedMatMul"):
            runtime.load(model("onnxruntime"))
