"""A Size's algebra, and the nodes that compute it, agree with Python's integers."""

import operator

import onnx_ir as ir
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxscript_ops import runtimes, targets
from onnxscript_ops.exporter import naming
from onnxscript_ops.graph import Size, non_negative, size_max, size_min
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.lowering import lower
from onnxscript_ops.translation import walk

FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (size_max, max),
    (size_min, min),
]
FORMULAS = st.recursive(
    st.sampled_from(["rows", "columns"]) | st.integers(-6, 6),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=7,
)


def compute(formula, sizes, side):
    if isinstance(formula, tuple):
        functions, left, right = formula
        return functions[side](compute(left, sizes, side), compute(right, sizes, side))
    return sizes.get(formula, formula)


def two_axes(builder):
    value = ir.Value(name="x")
    return value, builder.wrap(value, torch.float32, [None, None]).shape


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(FORMULAS, st.integers(0, 9), st.integers(0, 9), st.sampled_from([14, 20]))
def test_a_formula_has_the_value_that_python_gives(formula, rows, columns, opset):
    try:
        expected = compute(formula, {"rows": rows, "columns": columns}, 1)
    except ZeroDivisionError:
        assume(False)
    with Builder(opset).recording() as builder:
        value, shape = two_axes(builder)
        size = compute(formula, dict(zip(["rows", "columns"], shape)), 0)
        model = walk.assemble(builder, [value], [("size", size)])
    lower(model.graph, builder, targets.find("onnxruntime"))
    naming.name_everything(model.graph)
    (actual,) = runtimes.resolve().load(ir.to_proto(model)).run({"x": torch.ones(rows, columns)})
    assert actual.item() == expected
    assert expected >= 0 or not non_negative(size)


def test_algebra_cancels_without_recording_a_node():
    with Builder(20).recording() as builder:
        _, (n, m) = two_axes(builder)
        assert isinstance(n, Size)
        assert (2 * n + 1) - n - n == 1
        assert (6 * n * m) // (3 * m) == 2 * n
        assert (4 * n + 5) // 2 == 2 * n + 2
        assert (n * (m + 1) * 12) // (n * (m + 1) * 4) == 3
        assert (6 * n) % 3 == 0
        assert size_min(n, n + m) == n
        assert builder.nodes == []
