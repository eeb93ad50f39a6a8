"""A model's attributes, and the tensors and numbers that they hold."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.torch_compat import pytree, trees

#: Stands for an attribute that the model has not set yet.
MISSING: Any = type("Missing", (), {})()
#: A recurrent network lists its own weights again under such names, on each call.
LISTED_WEIGHTS = "_flat_weight"
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_DATA = (torch.Tensor, int, float, *torch_compat.SYMBOLS)


class Attribute(NamedTuple):
    module: torch.nn.Module
    name: str
    path: str

    def _holder(self) -> dict[str, Any]:
        registries: Any = self.module._parameters, self.module._buffers
        return next((held for held in registries if self.name in held), vars(self.module))

    def get(self) -> Any:
        return self._holder().get(self.name, MISSING)

    def set(self, value: object) -> None:
        if value is MISSING:
            self._holder().pop(self.name, None)
        else:
            self._holder()[self.name] = value

    def path_of(self, keys: trees.Path) -> str:
        return ".".join([self.path, *map(str, keys)])


def attributes(model: torch.nn.Module) -> Iterator[tuple[Attribute, Any]]:
    for prefix, module in model.named_modules():
        for name, value in {**module._parameters, **module._buffers, **vars(module)}.items():
            if name not in _OF_EVERY_MODULE and not name.startswith(LISTED_WEIGHTS):
                yield Attribute(module, name, f"{prefix}.{name}" if prefix else name), value


def contents(value: object) -> dict[trees.Path, Any]:
    """The tensors and numbers in a value, by their keys."""
    leaves = trees.leaves_by_path(objects.opened(value))
    return {keys: x for keys, x in leaves.items() if isinstance(x, _DATA)}


def refilled(value: object, new: dict[trees.Path, Any]) -> Any:
    """A copy of a value's containers and objects, with other tensors and numbers in them."""
    leaves, structure = pytree.tree_flatten(objects.opened(value))
    leaves = [new.get(keys, x) for keys, x in zip(trees.paths(structure), leaves)]
    return objects.closed(value, pytree.tree_unflatten(leaves, structure))


def copied(value: object) -> Any:
    """A deep copy of a value that shares its tensors and numbers."""
    shared = (MISSING, *contents(value).values())
    return copy.deepcopy(value, {id(x): x for x in shared})


def number_type(x: object) -> torch.dtype | None:
    """The dtype in which a number is carried, or None for a tensor."""
    if isinstance(x, torch.Tensor):
        return None
    if isinstance(x, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(x, int | torch.SymInt) else torch.float64


def as_tensor(x: Any) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=number_type(x))


def layout(held: dict[trees.Path, Any]) -> dict[trees.Path, Any]:
    """The dtype and rank of each leaf, which an input of a graph cannot vary."""
    return {keys: number_type(x) or (x.dtype, x.ndim) for keys, x in held.items()}
