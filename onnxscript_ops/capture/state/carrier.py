"""Makes a model a pure function: it takes its state by keyword, and returns the next one too."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from onnxscript_ops.capture.control_flow import Site
from onnxscript_ops.capture.state import writes
from onnxscript_ops.capture.state.attributes import (
    Attribute,
    as_tensor,
    attributes,
    contents,
    copied,
    layout,
    refilled,
)
from onnxscript_ops.torch_compat import Args, trees

KEYWORD = "carried_state"


@dataclasses.dataclass
class Variable:
    """A tensor or a number of the state."""

    example: Tensor
    is_number: bool = False
    dynamic: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Held:
    """The state in one attribute."""

    #: What the attribute holds before the first call, and a value like those of later calls.
    first: Any
    like: Any
    variables: dict[trees.Path, Variable] = dataclasses.field(default_factory=dict)

    @property
    def starts_unset(self) -> bool:
        """Whether the attribute starts as None, or as another value unlike its later ones."""
        return self.like is not self.first


class State:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.held: dict[Attribute, Held] = {}
        #: Whether an empty tensor stands for a variable that is unset.
        self.tells_first_call = False
        #: Each attribute that the last capture changed, with its contents before and after.
        self.changes: dict[Attribute, tuple[writes.Contents, writes.Contents, Any]] = {}
        #: What each attribute held before the first trace, and whether all state has been found.
        self.originals, self.is_settled = dict(attributes(model)), False
        self._given: dict[str, Tensor] = {}
        self._next: dict[str, Tensor] = {}

    @property
    def variables(self) -> dict[str, Variable]:
        pairs = self.held.items()
        return {a.path_of(keys): x for a, held in pairs for keys, x in held.variables.items()}

    @property
    def _marker(self) -> tuple[str, int] | None:
        """The variable, and its axis, whose size of 0 means the first call."""
        unset = self._unset()
        return next(iter(unset.items())) if unset and self.tells_first_call else None

    def _unset(self) -> dict[str, int]:
        return {
            attribute.path_of(keys): min(variable.dynamic, default=0)
            for attribute, held in self.held.items()
            for keys, variable in held.variables.items()
            if held.starts_unset
        }

    def examples(self) -> dict[str, Tensor]:
        return self._outward({name: x.example for name, x in self.variables.items()})

    def dynamic_axes(self) -> dict[str, set[int]]:
        unset = self._unset() if self._marker else {}
        pairs = self.variables.items()
        return {name: x.dynamic | ({unset[name]} if name in unset else set()) for name, x in pairs}

    def initial(self) -> dict[str, Tensor]:
        values = {name: x.detach().clone() for name, x in self.examples().items()}
        return values | {name: values[name].narrow(at, 0, 0) for name, at in self._unset().items()}

    def current(self) -> dict[str, Tensor]:
        """The state that the model holds now, by name."""
        values: dict[str, Tensor] = {}
        for attribute, held in self.held.items():
            now = contents(attribute.get())
            values |= {attribute.path_of(keys): as_tensor(now[keys]) for keys in held.variables}
        return self._outward(values)

    def _outward(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state as the graph has it. An unset scalar gets an axis, so that it can be empty."""
        unset = self._unset() if self._marker else {}
        return {name: x[None] if name in unset and not x.ndim else x for name, x in values.items()}

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Have the model take its state as `KEYWORD`, and return `(output, next state)`."""
        forward = self.model.forward

        def take(module: torch.nn.Module, args: Args, kwargs: dict[str, Any]) -> Any:
            self._given = kwargs[KEYWORD]
            return args, {name: x for name, x in kwargs.items() if name != KEYWORD}

        def carrying(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(self._call, functools.partial(forward, *args, **kwargs))
            is_first = self._marker and self._given[self._marker[0]].shape[self._marker[1]] == 0
            site = Site(__file__, 0)
            output, self._next = site.branch(is_first, lambda: call(True), lambda: call(False))
            return output

        signature = inspect.signature(forward)
        parameters = [*signature.parameters.values()]
        parameters.append(inspect.Parameter(KEYWORD, inspect.Parameter.KEYWORD_ONLY))
        parameters.sort(key=lambda parameter: parameter.kind)
        carrying.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        with (
            mock.patch.object(self.model, "forward", carrying),
            self.model.register_forward_pre_hook(take, prepend=True, with_kwargs=True),
            self.model.register_forward_hook(lambda module, args, output: (output, self._next)),
        ):
            yield

    def _call(self, forward: Callable[[], Any], is_first: bool) -> tuple[Any, dict[str, Tensor]]:
        originals = {attribute: attribute.get() for attribute in self.held}
        try:
            self._load(is_first)
            before = writes.snapshot(self.model, contents)
            output = forward()
            self._note(before, writes.snapshot(self.model, contents))
            return output, self.current() if self._keeps_its_layout() else {}
        finally:
            for attribute, value in originals.items():
                attribute.set(value)

    def load(self, initial: dict[str, Tensor]) -> None:
        """Put the model in its initial state."""
        self._given = initial
        self._load(is_first=True)

    def _load(self, is_first: bool) -> None:
        copies: dict[int, Any] = {}  # two attributes may hold one object
        for attribute, held in self.held.items():
            if is_first and held.starts_unset:
                value = copied(held.first)
            else:
                given = {keys: self._inward(attribute, keys) for keys in held.variables}
                value = refilled(held.like, given)
            is_shared = not isinstance(held.like, int | float | tuple) and not held.starts_unset
            attribute.set(copies.setdefault(id(held.like), value) if is_shared else value)

    def _inward(self, attribute: Attribute, keys: trees.Path) -> Any:
        variable, x = self.held[attribute].variables[keys], self._given[attribute.path_of(keys)]
        if self.held[attribute].starts_unset and self._marker and not variable.dynamic:
            sizes = variable.example.shape  # the axis that may be empty is static again
            x = x.index_select(0, torch.arange(sizes[0], device=x.device)) if sizes else x[0]
        return x.item() if variable.is_number else x.clone()

    def _note(self, before: Any, after: Any) -> None:
        pairs = {a: (before.get(a, {}), after.get(a, {})) for a in {**before, **after}}
        changed = (a for a, pair in pairs.items() if writes.changed(*pair))
        self.changes = {a: (*pairs[a], copied(a.get())) for a in changed}

    def _keeps_its_layout(self) -> bool:
        return all(
            layout(contents(attribute.get())) == layout(contents(held.like))
            for attribute, held in self.held.items()
        )
