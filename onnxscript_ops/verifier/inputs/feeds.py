"""Inputs for a bare ONNX file: read from files, or generated from a seed."""

from __future__ import annotations

import pathlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from onnxscript_ops.runtimes.tensors import TORCH_TYPES
from onnxscript_ops.verifier.difference import describe
from onnxscript_ops.verifier.errors import InputError, one_line
from onnxscript_ops.verifier.onnx_graph.graph import Graph
from onnxscript_ops.verifier.onnx_graph.loading import Path

Inputs = Mapping[str, Any] | Sequence[Any] | Path
Sizes = Mapping[str, int | Sequence[int]]
DEFAULT_SIZE = 3  # not 1, which broadcasts


def read(path: Path) -> Mapping[str, Any] | list[Any]:
    """Tensors by name or in order, from .npz, .npy or .pt. Pickled code is never run."""
    suffix = pathlib.Path(path).suffix.lower()
    if suffix not in (".npz", ".npy", ".pt", ".pth"):
        raise InputError(f"Inputs must be in a .npz, .npy or .pt file, not {path}.")
    try:
        with open(path, "rb") as file:
            if suffix in (".pt", ".pth"):
                data = torch.load(file, map_location="cpu", weights_only=True)
            else:
                data = np.load(file, allow_pickle=False)
                data = data if isinstance(data, np.ndarray) else dict(data)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'it is truncated'}.") from None
    except Exception as error:  # each format has its own ways to be broken
        pickled = isinstance(error, pickle.UnpicklingError) or "pickle" in str(error)
        what = (
            "holds more than plain tensors, or is damaged" if pickled else "is truncated or damaged"
        )
        raise InputError(f"{path} {what}, so it was not loaded.") from None
    if isinstance(data, Mapping):
        unnamed = list(data) == [f"arr_{position}" for position in range(len(data))]
        return list(data.values()) if unnamed else data
    return list(data) if isinstance(data, (list, tuple)) else [data]


def by_name(inputs: Inputs, names: Sequence[str]) -> dict[str, torch.Tensor]:
    data = inputs if isinstance(inputs, (Mapping, list, tuple)) else read(inputs)  # type: ignore[arg-type]
    if not isinstance(data, Mapping):
        if len(data) != len(names):
            raise InputError(f"Got {len(data)} inputs, but the model takes {_listed(names)}.")
        data = dict(zip(names, data))
    for name in data:
        if name not in names:
            raise InputError(f"The model has no input {name!r}: it takes {_listed(names)}.")
    if missing := [name for name in names if name not in data]:
        raise InputError(f"There is no value for {_listed(missing)}, which the model takes.")
    return {name: _as_tensor(name, data[name]) for name in names}


def checked(graph: Graph, inputs: Inputs) -> dict[str, torch.Tensor]:
    feeds = by_name(inputs, graph.inputs)
    bound: dict[str, int] = {}
    for name, tensor in feeds.items():
        dtype, dims = _declared(graph, name)
        fits = dims is None or len(dims) == tensor.dim()
        fits &= all(a == b for a, b in zip(dims or (), tensor.shape) if isinstance(a, int))
        if not fits or dtype != tensor.dtype:
            shape = "" if dims is None else f"[{', '.join(str(d) or '?' for d in dims)}]"
            wanted = str(dtype).removeprefix("torch.") + shape
            raise InputError(f"Input {name!r} must be {wanted}, not {describe(tensor)}.")
        for dim, size in zip(dims or (), tensor.shape):
            if isinstance(dim, str) and dim and bound.setdefault(dim, size) != size:
                raise InputError(
                    f"Size {dim!r} is {size} in input {name!r}, but {bound[dim]} before it."
                )
    return feeds


def generate(graph: Graph, seed: int, sizes: Sizes) -> dict[str, torch.Tensor]:
    """Random inputs. `sizes` gives a symbolic size its value, or an input its whole shape."""
    declared = {name: _declared(graph, name) for name in graph.inputs}
    symbols = {
        d: None for _, dims in declared.values() for d in dims or () if isinstance(d, str) and d
    }
    shapes: dict[str, list[int]] = {}
    bound: dict[str, int] = {}
    for key, value in sizes.items():
        numbers = [value] if isinstance(value, int) else list(value)
        if any(number < 0 for number in numbers):
            raise InputError(f"Size {key!r} cannot be negative.")
        if key in symbols and len(numbers) == 1:
            bound[key] = numbers[0]
        elif key in declared:
            shapes[key] = numbers
            named = zip(declared[key][1] or (), numbers)
            bound = {dim: n for dim, n in named if isinstance(dim, str) and dim} | bound
        else:
            raise InputError(
                f"{key!r} is neither one of the model's sizes, {_listed(list(symbols))}, given one "
                f"number, nor one of its inputs, {_listed(graph.inputs)}."
            )
    generator = torch.Generator().manual_seed(seed % 2**63)
    feeds = {}
    for name, (dtype, dims) in declared.items():
        if name not in shapes and dims is None:
            raise InputError(f"The model does not say the rank of {name!r}: give its shape.")
        default = [d if isinstance(d, int) else bound.get(d, DEFAULT_SIZE) for d in dims or ()]
        feeds[name] = _draw(graph, name, shapes.get(name, default), dtype, generator)
    return checked(graph, feeds)


def _draw(
    graph: Graph, name: str, shape: list[int], dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    if "mask" in name.lower():  # a row that is masked throughout has no defined result
        return torch.ones(shape, dtype=dtype)
    # An integer is most often an index: within the tables that it reads, or else 0 or 1.
    guarded = {x.output[0] for x in graph.nodes if x.op_type == "Sub" and x.input[0] == name}
    rows = [
        graph.initializers[node.input[0]].dims[next((a.i for a in node.attribute), 0)]
        for node in graph.nodes
        if node.op_type == "Gather"
        and node.input[1] in (name, *guarded)
        and node.input[0] in graph.initializers
    ]
    limit = min(rows, default=256 if dtype == torch.uint8 else 2)
    return torch.randint(limit, shape, generator=generator).to(dtype)


def _declared(graph: Graph, name: str) -> tuple[torch.dtype, list[int | str] | None]:
    declared: onnx.TypeProto.Tensor = graph.declared[name].tensor_type
    if declared.elem_type not in TORCH_TYPES:
        raise InputError(f"Input {name!r} is not a numeric tensor, and only those can be fed.")
    dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in declared.shape.dim
    ]
    return TORCH_TYPES[declared.elem_type], dims if declared.HasField("shape") else None


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().to_dense()
    try:
        array = np.asarray(value)
        if array.dtype.name == "bfloat16":
            return torch.tensor(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"Input {name!r} is not a numeric tensor: {one_line(error)}.") from None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + " and others" * (len(names) > 8) or "none"
