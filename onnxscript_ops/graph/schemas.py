"""What each opset says about an ONNX operator, and how one call is spelled in each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.size import Dim
from onnxscript_ops.graph.tensor import Tensor

#: The opset that first allowed a value of an attribute, which the schemas do not record.
VALUE_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
}
_GRID_SAMPLE_MODES_BEFORE_20 = {"linear": "bilinear", "cubic": "bicubic"}


@dataclasses.dataclass(frozen=True)
class Signature:
    """One version of an operator's schema, in a form that is quick to consult."""

    schema: onnx.defs.OpSchema
    input_names: tuple[str, ...]
    inputs: tuple[str, ...]  # type variables, such as "T"
    outputs: tuple[str, ...]
    max_inputs: int
    min_outputs: int
    allowed: dict[str, frozenset[torch.dtype]]
    attributes: dict[str, onnx.defs.OpSchema.Attribute]

    def input_type(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_type(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


@functools.cache
def signature(op_type: str, opset: int | None = None) -> Signature | None:
    """The operator as of `opset`, or its newest version; None if it does not exist then."""
    try:
        schema = onnx.defs.get_schema(op_type, opset or onnx.defs.onnx_opset_version())
    except onnx.defs.SchemaError:
        return None
    allowed = {
        parameter.type_str: frozenset(
            dtypes.FROM_SCHEMA[name] for name in parameter.types if name in dtypes.FROM_SCHEMA
        )
        for parameter in (*schema.inputs, *schema.outputs)
    }
    return Signature(
        schema,
        tuple(parameter.name for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.outputs),
        schema.max_input,
        schema.min_output,
        allowed,
        dict(schema.attributes),
    )


@dataclasses.dataclass
class Request:
    """A node that a translation asks for, before the opset and the target have had their say."""

    op_type: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    outputs: int = 1
    shape: Sequence[Dim | None] | None = None  # of the first output, where the caller knows best

    def types(self, of: Signature) -> dict[str, torch.dtype]:
        """The dtype that the inputs give each type variable."""
        return {of.input_type(i): x.dtype for i, x in enumerate(self.inputs) if x is not None}


def respell(request: Request, opset: int) -> Request | None:
    """The same call as `opset` spells it, or None if that opset cannot say it."""
    known, newest = signature(request.op_type, opset), signature(request.op_type)
    if known is None or newest is None:
        return None
    inputs = list(request.inputs)
    attributes: dict[str, Any] = {}
    while len(inputs) > known.max_inputs:  # an input that used to be an attribute
        name, last = newest.input_names[len(inputs) - 1], inputs.pop()
        if last is not None:
            if name not in known.attributes or last.value is None:
                return None
            attributes[name] = last.value.tolist()
    for name, value in request.attributes.items():
        if name in known.attributes:
            if (
                isinstance(value, str)
                and VALUE_SINCE.get((request.op_type, name, value), 0) > opset
            ):
                return None
            attributes[name] = value
        elif name in known.input_names:  # an attribute that has become an input
            index = known.input_names.index(name)
            inputs += [None] * (index + 1 - len(inputs))
            inputs[index] = current().coerce(value, torch.int64)
        elif not _is_default(newest, name, value):
            return None
    if request.op_type == "GridSample" and "mode" in attributes:
        renamed = _GRID_SAMPLE_MODES_BEFORE_20
        renamed = renamed if opset < 20 else {old: new for new, old in renamed.items()}
        attributes["mode"] = renamed.get(attributes["mode"], attributes["mode"])
    return dataclasses.replace(request, inputs=inputs, attributes=attributes)


def _is_default(newest: Signature, name: str, value: Any) -> bool:
    if name == "dilations":
        return set(value) == {1}
    if name == "num_outputs":  # before it existed, Split counted its outputs
        return True
    if name not in newest.attributes:
        raise TypeError(f"{newest.schema.name} has no attribute {name!r}")
    default = newest.attributes[name].default_value
    if not default.name:
        return False
    return onnx.helper.get_attribute_value(default) == (
        value.encode() if isinstance(value, str) else value
    )
