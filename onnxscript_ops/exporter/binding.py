"""From the arguments of a call of the program to the inputs of its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from onnxscript_ops.capture import state
from onnxscript_ops.capture.adapters import objects
from onnxscript_ops.torch_adapter import trees


class Binding:
    """Matches arguments with those of the capture: by name and key, or else by position."""

    def __init__(self, captured: ExportedProgram) -> None:
        specs = captured.graph_signature.input_specs
        arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        call: Any = captured.module_call_graph[0].signature
        positional, named = call.in_spec.children()
        names = (call.forward_arg_names or range(positional.num_children))[
            : positional.num_children
        ]
        self._names = [*names, *(key for key in trees.keys(named) if key != state.KEYWORD)]
        branches = zip(self._names, [*positional.children(), *named.children()])
        paths = [(name, *path) for name, branch in branches for path in trees.paths(branch)]
        self._arguments = dict(zip(paths, arguments))
        self._inputs = [
            p for p, x in self._arguments.items() if not isinstance(x, ConstantArgument)
        ]

    def inputs(self, args: Any, kwargs: dict[str, Any], input_names: Sequence[Any]) -> list[Any]:
        """The values of the graph's inputs. Keywords are the model's, or else `input_names`."""
        args, kwargs = objects.opened((args, kwargs))
        if not set(kwargs) <= set(self._names) and set(kwargs) <= set(input_names):
            flat = iter(trees.leaves_by_path(args).values())
            found = [kwargs[name] if name in kwargs else next(flat, None) for name in input_names]
            return [x for x in found if x is not None]
        unnamed = [name for name in self._names if name not in kwargs]
        unnamed += [f"argument {index}" for index in range(len(unnamed), len(args))]
        given = trees.leaves_by_path({**dict(zip(unnamed, args)), **kwargs})
        unknown = [p for p, x in given.items() if p not in self._arguments and x is not None]
        missing = [path for path in self._inputs if given.get(path) is None]
        if unknown or missing or (not kwargs and len(given) == len(self._inputs)):
            if not kwargs and not (_has_keys(given) and _has_keys(self._arguments)):
                if len(given) != len(self._arguments):  # they are the graph's inputs alone
                    return list(given.values())
                given = dict(zip(self._arguments, given.values()))
            elif unknown or missing:
                fault = f"takes no {_spelled(unknown)}" if unknown else f"needs {_spelled(missing)}"
                raise TypeError(f"The program {fault}. Its inputs are {_spelled(self._inputs)}.")
        for path, value in given.items():
            _check_constant(self._arguments.get(path), value)
        return [given[path] for path in self._inputs]


def _has_keys(leaves: dict[trees.Path, Any]) -> bool:
    return any(not isinstance(key, int) for path in leaves for key in path[1:])


def _spelled(paths: list[trees.Path]) -> str:
    return ", ".join(f"`{'.'.join(map(str, path))}`" for path in paths)


def _check_constant(argument: Any, value: Any) -> None:
    if isinstance(argument, ConstantArgument):
        if isinstance(value, torch.Tensor) or value != argument.value:
            raise ValueError(
                f"`{argument.name}` is a constant of the graph, which was exported with "
                f"{argument.value!r}: pass it as a tensor when you export, if it is to vary."
            )
