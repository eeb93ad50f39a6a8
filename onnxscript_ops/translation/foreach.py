"""`_foreach_*`: one operator, on each tensor of a list."""

from __future__ import annotations

import functools
from typing import Any

import torch

from onnxscript_ops.registry import aten
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.decomposition import decompose
from onnxscript_ops.translation.slots import paired


def applies(op: Any) -> bool:
    return getattr(op, "namespace", "") == "aten" and op.name().startswith("aten::_foreach_")


def call(translator: BaseTranslator, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
    function = functools.partial(_on_each, op.overloadpacket.__name__.removeprefix("_foreach_"))
    return paired(decompose(translator, op, args, kwargs, fake, function), fake)


def _powsum(x: torch.Tensor, ord: Any = 2, dtype: Any = None) -> torch.Tensor:
    return (x.to(dtype or x.dtype).abs() ** ord).sum()


#: The functions for which ATen has no operator of the same name and arguments.
_OTHERS: dict[str, Any] = {
    "copy": lambda x, source, non_blocking=False: x.clone().copy_(source),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": aten.linalg_vector_norm,
    "powsum": _powsum,
    "zero": torch.zeros_like,
}


def _element(x: Any, index: int) -> Any:
    return x[index] if isinstance(x, list | tuple) else x


def _on_each(name: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    plain = name.removesuffix("_")
    function = _OTHERS.get(plain) or getattr(aten, plain)
    if plain == "norm":
        args, kwargs = args[:2], {**dict(zip(["dtype"], args[2:])), **kwargs}
    if plain.startswith("addc") and args[3:]:
        args, kwargs = args[:3], {"value": args[3]}
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    targets = out or (args[0] if name != plain else None)
    results = []
    for index in range(count):
        given = [_element(x, index) for x in args]
        results.append(function(*given, **{key: _element(x, index) for key, x in kwargs.items()}))
        if targets is not None:
            targets[index].copy_(results[-1])
    return results if targets is None else None
