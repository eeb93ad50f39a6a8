"""What each opset says about an ONNX operator, and how one call is spelled in each."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
import torch

from onnxscript_ops.graph import dtypes
from onnxscript_ops.graph.recorder import recorder
from onnxscript_ops.graph.size import Dim
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.graph.tensor import Tensor

NEWEST_OPSET = onnx.defs.onnx_opset_version()

#: The opset that first allowed a value of an attribute, which the schemas do not record.
VALUE_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
}
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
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

    def to_attributes(self, settings: dict[str, Any]) -> list[ir.Attr]:
        return [self._attribute(name, value) for name, value in settings.items()]

    def _attribute(self, name: str, value: Any) -> ir.Attr:
        kind = ir.AttributeType(self.attributes[name].type.value)  # type: ignore[attr-defined]
        if isinstance(value, torch.Tensor):
            value = StoredTensor(value)
        elif isinstance(value, torch.dtype):
            value = int(dtypes.to_onnx(value))
        elif kind == ir.AttributeType.INT:
            value = operator.index(value)
        elif kind == ir.AttributeType.INTS:
            value = [operator.index(item) for item in value]
        elif kind == ir.AttributeType.FLOAT:
            value = float(value)
        return ir.convenience.convert_attribute(name, value, kind)


@functools.cache
def signature(op_type: str, opset: int | None = None) -> Signature | None:
    """The operator as of `opset`, or its newest version; None if it does not exist then."""
    try:
        schema = onnx.defs.get_schema(op_type, opset or NEWEST_OPSET)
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


Kinds: TypeAlias = Sequence[tuple[torch.dtype, Sequence[Dim | None] | None]]
Function: TypeAlias = Callable[..., Any]


class CompositeSchema:
    """What a composite computes: the counterpart of a `Signature`, for an operator of our own."""

    def __init__(self, op_type: str, definition: Function, kinds: Callable[..., Kinds]) -> None:
        self.op_type, self.kinds, self.__doc__ = op_type, kinds, definition.__doc__
        #: The computation in other operators. It is used wherever no pass has a better form.
        self.definition = definition
        #: An operator that the definition uses, and a second definition that does without it.
        self.fallback: tuple[str, Function] | None = None


@dataclasses.dataclass
class Request:
    """A node that a translation asks for, before the opset and the target have had their say."""

    op_type: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any]
    outputs: int = 1
    shape: Sequence[Dim | None] | None = None  # of the first output, where the caller knows best
    #: Whether it may run on a kernel that the target lists as faulty.
    tolerant: bool = False
    composite: CompositeSchema | None = None

    def key(self) -> Hashable:
        """A key that is equal for requests that compute the same."""
        values = (None if x is None else x.ir for x in self.inputs)
        settings = tuple((name, _hashable(value)) for name, value in self.attributes.items())
        return self.op_type, *values, settings, self.outputs, self.tolerant

    def types(self, of: Signature) -> dict[str, torch.dtype]:
        """The dtype that the inputs give each type variable."""
        return {of.input_type(i): x.dtype for i, x in enumerate(self.inputs) if x is not None}


def _hashable(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, StoredTensor(value).tobytes()
    return repr(value) if isinstance(value, int | float | list | tuple | str) else value


def modernized(request: Request) -> Request:
    """The same call as the newest opset spells it. A user's translation may spell an older one."""
    newest, attributes = signature(request.op_type), request.attributes
    assert newest is not None
    inputs = list(request.inputs)
    for name in [name for name in attributes if name not in newest.attributes]:
        if name not in newest.input_names:
            raise TypeError(f"{request.op_type} has no attribute {name!r}")
        index = newest.input_names.index(name)
        inputs += [None] * (index + 1 - len(inputs))
        inputs[index] = recorder().coerce(attributes.pop(name), torch.int64)
    if request.op_type == "Split" and len(inputs) == 1:
        attributes.setdefault("num_outputs", request.outputs)
    if request.op_type == "GridSample" and "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    request.inputs = inputs
    return request


def respell(request: Request, opset: int) -> Request | None:
    """The same call as `opset` spells it, or None if that opset cannot say it."""
    known, newest = signature(request.op_type, opset), signature(request.op_type)
    if known is None or newest is None:
        return None
    if known.schema.since_version == newest.schema.since_version:
        return request
    if not _means_the_same(request, opset):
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
        if name not in known.attributes:
            if not _is_default(newest, name, value):
                return None
        elif isinstance(value, str) and VALUE_SINCE.get((request.op_type, name, value), 0) > opset:
            return None
        else:
            attributes[name] = value
    if request.op_type == "GridSample" and "mode" in attributes and opset < 20:
        mode = attributes["mode"]
        attributes["mode"] = _GRID_SAMPLE_MODES_BEFORE_20.get(mode, mode)
    if request.op_type in _SOFTMAXES and opset < 13:
        attributes.setdefault("axis", -1)
    return dataclasses.replace(request, inputs=inputs, attributes=attributes)


def _means_the_same(request: Request, opset: int) -> bool:
    """False for a call that an old opset can spell, but reads otherwise or rejects."""
    op_type, settings = request.op_type, request.attributes
    x, *others = request.inputs or [None]
    rank = x.ndim if x is not None and x.has_shape else None
    if op_type in _SOFTMAXES and opset < 13:  # they took all axes from the given one on
        return settings.get("axis", -1) in (-1, rank and rank - 1)
    if op_type == "Pow" and opset < 12:
        return len({operand.dtype for operand in request.inputs if operand is not None}) == 1
    if op_type == "Resize" and opset < 13:
        return all(operand is not None for operand in others)
    if op_type == "RoiAlign" and opset < 16:
        return settings.get("coordinate_transformation_mode") == "output_half_pixel"
    return op_type != "GridSample" or opset >= 20 or rank in (4, None)


def _is_default(newest: Signature, name: str, value: Any) -> bool:
    """Whether the operator behaved as with this value, before it had the attribute."""
    if name == "dilations":
        return set(value) == {1}
    if name == "num_outputs":  # before it existed, Split counted its outputs
        return True
    if newest.schema.name == "RoiAlign":  # the one mode that there used to be
        return value == "output_half_pixel"
    default = newest.attributes[name].default_value
    if not default.name:
        return False
    return onnx.helper.get_attribute_value(default) == (
        value.encode() if isinstance(value, str) else value
    )
