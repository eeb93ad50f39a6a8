"""The edges of the graph as the user asks for them: examples, names and dynamic axes."""

from __future__ import annotations

import collections
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from onnxscript_ops import capture, errors
from onnxscript_ops.capture import axes, state
from onnxscript_ops.capture.overrides import objects
from onnxscript_ops.capture.state import lasting
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import naming
from onnxscript_ops.torch_compat import pytree, trees


class Signature:
    """The arguments of `export` that describe inputs and outputs."""

    def __init__(
        self,
        model: object,
        args: Any,
        kwargs: dict[str, Any] | None,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        dynamic_shapes: Any,
        dynamic_axes: Mapping[str, Any] | None,
        carries_state: bool | None = None,
    ) -> None:
        if isinstance(model, torch.onnx.ExportableModule) and not (
            isinstance(args, torch.Tensor) or args or kwargs
        ):
            args, kwargs = model.example_arguments()
            input_names = input_names or model.input_names()
            output_names = output_names or model.output_names()
            dynamic_shapes = dynamic_shapes or model.dynamic_shapes()
        args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
        if not kwargs and args and isinstance(args[-1], dict):  # as torch.onnx.export reads it
            args, kwargs = args[:-1], args[-1]
        self._by_keys = output_names == "keys"
        output_names = () if self._by_keys else output_names
        for label, names in (("input_names", input_names), ("output_names", output_names)):
            if isinstance(names, str) or not all(isinstance(n, str) and n for n in names or ()):
                raise ExportError(f"{label} must be a list of names, not {names!r}.")
        self.given = args, dict(kwargs or {})
        self.args, self.kwargs = objects.opened(self.given)
        self.input_names, self.output_names = list(input_names or ()), list(output_names or ())
        self.dynamic_shapes, self.dynamic_axes = dynamic_shapes, dynamic_axes or {}
        #: For each flattened input, its dynamic axes.
        self._entries: list[Any] = []
        self._carries_state = carries_state
        #: The state that the capture has found, with `state=True`.
        self.state: state.State | None = None

    def capture(
        self, model: Any, compare: bool, judge_of_loops: Callable[[ExportedProgram], bool] | None
    ) -> ExportedProgram:
        if isinstance(model, ExportedProgram):
            if self._carries_state:
                raise ExportError("state=True needs the module, and not its ExportedProgram.")
            if self._carries_state is None and (writes := lasting.written_state(model)):
                raise lasting.refusal_of_program(writes)
            return model
        module = capture.as_module(model)
        if module.training and any(map(_depends_on_mode, module.modules())):
            errors.warn(
                "The model is exported in training mode, with dropout and batch statistics. "
                "For inference, call model.eval() first."
            )
        call = inspect.signature(module.forward), self.args, self.kwargs
        shapes = self.dynamic_shapes
        if self._carries_state and hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection
            shapes = shapes.dynamic_shapes(module, *call[1:])
        if self.dynamic_axes:
            self._entries = axes.from_names(*call[1:], self._leaf_names(*call), self.dynamic_axes)
        elif shapes and isinstance(shapes, dict | tuple | list):
            self._entries = axes.by_input(*call, shapes)

        example = capture.Example(self.given, self.dynamic_shapes, self._entries)
        captured = capture.capture(
            module,
            example,
            state=self._carries_state,
            compare=compare,
            judge_of_loops=judge_of_loops,
        )
        self._entries, self.state = example.entries, captured.state
        return captured.program

    def _leaf_names(self, *call: Any) -> list[str]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        given = self._lined_up(leaves, [isinstance(x, torch.Tensor) for x in leaves])
        names = [name or default for name, default in zip(given, axes.default_names(*call))]
        unknown = set(self.dynamic_axes) - {*names, *self.input_names, *self.output_names}
        if unknown and not self._by_keys:
            raise ExportError(
                f"dynamic_axes names {sorted(unknown)}, which are not in input_names or "
                "output_names."
            )
        return names

    def _lined_up(self, leaves: list[Any], is_input: list[bool]) -> list[str | None]:
        """Each leaf's name. Where there are more names than inputs, constants take theirs too."""
        choices = is_input, [x is not None for x in leaves], [True] * len(leaves)
        count = min(len(self.input_names), len(leaves))
        named = next(choice for choice in choices if sum(choice) >= count)
        if len(self.input_names) > len(leaves):  # the rest are for weights, and None had none
            named = choices[1]
        names = iter(self.input_names)
        return [next(names, None) if takes_one else None for takes_one in named]

    def register_objects(self) -> None:
        entries = dict(zip(trees.leaves_by_path((self.args, self.kwargs)), self._entries))
        objects.leave_registered(self.given, lambda path: entries.get(path) is not None)

    def examples(self, program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example inputs as the captured program takes them, with objects opened."""
        if self.args or self.kwargs or not program.example_inputs:
            return self.args, self.kwargs
        return program.example_inputs

    def name(self, graph: ir.Graph, program: ExportedProgram) -> None:
        specs = program.graph_signature.input_specs
        arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        carried = list(self.state.variables) if self.state else []
        del arguments[len(arguments) - len(carried) :]
        if isinstance(self.dynamic_shapes, dict | tuple | list) and not self._entries:
            if self.dynamic_shapes:  # it names the axes of a captured program
                call = inspect.signature(program.module().forward), *self.examples(program)
                self._entries = axes.by_input(*call, self.dynamic_shapes)
        entries = {argument.name: entry for argument, entry in zip(arguments, self._entries)}
        wanted: dict[ir.Value, Any] = {x: axes.labels(entries.get(x.name)) for x in graph.inputs}
        is_input = [not isinstance(argument, ConstantArgument) for argument in arguments]
        given = self._lined_up([getattr(x, "value", x) for x in arguments], is_input)
        if self._by_keys:
            _name_by_keys(graph, program, has_state=self.state is not None)
        input_names = [name for name, kept in zip(given, is_input) if name and kept]
        naming.name_everything(graph, input_names, self.output_names, carried)

        edges = {x.name: x for x in (*graph.inputs, *graph.outputs)}
        for name, named in self.dynamic_axes.items():
            if name in edges:
                wanted[edges[name]] = (
                    named if isinstance(named, Mapping) else dict.fromkeys(named or (), "")
                )
            elif name not in self.input_names:
                raise ExportError(f"dynamic_axes names {name!r}, which is no input or output.")
        names: dict[str, str] = {}
        for value, labels in wanted.items():
            for axis, label in labels.items():
                size = value.shape[axis]  # type: ignore[index]
                if isinstance(size, int) and value.is_graph_input():
                    raise ExportError(
                        f"Axis {axis} of {value.name!r} is to be dynamic, but the program fixes it "
                        f"at {size}: capture it with that axis dynamic, or leave the axis out."
                    )
                if label and not isinstance(size, int):
                    kept = names.setdefault(str(size.value), label)
                    if kept != label and value.is_graph_input():
                        errors.warn(
                            f"Axis {axis} of {value.name!r} is named {kept!r} and not {label!r}, "
                            "because the model needs the two to be equal."
                        )
        if names:
            naming.rename_axes(graph, names)


def _depends_on_mode(module: torch.nn.Module) -> bool:
    return any(word in type(module).__name__ for word in ("Dropout", "BatchNorm", "RReLU"))


def _name_by_keys(graph: ir.Graph, program: ExportedProgram, has_state: bool) -> None:
    """Name each output by the keys and fields on its path, if it has any."""
    specs = program.graph_signature.output_specs
    results = [spec.arg for spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    structure = program.call_spec.out_spec
    paths = trees.paths(structure.children()[0] if has_state else structure)
    is_kept = (not isinstance(getattr(x, "value", x), str | None) for x in results)
    paths = list(itertools.compress(paths, is_kept))
    short = [tuple(itertools.dropwhile(lambda key: isinstance(key, int), p)) for p in paths]
    counts = collections.Counter(short)
    for value, path, keys in zip(graph.outputs, paths, short):
        if keys:
            value.name = ".".join(map(str, keys if counts[keys] == 1 else path))
