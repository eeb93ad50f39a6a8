"""The edges of the graph as the user asks for them: examples, names and dynamic axes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from onnxscript_ops import capture
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import naming
from onnxscript_ops.torch_adapter import pytree


class Signature:
    """The arguments of `export` that describe inputs and outputs."""

    def __init__(
        self,
        args: Any,
        kwargs: dict[str, Any] | None,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        dynamic_shapes: Any,
        dynamic_axes: Mapping[str, Any] | None,
    ) -> None:
        args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
        if not kwargs and args and isinstance(args[-1], dict):  # as torch.onnx.export reads it
            args, kwargs = args[:-1], args[-1]
        for label, names in (("input_names", input_names), ("output_names", output_names)):
            if isinstance(names, str) or not all(isinstance(n, str) and n for n in names or ()):
                raise ExportError(f"{label} must be a list of names, not {names!r}.")
        self.args, self.kwargs = args, dict(kwargs or {})
        self.input_names, self.output_names = list(input_names or ()), list(output_names or ())
        self.dynamic_shapes, self.dynamic_axes = dynamic_shapes, dynamic_axes or {}
        self._axis_names: list[dict[int, str]] = []

    def capture(self, model: Any) -> ExportedProgram:
        if isinstance(model, ExportedProgram):
            return model
        module = capture.as_module(model)
        if module.training and any(map(_depends_on_mode, module.modules())):
            warnings.warn(
                "The model is exported in training mode, with dropout and batch statistics. "
                "For inference, call model.eval() first.",
                stacklevel=3,
            )
        if self.dynamic_axes:
            self.dynamic_shapes = _shapes_from_axes(
                module,
                self.args,
                self.kwargs,
                self.dynamic_axes,
                self.input_names,
                self.output_names,
            )
        program = capture.capture(module, self.args, self.kwargs, self.dynamic_shapes)
        if self.dynamic_shapes:
            parameters = inspect.signature(module.forward)
            self._axis_names = _axis_names(parameters, self.args, self.kwargs, self.dynamic_shapes)
        return program

    def examples(self, program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.args or self.kwargs or not program.example_inputs:
            return self.args, self.kwargs
        return program.example_inputs

    def name(self, graph: ir.Graph, program: ExportedProgram) -> None:
        specs = program.graph_signature.input_specs
        placeholders = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
        if self.dynamic_shapes and not self._axis_names:  # it names the axes of a captured program
            parameters = inspect.signature(program.module().forward)
            self._axis_names = _axis_names(parameters, *self.examples(program), self.dynamic_shapes)
        by_placeholder = dict(zip(placeholders, self._axis_names))
        wanted: dict[ir.Value, Any] = {x: by_placeholder.get(str(x.name), {}) for x in graph.inputs}
        naming.name_everything(graph, self.input_names, self.output_names)

        edges = {x.name: x for x in (*graph.inputs, *graph.outputs)}
        for name, axes in self.dynamic_axes.items():
            if name not in edges:
                raise ExportError(f"dynamic_axes names {name!r}, which is no input or output.")
            wanted[edges[name]] = (
                axes if isinstance(axes, Mapping) else dict.fromkeys(axes or (), "")
            )
        names: dict[str, str] = {}
        for value, axes in wanted.items():
            for axis, label in axes.items():
                size = value.shape[axis]  # type: ignore[index]
                if isinstance(size, int) and value.is_graph_input():
                    raise ExportError(
                        f"Axis {axis} of {value.name!r} is to be dynamic, but the program fixes it "
                        f"at {size}: capture it with that axis dynamic, or leave the axis out."
                    )
                if label and not isinstance(size, int):
                    kept = names.setdefault(str(size.value), label)
                    if kept != label and value.is_graph_input():
                        warnings.warn(
                            f"Axis {axis} of {value.name!r} is named {kept!r} and not {label!r}, "
                            "because the model needs the two to be equal.",
                            stacklevel=3,
                        )
        if names:
            naming.rename_axes(graph, names)


def _depends_on_mode(module: torch.nn.Module) -> bool:
    return any(word in type(module).__name__ for word in ("Dropout", "BatchNorm", "RReLU"))


def _shapes_from_axes(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_axes: Mapping[str, Any],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> Any:
    """`dynamic_axes`, which goes by the names of graph inputs, as `dynamic_shapes`."""
    signature = inspect.signature(model.forward)
    bound = signature.bind(*args, **kwargs).arguments
    names, unused = iter(input_names), set(dynamic_axes) - set(output_names)

    def axes(path: Any, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return None
        steps = (
            getattr(step, "key", getattr(step, "idx", getattr(step, "name", ""))) for step in path
        )
        name = next(names, "_".join(map(str, steps)))
        unused.discard(name)
        given = dynamic_axes.get(name) or {}
        given = given if isinstance(given, Mapping) else dict.fromkeys(given, Dim.DYNAMIC)
        if not all(isinstance(axis, int) and -x.ndim <= axis < x.ndim for axis in given):
            raise ExportError(
                f"dynamic_axes[{name!r}] has {list(given)}, but that input has {x.ndim} axes."
            )
        return {axis % x.ndim: size for axis, size in given.items()} or None

    shapes = pytree.tree_map_with_path(axes, dict(bound))
    if unused:
        raise ExportError(
            f"dynamic_axes names {sorted(unused)}, which are not in input_names or output_names."
        )
    return shapes


def _axis_names(
    signature: inspect.Signature, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any
) -> list[dict[int, str]]:
    """For each flattened input, in the order of `(args, kwargs)`, the names given to its axes."""
    if not isinstance(dynamic_shapes, dict | tuple | list):
        return []
    leaves, structure = pytree.tree_flatten((args, kwargs))
    numbered = pytree.tree_unflatten(range(len(leaves)), structure)
    bound = signature.bind(*numbered[0], **numbered[1]).arguments
    specs = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(bound, dynamic_shapes))
    names: list[dict[int, str]] = [{} for _ in leaves]

    def visit(tree: Any, spec: Any) -> None:
        if spec is None:
            return
        if isinstance(tree, int):
            by_axis = (
                spec.items()
                if isinstance(spec, dict)
                else enumerate(spec)
                if isinstance(spec, list | tuple)
                else ()
            )
            labels = {
                axis: x if isinstance(x, str) else getattr(x, "__name__", "") for axis, x in by_axis
            }
            names[tree] = {axis: label for axis, label in labels.items() if label}
        elif isinstance(tree, dict) and isinstance(spec, dict):
            for key, branch in tree.items():
                visit(branch, spec.get(key))
        else:
            for pair in zip(_children(tree), _children(spec)):
                visit(*pair)

    for name, tree in bound.items():
        is_kwargs = signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        visit(tree, specs.get(name, specs if is_kwargs else None))
    return names


def _children(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree, is_leaf=lambda x: x is not tree)
