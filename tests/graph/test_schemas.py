"""What the core assumes about ONNX's operators, read against onnx.defs."""

import ast
import pathlib

import onnx
import pytest
import torch
from parameterized import parameterized

import onnxscript_ops
from onnxscript_ops import runtimes, targets
from onnxscript_ops.graph import builder, inference, schemas
from onnxscript_ops.lowering import constants, half_precision, legalization
from onnxscript_ops.targets import tables

PACKAGE = pathlib.Path(onnxscript_ops.__file__).parent


def operator_calls():
    """Every `op.Name(...)` and `kernel("Name", ...)`: its place, name, inputs and keywords."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(node, ast.Call):
                continue
            callee, place = node.func, f"{path.name}:{node.lineno}"
            keywords = {keyword.arg for keyword in node.keywords} - {
                None,
                "shape",
                "outputs",
                "tolerant",
            }
            if isinstance(callee, ast.Attribute) and callee.attr[0].isupper():
                if ast.unparse(callee.value) in ("op", "g.op"):
                    yield place, callee.attr, len(node.args), keywords
            elif (
                ast.unparse(callee) == "kernel"
                and node.args
                and isinstance(node.args[0], ast.Constant)
            ):
                yield place, node.args[0].value, len(node.args) - 1, keywords


def test_every_call_names_an_operator_its_inputs_and_its_attributes():
    calls = list(operator_calls())
    assert len(calls) > 100
    for place, op_type, inputs, keywords in calls:
        known = schemas.signature(op_type)
        assert known is not None, place
        assert inputs <= known.max_inputs, place
        assert keywords <= {*known.attributes, *known.input_names}, place


def test_an_attribute_that_is_left_out_has_one_default_in_every_opset():
    newest = targets.find("onnx").newest_opset
    respelled = {"GridSample": {"mode"}, "Softmax": {"axis"}, "LogSoftmax": {"axis"}}
    for op_type in {op_type for _, op_type, *_ in operator_calls()}:
        versions = {
            schemas.signature(op_type, n) and n for n in range(targets.OLDEST_OPSET, newest + 1)
        } - {None}
        defaults = {}
        for opset in versions:
            for name, attribute in schemas.signature(op_type, opset).attributes.items():
                if attribute.default_value.name:
                    value = onnx.helper.get_attribute_value(attribute.default_value)
                    defaults.setdefault(name, set()).add(str(value))
        changed = {name for name, values in defaults.items() if len(values) > 1}
        assert changed <= respelled.get(op_type, set()), op_type


@parameterized.expand(list(schemas.VALUE_SINCE.items()))
def test_an_attribute_value_arrived_when_we_think(key, opset):
    op_type, attribute, value = key

    def mentions(version):
        return value in schemas.signature(op_type, version).attributes[attribute].description

    assert mentions(opset)
    assert not mentions(opset - 1)


def test_the_sets_of_operators_hold_real_ones():
    names = (
        inference.BROADCASTING | builder.RANDOM_OPS | half_precision.ROUNDED_ONCE | constants.FOLDED
    )
    names |= legalization._SELECTING | legalization._NEVER_WIDENED | tables._KEPT_IN_FLOAT16
    names |= {op_type for name in targets.TARGETS for op_type, _ in targets.find(name).faults}
    names |= {op_type for op_type, _ in legalization.workarounds()}
    assert [name for name in names if schemas.signature(name) is None] == []


@parameterized.expand(
    [
        (opset,)
        for opset in range(targets.OLDEST_OPSET, targets.find("onnxruntime").newest_opset + 1)
    ]
)
def test_the_opset_asked_for_is_delivered_and_loads(opset):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU()
    ).eval()
    x = torch.randn(2, 4)
    proto = onnxscript_ops.export(model, (x,), opset_version=opset).model_proto
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", opset)]
    assert proto.ir_version == min(row[1] for row in onnx.helper.VERSION_TABLE if row[2] >= opset)
    onnx.checker.check_model(proto, full_check=True)
    (actual,) = runtimes.resolve().load(proto).run({"input": x})
    torch.testing.assert_close(actual, model(x))


@parameterized.expand([(10, "onnxruntime"), (99, "onnx"), (22, "onnxruntime-1.20")])
def test_an_opset_out_of_range_is_refused(opset, target):
    with pytest.raises(onnxscript_ops.ExportError, match="opset_version must be from 11 to"):
        onnxscript_ops.export(torch.nn.ReLU(), torch.ones(2), opset_version=opset, target=target)
