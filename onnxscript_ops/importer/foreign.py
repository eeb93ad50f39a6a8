"""Nodes that others wrote: of any opset and any domain, on values whose types we may not know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import signature
from onnxscript_ops.graph.tensor import Tensor
from onnxscript_ops.graph.values import constant
from onnxscript_ops.importer import older_opsets

#: Domains whose nodes stand for calls of ours: `call(op_type, *inputs, **attributes)`.
OUR_DOMAINS: dict[str, Callable[..., Any]] = {}


def _operator(op_type: str, *, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return apply("", op_type, current().opset, operands[:: -1 if swap else 1], {})[0]

    return method


class Untyped:
    """A result that no schema describes as a tensor: another domain's, or a sequence."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value

    def typed(self, dtype: torch.dtype, shape: Sequence[Any] | None) -> Tensor:
        """The same value as a Tensor. A dynamic size that is not known is None."""
        known = current().tensors.get(self.ir)
        return current().wrap(self.ir, dtype, shape) if known is None else known

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", swap=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __neg__, __pow__ = _operator("Neg"), _operator("Pow")


def custom_node(
    name: str, *inputs: Any, version: int = 1, outputs: int = 1, **attributes: Any
) -> Any:
    """A node of another domain, such as `custom_node("com.microsoft::Gelu", x)`.

    Its results are `Untyped`. One that a translation returns takes PyTorch's dtype and shape.
    """
    domain, _, op_type = name.rpartition("::")
    results = apply(
        domain, op_type, version if domain else current().opset, inputs, attributes, outputs
    )
    return results[0] if outputs == 1 else results


def apply(
    domain: str,
    op_type: str,
    version: int,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    outputs: int = 1,
) -> list[Any]:
    """Record one node. A standard one is ours from here on, if its operands' types are known."""
    attributes = {name: x for name, x in attributes.items() if x is not None}
    if domain or any(isinstance(x, Untyped) for x in inputs) or not _on_tensors(op_type, version):
        return as_written(domain, op_type, version, inputs, attributes, outputs)
    plain = {name: x.value if isinstance(x, ir.Attr) else x for name, x in attributes.items()}
    if op_type == "Constant":
        ((kind, value),) = plain.items()
        if kind != "value" and not kind.startswith(("value_float", "value_int")):
            return as_written(domain, op_type, version, inputs, attributes, outputs)
        dtype = torch.float32 if kind.startswith("value_float") else torch.int64
        return [stored(ir.tensor(value)) if kind == "value" else constant(value, dtype)]
    if op_type == "CastLike":
        return [current().coerce(inputs[0], constant(inputs[1]).dtype)]
    return older_opsets.emit(op_type, version, inputs, plain, outputs)


def stored(contents: ir.TensorProtocol) -> Any:
    if contents.dtype not in dtypes.FROM_ONNX:
        return as_written("", "Constant", current().opset, [], {"value": contents})[0]
    raw = torch.tensor(bytearray(contents.tobytes()), dtype=torch.uint8, device="cpu")
    dtype = dtypes.FROM_ONNX[contents.dtype]
    flat = raw.view(dtype) if contents.size else raw.to(dtype)
    return constant(flat.reshape(contents.shape.numpy()))  # type: ignore[attr-defined]


def as_written(
    domain: str,
    op_type: str,
    version: int,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    outputs: int = 1,
) -> list[Any]:
    builder = current()
    if domain:
        builder.domains.setdefault(domain, version)
    else:
        _require_same_meaning(op_type, version, attributes)
    operands = [_value(op_type, not domain, inputs, index) for index in range(len(inputs))]
    while operands and operands[-1] is None:
        operands.pop()
    settings = [ir.convenience.convert_attribute(name, x) for name, x in attributes.items()]
    node = ir.Node(domain, op_type, operands, settings, num_outputs=outputs)
    builder.append(node)
    return [Untyped(value) for value in node.outputs]


def _value(op_type: str, is_standard: bool, inputs: Sequence[Any], index: int) -> ir.Value | None:
    """One operand as an ONNX value.

    A literal takes the type of an operand that its schema ties it to.
    """
    x = inputs[index]
    if x is None or isinstance(x, Untyped) or (isinstance(x, Tensor) and not x.weak):
        return None if x is None else x.ir
    x = constant(x)
    if known := signature(op_type) if is_standard else None:
        for other, like in enumerate(inputs):
            if isinstance(like, Untyped) and known.input_type(other) == known.input_type(index):
                return as_written("", "CastLike", current().opset, [x, like], {})[0].ir
    return (x.to(torch.float32) if x.is_float else x).ir


def _on_tensors(op_type: str, version: int) -> bool:
    known = signature(op_type, version)
    if known is None:
        return True  # so that it is refused
    has_graphs = any("GRAPH" in str(x.type) for x in known.attributes.values())
    return not has_graphs and all(known.allowed[kind] for kind in (*known.inputs, *known.outputs))


def _require_same_meaning(op_type: str, version: int, attributes: dict[str, Any]) -> None:
    opset = current().opset
    written, known = signature(op_type, version), signature(op_type, opset)
    since = older_opsets.MEANING_SINCE.get(op_type, 0)
    if written is not None and known is not None and (version < since) == (opset < since):
        moved = set(written.attributes) & set(known.input_names)
        if set(attributes) <= set(known.attributes) and (op_type != "DFT" or not moved):
            return
    raise Refusal(
        "",
        f"{op_type} of opset {version} takes a value of unknown type, and opset {opset} differs",
        f"pass opset_version={version}, or write the node for opset {opset}",
    )
