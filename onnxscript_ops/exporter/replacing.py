"""Replaces the weights of a finished graph: all that are given, or none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeGuard

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from onnxscript_ops import errors
from onnxscript_ops.graph.storage import StoredTensor
from onnxscript_ops.lowering.target import Rearranged
from onnxscript_ops.torch_compat import is_fake
from onnxscript_ops.translation.walk import identity_of_weight

_QUANTIZING = ("quantized_decomposed.", "torchao.", "aten.fake_quantize", "aten._int_mm")
_LOAD_FIRST = "load the weights into the model, and export it again"


def replace_weights(
    graph: ir.Graph,
    captured: ExportedProgram,
    rearranged: Mapping[str, Rearranged],
    given: Mapping[str, object],
) -> None:
    """Replace weights by name.

    Raises ValueError, and changes nothing, if one cannot be replaced.
    """
    held = {**captured.state_dict, **captured.constants}
    held = {name: x for name, x in held.items() if _is_plain(x)}
    weights = {name: Rearranged(x, lambda x: x) for name, x in graph.initializers.items()}
    weights.update(rearranged)
    # A tied weight is in the graph under one of its names.
    stored_as = {identity_of_weight(x): name for name, x in held.items() if name in weights}
    is_quantized = _is_quantized(captured)
    new: dict[str, torch.Tensor] = {}
    for name, tensor in given.items():
        if not _is_plain(tensor):
            raise ValueError(f"{name} is quantized, or no plain tensor: {_LOAD_FIRST}.")
        key = stored_as.get(identity_of_weight(held[name]), name) if name in held else name
        if key in weights:
            tensor = _fitted(name, tensor, held.get(name, _like(weights[key].value)))
            if weights[key].remake is None:
                raise ValueError(
                    f"{name} was folded with other weights: load the weights before you export, "
                    "or export with optimize=False."
                )
            if not _are_equal(new.setdefault(key, tensor), tensor):
                raise ValueError(f"{name} is stored once with {key}, but differs: {_LOAD_FIRST}.")
        elif is_quantized or name in captured.constants:
            if name not in held or not _are_equal(held[name], tensor):
                what = "a quantized model's weights and scales" if is_quantized else "it"
                raise ValueError(
                    f"{name} is no weight of the graph, which holds {what} in another form: "
                    f"{_LOAD_FIRST}."
                )
        else:
            message = f"Weight '{name}' not found in the model. Skipped applying."
            errors.warn(message, torch.onnx.errors.OnnxExporterWarning)
    for key, tensor in new.items():
        value, remake = weights[key]
        value.const_value = StoredTensor(remake(_stored(tensor)))  # type: ignore[misc]


def _is_plain(x: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(x, torch.Tensor) or type(x).__module__.startswith("torchao."):
        return False
    return x.layout == torch.strided and not x.is_quantized


def _stored(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _is_quantized(captured: ExportedProgram) -> bool:
    graphs = (x.graph for x in captured.graph_module.modules() if hasattr(x, "graph"))
    return any(str(node.target).startswith(_QUANTIZING) for x in graphs for node in x.nodes)


def _like(value: ir.Value) -> torch.Tensor:
    return torch.empty(0) if value.const_value is None else value.const_value.raw  # type: ignore[attr-defined]


def _fitted(name: str, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """A new weight, checked against the old. Floats are cast, as by `load_state_dict`."""
    if new.is_floating_point() and old.is_floating_point():
        new = new.to(old.dtype)
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise ValueError(
            f"{name} is {old.dtype}{list(old.shape)} in the model, "
            f"and cannot become {new.dtype}{list(new.shape)}."
        )
    return new


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if is_fake(a) or is_fake(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    if identity_of_weight(a) == identity_of_weight(b):
        return True
    return StoredTensor(_stored(a)).tobytes() == StoredTensor(_stored(b)).tobytes()
