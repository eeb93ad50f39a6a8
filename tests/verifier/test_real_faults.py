"""Faults of the stock exporter and of ONNX Runtime, each inside a model of 100 nodes or more."""

import pytest

from onnxscript_ops.verifier import compare, verify
from tests.verifier.support import (
    Deep,
    Function,
    float16_square,
    op_types,
    pool_with_divisor,
    sample,
    stock,
)


def test_divisor_override_is_the_translations_fault(local):
    program = stock(Deep(pool_with_divisor))
    report = verify(program, (sample(),), runtime=local)
    (culprit,) = report.culprits
    assert len(program.model.graph) >= 100 and not report.ok
    assert (culprit.op, culprit.blame) == ("aten.avg_pool2d.default", "translation")
    assert op_types(culprit) == ["AveragePool"]
    assert culprit.module == "middle"
    assert culprit.source.endswith(f"support.py:{Function.forward.__code__.co_firstlineno + 1}")
    assert culprit.error.relative > 0.1
    assert "onnxscript_ops.export" in culprit.advice


@pytest.fixture(scope="module")
def float16_program():
    return stock(Deep(float16_square))


@pytest.mark.parametrize("against_pytorch", [True, False])
def test_lost_float16_rounding_is_the_optimizers_fault(local, float16_program, against_pytorch):
    if against_pytorch:
        report = verify(float16_program, runtime=local)
    else:
        report = compare(float16_program.model_proto, [sample()], runtime=local)
    (culprit,) = report.culprits
    assert len(float16_program.model.graph) >= 100
    assert sorted(op_types(culprit)) == ["Cast", "Mul"]
    assert culprit.blame == "optimizer" and "cannot be switched off" in culprit.evidence
    assert "float16" in culprit.advice
