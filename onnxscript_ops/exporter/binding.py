"""From the arguments of a call of the program to the inputs of its graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from onnxscript_ops.capture import state
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.exporter import settings
from onnxscript_ops.torch_compat import pytree, trees
from onnxscript_ops.translation import arguments

Call = tuple[tuple[object, ...], dict[str, object]]


class Binding:
    """Matches arguments with those of the capture, and rejects what the graph would ignore.

    `example` is the call that was captured, with its objects.
    """

    def __init__(self, captured: ExportedProgram, example: Call) -> None:
        specs = captured.graph_signature.input_specs
        given = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        self._structures = arguments.structures(captured)
        self._structures.pop(state.KEYWORD, None)
        leaves = {p: x for p, x in zip(arguments.paths(captured), given) if p[0] != state.KEYWORD}
        self._constants = {p: x.value for p, x in leaves.items() if isinstance(x, ConstantArgument)}
        self._inputs = [path for path in leaves if path not in self._constants]
        self._settings = settings.of_objects(self._by_name(*example))

    def inputs(
        self, args: tuple[object, ...], kwargs: dict[str, object], input_names: Sequence[str]
    ) -> list[object]:
        """The values of the graph's inputs. Keywords are the model's, or else `input_names`."""
        if not kwargs.keys() <= self._structures.keys() and kwargs.keys() <= set(input_names):
            return self._of_graph(args, kwargs, input_names)
        if not kwargs and len(args) >= len(self._inputs) and all(map(_is_input, args)):
            if len(args) != len(self._structures) or len(args) == len(self._inputs):
                if len(args) <= len(input_names):
                    return list(args)
        named = self._by_name(args, kwargs)
        for path, value in settings.of_objects(named).items():
            self._check_constant(path, value, self._settings.get(path, value))
        given: dict[trees.Path, object] = {}
        for name, value in objects.opened(named).items():
            if name in self._structures:
                given.update(self._matched((name,), self._structures[name], value))
            elif value is not None:
                raise self._misfit(f"takes no {_spelled([(name,)])}")
        if missing := [path for path in self._inputs if given.get(path) is None]:
            raise self._misfit(f"needs {_spelled(missing)}")
        for path in (path for path in given if path in self._constants):
            was = settings.frozen(self._constants[path])
            self._check_constant(path, settings.frozen(given[path]), was)
        return [given[path] for path in self._inputs]

    def _by_name(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[object, object]:
        unnamed: list[object] = [name for name in self._structures if name not in kwargs]
        unnamed += [f"argument {index}" for index in range(len(unnamed), len(args))]
        return dict([*zip(unnamed, args), *kwargs.items()])

    def _of_graph(
        self, args: Sequence[object], kwargs: Mapping[str, object], names: Sequence[str]
    ) -> list[object]:
        """The values of the graph's inputs, by their names. Weights come last, and are optional."""
        flat = [x for x in pytree.tree_leaves(objects.opened(args)) if x is not None]
        unnamed = [name for name in names if name not in kwargs]
        if len(flat) > len(unnamed):
            raise self._misfit(f"takes {len(names)} inputs, and got {len(flat) + len(kwargs)}")
        given = dict(zip(unnamed, flat)) | dict(kwargs)
        needed = names[: max(len(self._inputs), len(given))]
        if missing := [(name,) for name in needed if given.get(name) is None]:
            raise self._misfit(f"needs {_spelled(missing)}")
        return [given[name] for name in needed]

    def _matched(
        self, path: trees.Path, structure: pytree.TreeSpec, value: object
    ) -> Iterator[tuple[trees.Path, object]]:
        """The leaves of one argument, which must be nested as the example's was."""
        items, keys = trees.children(value), trees.keys(structure)
        if structure.is_leaf() and items is None:
            yield path, value
            return
        if structure.is_leaf() or items is None:
            kind = "a single value" if structure.is_leaf() else f"a {structure.type.__name__}"
            raise self._misfit(f"takes {kind} for {_spelled([path])}")
        if _are_positions(keys) != _are_positions(items) and len(keys) == len(items):
            if not (isinstance(value, Mapping) and structure.type is dict):
                items = dict(zip(keys, items.values()))  # such as a tuple for a named tuple
        if extra := [(*path, key) for key in items if key not in keys]:
            raise self._misfit(f"takes no {_spelled(extra)}")
        if missing := [(*path, key) for key in keys if key not in items]:
            raise self._misfit(f"needs {_spelled(missing)}")
        for key, branch in zip(keys, structure.children()):
            yield from self._matched((*path, key), branch, items[key])

    def _misfit(self, fault: str) -> TypeError:
        return TypeError(f"The program {fault}. Its inputs are {_spelled(self._inputs)}.")

    @staticmethod
    def _check_constant(path: trees.Path, now: str, was: str) -> None:
        if now != was:
            raise ValueError(
                f"{_spelled([path])} is a constant of the graph, which was exported with "
                f"{was:.200}: pass it as a tensor when you export, if it is to vary."
            )


def _is_input(x: object) -> bool:
    return isinstance(x, torch.Tensor | int | float) or hasattr(x, "__array__")


def _are_positions(keys: Iterable[object]) -> bool:
    return all(isinstance(key, int) for key in keys)


def _spelled(paths: Iterable[trees.Path]) -> str:
    return ", ".join(f"`{'.'.join(map(str, path))}`" for path in paths)
