"""A TorchScript graph as a Python function with source, so that its control flow can be kept."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import keyword
import linecache
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onnxscript_ops.capture.control_flow import sources
from onnxscript_ops.capture.overrides import packed, script_builtins
from onnxscript_ops.torch_compat import on_real_tensors, torchscript

_UNBOUNDED = 2**63 - 1
#: `torch.jit.trace` computes with sizes as tensors. These forms keep them Python numbers.
_ON_SIZES = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floor_divide": "//",
    "remainder": "%",
    "div": "//",
}


def as_python(compiled: Any) -> Callable[..., Any]:
    """The function, or the unbound method, that does what a compiled one does."""
    writer = _Writer()
    with on_real_tensors():
        name = writer.function(compiled.name, compiled.schema, compiled.inlined_graph)
    source = "".join(writer.lines)
    file = f"<TorchScript {name} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = len(source), None, writer.lines, file
    exec(compile(source, file, "exec"), writer.scope)
    return sources.as_rewritten(writer.scope[name])


def _identifier(name: str) -> str:
    """A name from an archive as a plain identifier, which is safe to put in the source."""
    name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name


def _constant(value: Any) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else None


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"__name__": "torchscript", "_script": script_builtins}
        self._depth = 0
        #: Values that are tensors to TorchScript, and Python's numbers here.
        self._sizes: set[int] = set()

    def function(self, name: str, schema: Any, graph: Any) -> str:
        names = [_identifier(argument.name) for argument in schema.arguments]
        parameters = [
            f"{name}={self._literal(x.default_value)}" if x.has_default_value() else name
            for name, x in zip(names, schema.arguments)
        ]
        name = "scripted_" + _identifier(name)
        with self._suite(f"def {name}({', '.join(parameters)})"):
            self._assign(list(graph.inputs()), names)
            (result,) = self._block(graph)
            self._write(f"return {result}")
        return name

    def _write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line + "\n")

    @contextlib.contextmanager
    def _suite(self, header: str) -> Iterator[None]:
        self._write(f"{header}:")
        self._depth, start = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == start:
            self._write("pass")
        self._depth -= 1

    def _literal(self, x: object) -> str:
        if x is None or type(x) in (bool, int, str):
            return f"({x!r})" if type(x) is int and x < 0 else repr(x)
        if type(x) is list:
            return f"[{', '.join(map(self._literal, x))}]"
        self.scope[name := f"_constant{len(self.scope)}"] = x
        return name

    def _name(self, value: Any) -> str:
        if value.node().kind() == "prim::Constant" and value.type().kind() != "ListType":
            return self._literal(value.toIValue())
        return f"_{value.unique()}"

    def _operand(self, value: Any) -> str:
        name = self._name(value)
        return f"_script.as_tensor({name})" if value.unique() in self._sizes else name

    def _assign(self, targets: Sequence[Any], expressions: Sequence[str]) -> None:
        if targets:
            self._write(f"{', '.join(map(self._name, targets))} = {', '.join(expressions)}")

    def _block(self, block: Any) -> list[str]:
        for node in block.nodes():
            inputs, outputs = list(node.inputs()), list(node.outputs())
            if node.kind() == "prim::If":
                for header, side in zip((f"if {self._name(inputs[0])}", "else"), node.blocks()):
                    with self._suite(header):
                        self._assign(outputs, self._block(side))
            elif node.kind() == "prim::Loop":
                self._loop(inputs, next(node.blocks()), outputs)
            elif node.kind() == "prim::Constant":
                if outputs[0].type().kind() == "ListType":  # one list, which may be written to
                    self._assign(outputs, [self._literal(outputs[0].toIValue())])
            elif node.kind() == "prim::RaiseException":
                self._write(f"raise RuntimeError({self._name(inputs[0])})")
            elif not outputs:
                self._write(self._expression(node, inputs))
            elif outputs[1:] or node.kind() in ("prim::ListUnpack", "prim::TupleUnpack"):
                names = "".join(f"{self._name(x)}, " for x in outputs)
                self._write(f"{names}= {self._expression(node, inputs)}")
            else:
                self._assign(outputs, [self._expression(node, inputs)])
        return [self._operand(x) for x in block.outputs()]

    def _loop(self, inputs: list[Any], body: Any, outputs: list[Any]) -> None:
        count, starts, *initial = inputs
        step, *carried = body.inputs()
        index, going = self._name(step), f"_going{step.unique()}"
        self._assign(carried, [self._operand(x) for x in initial])
        if _constant(starts) is True and _constant(next(body.outputs())) is True:
            with self._suite(f"for {index} in range({self._name(count)})"):
                self._assign(carried, self._block(body)[1:])
        else:
            self._write(f"{index}, {going} = 0, {self._name(starts)}")
            limit = "" if _constant(count) == _UNBOUNDED else f" and {index} < {self._name(count)}"
            with self._suite(f"while {going}{limit}"):
                again, *results = self._block(body)
                self._write(f"{going} = {again}")
                self._assign(carried, results)
                self._write(f"{index} = {index} + 1")
        self._assign(outputs, [self._name(x) for x in carried])

    def _expression(self, node: torch.Node, inputs: list[Any]) -> str:
        kind = node.kind()
        if (on_sizes := self._on_sizes(node, inputs)) is not None:
            return on_sizes
        given = [self._operand(x) for x in inputs]
        if (structural := self._structural(node, given)) is not None:
            return structural
        op, takes_tensors = torchscript.operator_of(node)
        if template := script_builtins.template(kind, len(given), takes_tensors):
            return template.format(*given, all=", ".join(given))
        if op is None or (op._schema.is_mutable and not _is_tensor(inputs[0])):
            raise NotImplementedError(f"TorchScript's {kind} has no counterpart in Python")
        for index, argument in enumerate(op._schema.arguments):
            if argument.kwarg_only:
                given[index] = f"{_identifier(argument.name)}={given[index]}"
        self.scope[name := "_" + _identifier(str(op))] = packed.OPERATORS.get(op, op)
        return f"{name}({', '.join(given)})"

    def _on_sizes(self, node: torch.Node, inputs: list[Any]) -> str | None:
        name = node.kind().split("::")[1]
        if name == "NumToTensor" and inputs[0].type().kind() == "IntType":
            self._sizes.add(node.output().unique())
            return self._name(inputs[0])
        if not inputs or inputs[0].unique() not in self._sizes:
            return None
        if name in ("Int", "IntImplicit", "ScalarImplicit"):
            return self._name(inputs[0])
        if name not in _ON_SIZES or [_constant(x) for x in inputs[2:]] not in ([], [1], ["floor"]):
            return None
        other = _constant(inputs[1])
        if isinstance(other, torch.Tensor) and other.ndim == 0:
            other = other.item()
        is_size = inputs[1].unique() in self._sizes
        if not (is_size or type(other) is int) or (name == "div" and not inputs[2:]):
            return None
        self._sizes.add(node.output().unique())
        second = self._name(inputs[1]) if is_size else self._literal(other)
        return f"{self._name(inputs[0])} {_ON_SIZES[name]} {second}"

    def _structural(self, node: Any, given: list[str]) -> str | None:
        """Source for a node that has attributes of its own, or that builds a container."""
        listed = "".join(f"{x}, " for x in given)
        match node.kind().removeprefix("prim::"):
            case "GetAttr":
                return f"getattr({given[0]}, {node.s('name')!r})"
            case "SetAttr":
                return f"setattr({given[0]}, {node.s('name')!r}, {given[1]})"
            case "CallMethod":
                return f"getattr({given[0]}, {node.s('name')!r})({', '.join(given[1:])})"
            case "CreateObject":
                return f"{self._literal(types.SimpleNamespace)}()"
            case "PythonOp":
                tensors, others = iter(given), map(self._literal, node.scalar_args())
                mixed = (next(tensors if how == "d" else others) for how in node.cconv())
                return f"{self._literal(torchscript.python_function(node))}({', '.join(mixed)})"
            case "ListConstruct":
                return f"[{listed}]"
            case "DictConstruct":
                return f"{{{', '.join(map(': '.join, zip(given[::2], given[1::2])))}}}"
            case "TupleConstruct":
                if fields := torchscript.fields(node.output().type()):
                    return f"{self._literal(collections.namedtuple('Fields', fields))}({listed})"
                return f"({listed})"
            case "ConstantChunk":
                return f"{given[0]}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "isinstance":
                kinds = [kind.kind() for kind in node.tys("types")]
                return f"_script.is_instance({given[0]}, {self._literal(kinds)})"
            case "Enter" | "Exit" if "grad_mode" in str(next(node.inputs()).type()):
                return "None"
        return None


def _is_tensor(value: Any) -> bool:
    return value.type().kind() == "TensorType"
