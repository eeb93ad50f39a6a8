"""ONNX operators by what narrowing does to them. Those in no set stay in float32."""

from __future__ import annotations

import onnx_ir as ir

from onnxscript_ops.lowering.dead_code import is_check

PRODUCTS = frozenset(("Conv", "ConvTranspose", "Gemm", "MatMul"))
#: Operators that may compute in float16. Each result is rounded once, and the two norms take their
#: statistics in float32, by the standard.
ARITHMETIC = PRODUCTS | frozenset(
    """Abs Add BatchNormalization Celu Clip Div Elu Erf Gelu HardSigmoid HardSwish
    LayerNormalization LeakyRelu Max MaxPool Min Mul Neg Pad PRelu Relu Resize RMSNormalization
    RotaryEmbedding Selu Sigmoid Softplus Sub Sum Tanh Where""".split()
)
#: Operators that only move elements, and so take whichever type they are given.
MOVES = frozenset(
    """Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze
    Transpose Unsqueeze""".split()
)


def is_one_of(node: ir.Node, op_types: frozenset[str]) -> bool:
    return node.op_type in op_types and not node.domain and not is_check(node)


def operands(node: ir.Node, dtype: ir.DataType = ir.DataType.FLOAT) -> dict[int, ir.Value]:
    """The inputs of that type by position, without Resize's scales, which must be float32."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return {index: x for index, x in enumerate(inputs) if x is not None and x.dtype == dtype}


def stored_source(value: ir.Value | None) -> ir.Value | None:
    """The initializer that the value is, or is a rearrangement of. Rows looked up are data."""
    while value is not None and (node := value.producer()) is not None:
        if not is_one_of(node, MOVES - {"Concat", "Gather", "GatherElements", "GatherND"}):
            return None
        value = node.inputs[0]
    return value if value is not None and value.const_value is not None else None


def is_matrix(value: ir.Value | None) -> bool:
    """Whether the value is a stored weight with two real axes or more, and not a bias or a gain."""
    stored = value.const_value if value is not None else None
    return stored is not None and sum(size != 1 for size in stored.shape) > 1


def weight_of(node: ir.Node) -> ir.Value | None:
    """The stored matrix by which a product multiplies."""
    sources = map(stored_source, node.inputs[:2]) if node.op_type in PRODUCTS else ()
    return next(filter(is_matrix, sources), None)
