"""The keys of a nested structure, read from its TreeSpec."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.utils import _pytree as pytree

Path = tuple[Any, ...]


def keys(spec: pytree.TreeSpec) -> list[Any]:
    """What a node calls its children: keys, fields, or else positions."""
    if spec.type is collections.namedtuple:
        return list(spec.context._fields)
    if spec.type is collections.defaultdict:
        return list(spec.context[1])
    if isinstance(spec.type, type) and isinstance(spec.context, list):
        if issubclass(spec.type, Mapping) and len(spec.context) == spec.num_children:
            return list(spec.context)
        if dataclasses.is_dataclass(spec.type) and spec.context[:1]:
            if isinstance(fields := spec.context[0], list) and len(fields) == spec.num_children:
                return fields
    return list(range(spec.num_children))


def paths(spec: pytree.TreeSpec) -> list[Path]:
    """The keys that lead to each leaf."""
    if spec.is_leaf():
        return [()]
    branches = zip(keys(spec), spec.children())
    return [(key, *path) for key, child in branches for path in paths(child)]


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    leaves, spec = pytree.tree_flatten(tree)
    return dict(zip(paths(spec), leaves))


def children(tree: Any) -> dict[Any, Any] | None:
    """A container's items by key, or None for a leaf."""
    if pytree.tree_is_leaf(tree):
        return None
    items, spec = pytree.tree_flatten(tree, is_leaf=lambda x: x is not tree)
    return dict(zip(keys(spec), items))


def with_children(tree: Any, items: list[Any]) -> Any:
    spec = pytree.tree_structure(tree, is_leaf=lambda x: x is not tree)
    return pytree.tree_unflatten(items, spec)


def is_builtin(tree: Any) -> bool:
    """Whether pytree knows the container itself. In `dynamic_shapes`, any other is a list."""
    return pytree._get_node_type(tree) in pytree.BUILTIN_TYPES


def register(kind: type, flatten: Any, unflatten: Any, name: str | None = None) -> None:
    def with_keys(x: Any) -> Any:
        items, context = flatten(x)
        return [(pytree.SequenceKey(index), item) for index, item in enumerate(items)], context

    pytree._private_register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def register_sequence(kind: type, plain: type) -> None:
    """Register a container that flattens to its items, and is rebuilt as a `plain` one."""
    name = f"onnxscript_ops.{kind.__name__}"
    register(kind, lambda x: (list(x), None), lambda items, context: plain(items), name)


def flattener(kind: type) -> Any:
    return getattr(pytree.SUPPORTED_NODES.get(kind), "flatten_fn", None)
