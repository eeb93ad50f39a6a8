"""The example inputs and their dynamic axes, as each trace is to take them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import Dim

from onnxscript_ops.capture import axes, modules, state
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.tracer import session
from onnxscript_ops.torch_compat import pytree, trees

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Example:
    def __init__(
        self, given: Arguments, shapes: Any = None, entries: list[Any] | None = None
    ) -> None:
        """Give the axes either as `shapes`, in torch.export's form, or as one entry a leaf."""
        self.given, self.shapes, self.entries = given, shapes, entries or []
        #: The inputs, with each object turned into a dict.
        self.opened: Arguments = _distinct(objects.opened(given))

    @contextlib.contextmanager
    def for_export(
        self, model: torch.nn.Module, carried: state.State | None
    ) -> Iterator[tuple[Any, ...]]:
        """Yields the arguments, the keywords and the dynamic shapes."""
        (args, kwargs), entries, shapes = self.opened, self.entries, self.shapes
        if carried is not None:
            entries = entries or [None] * len(pytree.tree_leaves(self.opened))
            dynamic = carried.dynamic_axes().values()
            entries = [*entries, *(dict.fromkeys(each, Dim.AUTO) or None for each in dynamic)]
            args, kwargs = _distinct((args, {**kwargs, state.KEYWORD: carried.examples()}))
        with modules.keywords_spelled_out(model, kwargs if shapes or entries else ()):
            if entries:
                parameters = inspect.signature(model.forward)
                shapes = axes.as_dynamic_shapes(parameters, args, kwargs, entries)
            yield args, kwargs, pytree.tree_map_only(str, session.named_axis, shapes)

    def make_dynamic(self, counters: set[trees.Path]) -> bool:
        """Make the counters of objects with dynamic axes dynamic too, such as a cache's length.

        Returns whether any was static.
        """
        entries = dict(zip(trees.leaves_by_path(self.opened), self.entries))
        dynamic = {path[:2] for path, entry in entries.items() if entry}
        fixed = [path for path in counters if path[:2] in dynamic and entries[path] is None]
        self.entries = list((entries | dict.fromkeys(fixed, Dim.DYNAMIC)).values())
        return bool(fixed)


def _distinct(inputs: Any) -> Any:
    """The inputs with repeated tensors cloned, which would otherwise be captured as one input."""
    seen: set[int] = set()

    def own(x: torch.Tensor) -> torch.Tensor:
        address = x.untyped_storage().data_ptr() if x.layout == torch.strided else id(x)
        repeated = address in seen
        seen.add(address)
        return x.detach().clone() if repeated else x

    copies = [own(x) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(inputs)]
    if all(a is b for a, b in zip(copies, pytree.tree_leaves(inputs))):
        return inputs
    return pytree.tree_unflatten(copies, pytree.tree_structure(inputs))
