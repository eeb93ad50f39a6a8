"""`dynamic_shapes` and `dynamic_axes`, as one entry for each flattened input, and back."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import Args, Keywords, pytree, trees


def by_input(signature: inspect.Signature, args: Args, kwargs: Keywords, shapes: Any) -> list[Any]:
    """What `dynamic_shapes` says of each leaf of `(args, kwargs)`."""
    leaves = pytree.tree_leaves((args, kwargs))
    bound = _numbered(signature, args, kwargs)
    entries: list[Any] = [None] * len(leaves)

    def spread(tree: Any, spec: Any, place: str) -> None:
        items = trees.children(tree)
        if spec is None or items == {}:
            return
        if items is None:
            entries[tree] = spec
            return
        tensors = [i for i in pytree.tree_leaves(tree) if isinstance(leaves[i], torch.Tensor)]
        if _is_axes(spec) and not (isinstance(tree, Mapping) and set(spec) <= set(items)):
            for index in tensors:
                entries[index] = {k: v for k, v in spec.items() if k < leaves[index].ndim} or None
        elif isinstance(spec, Mapping) and set(spec) <= set(items):
            for key, branch in spec.items():
                spread(items[key], branch, f"{place}[{key!r}]")
        elif isinstance(spec, list | tuple):
            flat = pytree.tree_leaves(spec, is_leaf=lambda x: isinstance(x, Mapping))
            # The spec may be a flat list of the container's tensors, as people write for a cache.
            fits = len(flat) == len(tensors) and all(x is None or _is_axes(x) for x in flat)
            if fits and (len(spec) != len(items) or None not in flat):
                for index, entry in zip(tensors, flat):
                    entries[index] = entry
            elif len(spec) == len(items):
                for (key, item), branch in zip(items.items(), spec):
                    spread(item, branch, f"{place}[{key!r}]")
            else:
                raise ExportError(f"{place} has {len(spec)} entries, for {list(items)}.")
        else:
            given = list(spec) if isinstance(spec, Mapping) else spec
            raise ExportError(f"{place} has {given}, but the inputs there are {list(items)}.")

    if isinstance(shapes, Mapping):
        shapes = _under_keywords(signature, bound, shapes)
    elif len(shapes) != len(bound) and len(shapes) == len(args) + len(kwargs):
        positional, named = _numbers(args, kwargs)  # one for each argument that *args collects
        bound = dict(enumerate([*positional, *named.values()]))
    spread(bound, shapes, "dynamic_shapes")
    return entries


def from_names(
    args: Args, kwargs: Keywords, names: Sequence[str | None], dynamic_axes: Mapping[str, Any]
) -> list[Any]:
    """What `dynamic_axes` says of each leaf of `(args, kwargs)`, which has the given name."""
    entries = []
    for x, name in zip(pytree.tree_leaves((args, kwargs)), names, strict=True):
        given = dynamic_axes.get(name or "") if isinstance(x, torch.Tensor) else None
        given = given if isinstance(given, Mapping) else dict.fromkeys(given or (), Dim.DYNAMIC)
        if not all(isinstance(axis, int) and -x.ndim <= axis < x.ndim for axis in given):
            raise ExportError(
                f"dynamic_axes[{name!r}] has {list(given)}, but that input has {x.ndim} axes."
            )
        entries.append({axis % x.ndim: size for axis, size in given.items()} or None)
    return entries


def as_dynamic_shapes(
    signature: inspect.Signature, args: Args, kwargs: Keywords, entries: list[Any]
) -> dict[str, Any]:
    """The entries, nested as torch.export wants them."""

    def nested(tree: Any) -> Any:
        if (items := trees.children(tree)) is None:
            return entries[tree]
        specs = list(map(nested, items.values()))
        return trees.with_children(tree, specs) if trees.is_builtin(tree) else specs

    return nested(_numbered(signature, args, kwargs))


def default_names(signature: inspect.Signature, args: Args, kwargs: Keywords) -> list[str]:
    """The default name of each leaf of `(args, kwargs)`: its argument's name and its keys."""
    paths = trees.leaves_by_path(_numbered(signature, args, kwargs))
    ordered = sorted(paths, key=paths.__getitem__)
    keywords = _var_keyword(signature)
    return ["_".join(map(str, path[path[0] == keywords :])) for path in ordered]


def labels(entry: Any) -> dict[int, str]:
    """The names that an entry gives to axes."""
    sizes = (trees.children(entry) or {}).items()
    names = {axis: x if isinstance(x, str) else getattr(x, "__name__", "") for axis, x in sizes}
    return {axis: name for axis, name in names.items() if name}


def _numbers(args: Args, kwargs: Keywords) -> Any:
    structure = pytree.tree_structure((args, kwargs))
    return pytree.tree_unflatten(range(structure.num_leaves), structure)


def _numbered(signature: inspect.Signature, args: Args, kwargs: Keywords) -> dict[Any, Any]:
    """The arguments by parameter name, with each leaf replaced by its position."""
    positional, named = _numbers(args, kwargs)
    try:
        return dict(signature.bind(*positional, **named).arguments)
    except TypeError as error:
        raise ExportError(f"The example inputs do not fit the model's forward: {error}.") from None


def _is_axes(spec: Any) -> bool:
    is_size = (int, str, Dim, type(Dim.DYNAMIC), type(None))
    return (
        isinstance(spec, Mapping)
        and bool(spec)
        and all(isinstance(k, int) and isinstance(v, is_size) for k, v in spec.items())
    )


def _var_keyword(signature: inspect.Signature) -> str | None:
    return next((p.name for p in signature.parameters.values() if p.kind == p.VAR_KEYWORD), None)


def _under_keywords(signature: inspect.Signature, bound: Any, shapes: Any) -> dict[str, Any]:
    """Move the entries for the keywords that `**kwargs` collects under that parameter."""
    name = _var_keyword(signature) or ""
    collected = {key: spec for key, spec in shapes.items() if key in bound.get(name, ())}
    rest = {key: spec for key, spec in shapes.items() if key not in collected}
    return {**rest, name: {**(rest.get(name) or {}), **collected}} if collected else rest
