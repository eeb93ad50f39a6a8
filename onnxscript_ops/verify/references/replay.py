"""Running an ExportedProgram node by node: all of it, or a slice of it from recorded values."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from onnxscript_ops.verify.difference import describe
from onnxscript_ops.verify.errors import InputError
from onnxscript_ops.verify.references import regions

Hook = Callable[[Node, Any], Any]
_UNINITIALIZED = ("aten.empty", "aten.new_empty")


class Replay:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.program = program
        self.graph = regions.inlined(program.graph_module)
        self.nodes = {node.name: node for node in self.graph.nodes}
        signature = program.graph_signature
        placeholders = [node for node in self.graph.nodes if node.op == "placeholder"]
        stored = {**program.state_dict, **program.constants}
        self.inputs: list[Node] = []
        self.stored: dict[Node, Any] = {}
        self._parameters: set[Node] = set()
        for node, spec in zip(placeholders, signature.input_specs):
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            else:
                self.stored[node] = stored.get(spec.target)  # type: ignore[arg-type]
            if spec.kind == InputKind.PARAMETER:
                self._parameters.add(node)
        returned: Any = self.graph.output_node().args[0]
        results = zip(returned, signature.output_specs)
        self.outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        self.random: set[Node] = set()  # known after a run
        graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
        self._mutates = any(_written(node) for graph in graphs for node in graph.nodes)
        for node in self.graph.nodes:
            self._parameters.difference_update(_base(target) for target in _written(node))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One argument for each of `inputs`. Raises InputError if the program takes others."""
        spec = self.program.call_spec.in_spec
        try:
            flat = spec.flatten_up_to((tuple(args), dict(kwargs)))
        except (ValueError, TypeError, KeyError):
            traced_args, traced_kwargs = spec.unflatten([node.name for node in self.inputs])
            raise InputError(
                f"The arguments are not laid out as at export: args={traced_args}, "
                f"kwargs={traced_kwargs}."
            ) from None
        for node, value in zip(self.inputs, flat):
            _check_argument(node, value)
        return flat

    def run(self, arguments: Sequence[Any], hook: Hook | None = None) -> list[Any]:
        """The outputs. Arguments, buffers and the random generator are left as they were."""
        given = {**self.stored, **dict(zip(self.inputs, arguments))}
        calls = [node for node in self.nodes.values() if node.op not in ("placeholder", "output")]
        wanted = [node for node in self.outputs if isinstance(node, Node)]
        results = self.run_slice(calls, given, wanted, hook)
        return [results[node] if isinstance(node, Node) else node for node in self.outputs]

    def record(self, arguments: Sequence[Any]) -> dict[Node, Any]:
        """Each node's result as it was when made, before any in-place operator changed it."""
        recorded = {**self.stored, **dict(zip(self.inputs, arguments))}

        def keep(node: Node, result: Any) -> Any:
            recorded[node] = map_tensors(torch.clone, result) if self._mutates else result
            return result

        self.run(arguments, keep)
        return recorded

    def slice(self, targets: Iterable[Node], given: Callable[[Node], bool]) -> list[Node]:
        """The calls that lead to `targets`, back to the given nodes, in order."""
        found = {node for node in targets if node.op != "placeholder"}
        pending = list(found)
        while pending:
            for source in pending.pop().all_input_nodes:
                if source not in found and source.op != "placeholder" and not given(source):
                    found.add(source)
                    pending.append(source)
        return sorted(found)

    def run_slice(
        self, calls: list[Node], given: Mapping[Node, Any], wanted: list[Node], hook: Hook | None
    ) -> dict[Node, Any]:
        last_reader = {source: node for node in calls for source in node.all_input_nodes}
        kept = set(wanted)
        interpreter = torch.fx.Interpreter(self.program.graph_module, garbage_collect_values=False)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that every run draws the same numbers
            # Copies, as batch norm updates its statistics without its schema saying so.
            env = interpreter.env = {
                node: given[node]
                if node in self._parameters
                else map_tensors(torch.clone, given[node])
                for node in (last_reader.keys() | kept) - set(calls)
            }
            for node in calls:
                result = self._call(interpreter, node)
                env[node] = hook(node, result) if hook else result
                for source in node.all_input_nodes:
                    if last_reader[source] is node and source not in kept:
                        del env[source]
        return {node: env[node] for node in wanted}

    def _call(self, interpreter: torch.fx.Interpreter, node: Node) -> Any:
        # The tag is not enough: attention has it, and draws nothing without dropout.
        tags = getattr(node.target, "tags", [torch.Tag.nondeterministic_seeded])
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in tags else None
        autocast = node.meta.get(regions.AUTOCAST)
        with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
            result = interpreter.run_node(node)
        drew = before is not None and not torch.equal(before, torch.get_rng_state())
        if drew or str(node.target).startswith(_UNINITIALIZED):
            self.random.add(node)
        return result


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    if isinstance(result, (list, tuple)):
        return [map_tensors(function, item) for item in result]
    return function(result) if isinstance(result, torch.Tensor) else result


def is_alias(node: Node) -> bool:
    """Whether the result may share memory with the first argument."""
    schema = getattr(node.target, "_schema", None)
    aliases = schema is not None and any(result.alias_info for result in schema.returns)
    return aliases or node.target in (operator.getitem, regions.results_of_region)


def _base(node: Node) -> Node:
    while is_alias(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _written(node: Node) -> list[Node]:
    """The arguments that an in-place operator may write to."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    passed = dict(zip((argument.name for argument in schema.arguments), node.args)) | node.kwargs
    written: list[Node] = []
    for argument in schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            torch.fx.map_arg(passed.get(argument.name), written.append)
    return written


def _check_argument(node: Node, value: Any) -> None:
    traced = node.meta.get("val")
    if isinstance(traced, torch.Tensor):
        if not isinstance(value, torch.Tensor):
            raise InputError(f"Input {node.name} must be a tensor, not {type(value).__name__}.")
        sizes = zip(traced.shape, value.shape)
        fits = traced.dim() == value.dim() and all(a == b for a, b in sizes if isinstance(a, int))
        if not fits or traced.dtype != value.dtype:
            raise InputError(
                f"Input {node.name} must be {describe(traced)}, not {describe(value)}."
            )
    elif isinstance(traced, (bool, int, float, str)) and repr(traced) != repr(value):
        raise InputError(f"Input {node.name} was fixed to {traced!r} at export, not {value!r}.")
