"""Makes the CPU provider lose what a GPU loses in float16.

Left alone, it computes chains of float16 nodes in float32, and so hides overflow and cancellation.
Here every node's result is really stored in float16. A GPU may also keep the running sum of a
product in float16, as WebGPU does. To add term by term would take a hundred times as long, so
that error is added as noise, of the size that it has there.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxscript_ops.precision.editing import Editor
from onnxscript_ops.precision.float16.conversion import FLOAT, HALF
from onnxscript_ops.precision.operators import ARITHMETIC, PRODUCTS, is_one_of, operands

#: The root mean square of the relative error of one rounding to float16.
_ROUNDING = 0.43 * 2.0**-11
#: A sum this many times as large as its terms no longer grows.
_STAGNATION = 2.0**11
_SCRAMBLE = 23.0


def emulate(model: ir.Model) -> None:
    """Add a GPU's rounding to the model, in place."""
    editor = Editor(model)
    for seed, node in enumerate(list(model.graph.all_nodes())):
        result = node.outputs[0]
        if not is_one_of(node, ARITHMETIC) or result.dtype != HALF or len(node.outputs) > 1:
            continue
        inputs = list(node.inputs)
        for index, x in operands(node, HALF).items():
            inputs[index] = editor.cast(x, FLOAT)
        y = editor.node(node.op_type, inputs, list(node.attributes.values()))
        if node.op_type in PRODUCTS:
            y = editor.op("Add", y, _error_of_sums(editor, node, inputs, y, seed))
        rounded = editor.cast(y, HALF)
        graph = node.graph
        assert graph is not None
        graph.insert_before(node, editor.take())
        result.replace_all_uses_with(rounded, replace_graph_outputs=True)
        graph.remove(node, safe=True)


def _error_of_sums(
    editor: Editor, node: ir.Node, inputs: list[ir.Value | None], y: ir.Value, seed: int
) -> ir.Value:
    """Noise of the size of the error that a product gets from a running sum in float16.

    Each of n partial sums is rounded. If the terms p come in any order and add up to y, the squares
    of the partial sums add up to n (y² / 3 + Σp² / 6) on average.
    """
    op, (a, b, *_) = editor.op, inputs
    assert a is not None and b is not None
    settings = [x for x in node.attributes.values() if x.name not in ("alpha", "beta")]
    squares = editor.node(node.op_type, [op("Mul", a, a), op("Mul", b, b)], settings)
    if node.op_type == "Gemm":
        squares = op("Mul", squares, node.attributes.get_float("alpha", 1.0) ** 2)
    count = op("Max", _terms(editor, node, a, b), 1.0)
    partial = op("Add", op("Div", op("Mul", y, y), 3.0), op("Div", squares, 6.0))
    spread = op("Mul", op("Sqrt", op("Mul", partial, count)), _ROUNDING)
    ceiling = op("Mul", op("Sqrt", op("Div", squares, count)), _STAGNATION)
    # A bias is added once, after the terms, and takes no part in their stagnation.
    reach = op("Min", op("Abs", y), op("Sqrt", op("Mul", squares, count)))
    lost = op("Mul", op("Sign", y), op("Relu", op("Sub", reach, ceiling)))
    # As a real rounding error does, the noise follows from the last digits of the result.
    phase = op("Add", op("Mul", op("Div", y, spread), _SCRAMBLE), float(seed))
    error = op("Sub", op("Mul", op("Mul", spread, op("Sin", phase)), math.sqrt(2)), lost)
    return op("Where", op("Less", op("Abs", error), math.inf), error, 0.0)


def _terms(editor: Editor, node: ir.Node, a: ir.Value, b: ir.Value) -> ir.Value:
    """How many terms each element of the result sums, as a float32 scalar."""
    op = editor.op

    def size(x: ir.Value, axis: int) -> ir.Value:
        length = op("Gather", op("Shape", x), [axis])
        return op("Cast", op("Reshape", length, []), to=int(FLOAT))

    if node.op_type in ("MatMul", "Gemm"):
        return size(a, 0 if node.attributes.get_int("transA", 0) else -1)
    elements = op("Cast", op("Size", b), to=int(FLOAT))
    if node.op_type == "Conv":
        return op("Div", elements, size(b, 0))
    return op("Div", elements, op("Mul", size(b, 1), float(node.attributes.get_int("group", 1))))
