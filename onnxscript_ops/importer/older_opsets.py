"""A node of any opset, as the nodes of the newest that mean the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph.context import current
from onnxscript_ops.graph.schemas import Signature, signature
from onnxscript_ops.graph.shapes import product, reshape
from onnxscript_ops.graph.tensor import Tensor

_RENAMED_OPERATORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}
_RENAMED_ARGUMENTS = {("Pad", "value"): "constant_value", ("TopK", "k"): "K"}
#: The opset from which an operator means what it does now, where its schemas do not show that.
MEANING_SINCE = {
    "GroupNormalization": 21,
    "Hardmax": 13,
    "LogSoftmax": 13,
    "OneHot": 11,
    "Resize": 11,
    "RoiAlign": 16,
    "Scan": 9,
    "Softmax": 13,
    "Upsample": 11,
}
_WAY_OUT = "call the operator of a newer opset"


def emit(
    op_type: str, version: int, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int
) -> list[Tensor]:
    old, name = signature(op_type, version), _RENAMED_OPERATORS.get(op_type, op_type)
    if old is None or (newest := signature(name)) is None:
        raise Refusal("", f"opset {version} has no operator {op_type}", _WAY_OUT)
    if old.schema.since_version != newest.schema.since_version or name != op_type:
        inputs, attributes = _respelled(old, newest, inputs, attributes)
    if op_type == "Split" and all(x is None for x in inputs[1:]):
        attributes = {"num_outputs": outputs, **attributes}
    if version < MEANING_SINCE.get(op_type, 0):
        if op_type not in _OLD_MEANINGS:
            raise Refusal("", f"{op_type} has changed its meaning since opset {version}", _WAY_OUT)
        return [_OLD_MEANINGS[op_type](name, *inputs, **attributes)]
    return list(current().emit(name, *inputs, outputs=outputs, **attributes))


def _default(known: Signature, name: str) -> Any:
    if name not in known.attributes or not known.attributes[name].default_value.name:
        return None
    value = onnx.helper.get_attribute_value(known.attributes[name].default_value)
    return value.decode() if isinstance(value, bytes) else value


def _respelled(
    old: Signature, newest: Signature, inputs: Sequence[Any], attributes: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An old node's inputs and attributes, in the newest schema's places and with its defaults."""
    op_type, placed, kept = old.schema.name, {}, {}
    for index, x in enumerate(inputs):
        is_moved = index < len(old.input_names) and old.input_names[index] in newest.input_names
        placed[newest.input_names.index(old.input_names[index]) if is_moved else index] = x
    defaults = {name: _default(old, name) for name in old.attributes}
    changed = {name: x for name, x in defaults.items() if x != _default(newest, name)}
    for name, value in {**changed, **attributes}.items():
        now = _RENAMED_ARGUMENTS.get((op_type, name), name)
        if value is None:
            continue
        if now in newest.attributes:
            kept[now] = value
        elif now in newest.input_names:
            placed[newest.input_names.index(now)] = [value] if now == "K" else value
        elif name not in defaults or value != defaults[name]:
            reason = f"the attribute `{name}` of {op_type} has no equal in later opsets"
            raise Refusal("", reason, _WAY_OUT)
    if newest.schema.name == "Resize":  # an empty tensor used to stand for none
        placed = {i: x for i, x in placed.items() if not (i and getattr(x, "numel", 1) == 0)}
    return [placed.get(index) for index in range(max(placed, default=-1) + 1)], kept


def _over_trailing_axes(op_type: str, x: Tensor, axis: int = -1) -> Tensor:
    if axis % x.ndim == x.ndim - 1:
        return current().emit(op_type, x, axis=-1)
    matrix = reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])
    return reshape(current().emit(op_type, matrix, axis=-1), x.shape)


def _asymmetric(op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return current().emit(op_type, *inputs, **how, **attributes)


def _without_half_pixel(op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
    how = {"coordinate_transformation_mode": "output_half_pixel"}
    return current().emit(op_type, *inputs, **how, **attributes)


_OLD_MEANINGS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _over_trailing_axes),
    "RoiAlign": _without_half_pixel,
    "Upsample": _asymmetric,
}
