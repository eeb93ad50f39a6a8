"""The dtype and shape of a node's outputs.

Common operators have rules here, which are quick and keep symbolic sizes. The rest ask ONNX.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.schemas import NEWEST_OPSET, Request, Signature
from onnxscript_ops.graph.size import Dim, Size, broadcast_size
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.graph.tensor import Tensor

Shape: TypeAlias = Sequence[Dim | None]

BROADCASTING = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg
    Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum
    Tan Tanh Where Xor""".split()
)
_LIKE_FIRST_INPUT = frozenset(
    "CumSum LogSoftmax ScatterElements ScatterND Softmax Trilu RotaryEmbedding".split()
)


def broadcast_shape(*shapes: Sequence[Dim]) -> list[Dim]:
    """The common shape. Of two dynamic sizes, either may turn out to be the 1."""
    result: list[Dim] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = {size for size in sizes if size != 1} or {1}
        static = [size for size in distinct if isinstance(size, int)]
        if len(static) > 1:
            raise ValueError(f"shapes {shapes} do not broadcast")
        result.append(functools.reduce(broadcast_size, distinct))
    return result[::-1]


def _matmul(a: Tensor, b: Tensor) -> Shape:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return [*broadcast_shape(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns]


def _gather(x: Tensor, index: Tensor, axis: int = 0) -> Shape:
    axis %= x.ndim
    return [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]


def _concat(*parts: Tensor, axis: int) -> Shape:
    """The shape of a Concat.

    It prefers a computed part's sizes, which later operands tend to share.
    """
    computed_first = sorted(parts, key=lambda part: part.ir.producer() is None)
    shape = [
        min(sizes, key=lambda size: isinstance(size, Size))
        for sizes in zip(*(part.shape for part in computed_first), strict=True)
    ]
    shape[axis] = sum(part.shape[axis] for part in parts)  # type: ignore[misc]
    return shape


def _expand(x: Tensor, shape: Tensor) -> Shape | None:
    return None if shape.entries is None else broadcast_shape(x.shape, shape.entries)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Shape | None:
    entries = shape.entries
    return entries if allowzero and entries is not None and -1 not in entries else None


_RULES: dict[str, Callable[..., Shape | None]] = {
    "Concat": _concat,
    "ConstantOfShape": lambda shape, value=None: shape.entries,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: index.shape,
    "MatMul": _matmul,
    "Reshape": _reshape,
    "Transpose": lambda x, perm=None: [x.shape[axis] for axis in perm] if perm else x.shape[::-1],
}


def infer(
    request: Request, known: Signature, attributes: Sequence[ir.Attr]
) -> list[tuple[torch.dtype, Shape | None]]:
    dtype, shape = _dtype_by_rule(request, known), request.shape
    if shape is None and all(x is None or x.has_shape for x in request.inputs):
        shape = _shape_by_rule(request)
    if request.outputs == 1 and dtype is not None and shape is not None:
        return [(dtype, shape)]
    results = _ask_onnx(request, known, attributes)
    if shape is not None:
        results[0] = (results[0][0], shape)
    return results


def _dtype_by_rule(request: Request, known: Signature) -> torch.dtype | None:
    if request.op_type == "Cast":
        return dtypes.FROM_ONNX[ir.DataType(request.attributes["to"])]
    variable = known.outputs[0]
    if len(known.allowed[variable]) == 1:
        return next(iter(known.allowed[variable]))
    return request.types(known).get(variable)


def _shape_by_rule(request: Request) -> Shape | None:
    given = [x for x in request.inputs if x is not None]
    if request.op_type in BROADCASTING:
        return given[0].shape if len(given) == 1 else broadcast_shape(*(x.shape for x in given))
    if request.op_type in _LIKE_FIRST_INPUT:
        return given[0].shape
    rule = _RULES.get(request.op_type)
    return rule(*given, **request.attributes) if rule else None


def _ask_onnx(
    request: Request, known: Signature, attributes: Sequence[ir.Attr]
) -> list[tuple[torch.dtype, Shape | None]]:
    types, contents, sizes = {}, {}, {}
    names = ["" if x is None else f"in{index}" for index, x in enumerate(request.inputs)]
    bound = request.types(known)
    for index, (name, x) in enumerate(zip(names, request.inputs)):
        if x is None:
            continue
        # ONNX rejects a dtype that the operator lacks, for which lowering may have a workaround.
        allowed = known.allowed[known.input_type(index)]
        dtype = x.dtype if x.dtype in allowed else min(allowed, key=str)
        shape: Any = None
        if x.has_shape:
            sizes.update({str(size): size for size in x.shape})
            shape = [size if isinstance(size, int) else str(size) for size in x.shape]
        types[name] = onnx.helper.make_tensor_type_proto(dtypes.to_onnx(dtype), shape)
        if dtype == x.dtype and x.value is not None and x.value.numel() <= 64:
            contents[name] = ir.serde.serialize_tensor(StoredTensor(x.value))
    outputs = [f"out{index}" for index in range(request.outputs)]
    proto = onnx.NodeProto(op_type=request.op_type, input=names, output=outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    inferred = onnx.shape_inference.infer_node_outputs(
        known.schema,
        proto,
        types,
        contents,
        opset_imports=[onnx.helper.make_opsetid("", NEWEST_OPSET)],
    )
    results: list[tuple[torch.dtype, Shape | None]] = []
    for index, name in enumerate(outputs):
        if name not in inferred:
            results.append((bound[known.output_type(index)], None))
            continue
        kind = inferred[name].tensor_type
        dims = [
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
            for dim in kind.shape.dim
        ]
        dtype = bound.get(known.output_type(index)) or dtypes.FROM_ONNX[ir.DataType(kind.elem_type)]
        results.append((dtype, dims if kind.HasField("shape") else None))
    return results
