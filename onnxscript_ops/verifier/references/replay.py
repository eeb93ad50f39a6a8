"""Running an ExportedProgram node by node: all of it, or a slice of it from recorded values."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from onnxscript_ops.verifier.difference import describe
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.references import regions

Hook = Callable[[Node, Any], Any]
_UNINITIALIZED = ("aten.empty", "aten.new_empty")
_ASSERTIONS = ("aten._assert", "aten.sym_constrain_range")
_HALVES = (torch.bfloat16, torch.float16)


class Replay:
    """Runs a program. Without `asserting` it skips the assertions, as a graph without them does."""

    def __init__(self, program: torch.export.ExportedProgram, asserting: bool = True) -> None:
        self.program, self._asserting = program, asserting
        self._autocast: torch.dtype | None = None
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

    @functools.cached_property
    def _traced(self) -> list[torch.Tensor]:
        values = (node.meta.get("val") for node in self.graph.nodes)
        return [x for x in values if isinstance(x, torch.Tensor)]

    @functools.cached_property
    def device(self) -> str:
        return next((x.device.type for x in self._traced if not (x.is_cpu or x.is_meta)), "cpu")

    @functools.cached_property
    def possible_autocasts(self) -> list[torch.dtype | None]:
        """The dtypes of a `torch.autocast` that may have been around the export. None is none."""
        dtypes = {x.dtype for x in self._traced if x.is_floating_point()}
        return [None, *(half for half in _HALVES if half in dtypes and len(dtypes) > 1)]

    def follow_autocast(self, arguments: Sequence[Any]) -> None:
        """Find the setting under which each node gives the dtype that it gave at export."""

        def same_dtype(node: Node, result: Any) -> Any:
            traced = node.meta.get("val")
            if isinstance(traced, torch.Tensor) and traced.dtype != result.dtype:
                raise TypeError
            return result

        for dtype in self.possible_autocasts if self.possible_autocasts[1:] else ():
            self._autocast = dtype
            with contextlib.suppress(Exception):
                self.run(arguments, same_dtype)
                return
        self._autocast = None

    def is_within_guards(self, arguments: Sequence[Any]) -> bool:
        """Whether the program was captured for such sizes, by PyTorch's own check. Slow."""
        args, kwargs = self.program.call_spec.in_spec.unflatten(map_tensors(torch.clone, arguments))
        module = self.program.module()
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        try:
            with self._settings():
                torch.func.functional_call(module, buffers, args, kwargs)
        except (AssertionError, RuntimeError):
            return False
        return True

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
        with self._settings():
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

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # so that every run draws the same numbers
            with autocasting(self.device, self._autocast):
                yield

    def _call(self, interpreter: torch.fx.Interpreter, node: Node) -> Any:
        if not self._asserting and str(node.target).startswith(_ASSERTIONS):
            return None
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


def autocasting(device: str, dtype: torch.dtype | None) -> torch.autocast:
    """The autocast context for a dtype. With None, it switches off one that the caller is in."""
    return torch.autocast(device, dtype, enabled=dtype is not None)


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
