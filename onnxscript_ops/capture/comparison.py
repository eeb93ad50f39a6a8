"""Compares a captured program, run by PyTorch, with the model's own run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from onnxscript_ops.capture import failures
from onnxscript_ops.capture.effects import journal
from onnxscript_ops.capture.reference import SEED, Reference, kept, uncompiled
from onnxscript_ops.capture.tracer import session
from onnxscript_ops.torch_compat import Args, Keywords, OpOverload, is_traced, symbols
from onnxscript_ops.torch_compat.fakes import shares_storage, written_storages

#: Overrides compute with other operators, and so round differently. All else is equal to the last
#: bit.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
SECOND_CALL = "in the second call, "
Observer = Callable[[torch.fx.Node, object], None]


class _Interpreter(torch.fx.Interpreter):
    """Runs branches and loops as Python would: PyTorch's own operators let no body write."""

    def __init__(self, module: torch.fx.GraphModule, observe: Observer | None) -> None:
        super().__init__(module)
        self.extra_traceback, self._observe = False, observe
        self._is_written = bool(written_storages(module))

    def run_node(self, node: torch.fx.Node) -> Any:
        try:
            value = super().run_node(node)
        except Exception as error:
            vars(error).setdefault("node", node)
            raise
        if self._is_written and isinstance(value, torch.Tensor):
            value = _as_traced(node, value)
        if self._observe is not None:
            self._observe(node, value)
        return value

    def call_function(self, target: Any, args: Args, kwargs: Keywords) -> Any:
        if target is torch.ops.higher_order.cond:
            return _Interpreter(args[1] if args[0] else args[2], self._observe).run(*args[3])
        if target is torch.ops.higher_order.while_loop:
            proceeds, body = (_Interpreter(module, self._observe) for module in args[:2])
            carried, outer = args[2:4]
            while proceeds.run(*carried, *outer):
                carried = body.run(*carried, *outer)
            return carried
        return target(*args, **kwargs)


def _as_traced(node: torch.fx.Node, x: torch.Tensor) -> torch.Tensor:
    """A new tensor with the strides that it had in the trace.

    They decide whether a reshape is a view, and so what a write changes in the graph.
    """
    is_call = isinstance(node.target, OpOverload) and not node.target._schema.returns[0].alias_info
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized)
    fake: Any = node.meta.get("val")
    if not (is_call and is_dense and is_traced(fake)):
        return x
    shape, strides = ([*map(symbols.example, each)] for each in (fake.shape, fake.stride()))
    if shape != [*x.shape] or None in strides or 0 in strides or strides == [*x.stride()]:
        return x
    if any(shares_storage(fake, source.meta.get("val")) for source in node.all_input_nodes):
        return x
    return x.new_empty_strided(x.shape, cast(list[int], strides)).copy_(x)


def replay(
    program: ExportedProgram, inputs: Sequence[Any], observe: Observer | None = None
) -> list[Any]:
    """The program's results, by PyTorch's own kernels. Its writes are undone afterwards."""
    stored, given = {**program.state_dict, **program.constants}, iter(inputs)
    signature = program.graph_signature
    values = [
        next(given) if spec.kind == InputKind.USER_INPUT else stored[str(spec.target)]
        for spec in signature.input_specs
    ]
    with uncompiled(with_gradients=False), session.in_onnx_export(), journal.undone(values):
        torch.default_generator.manual_seed(SEED)
        results = _Interpreter(program.graph_module, observe).run(*values)
        pairs = zip(signature.output_specs, results)
        return [kept(x) for spec, x in pairs if spec.kind == OutputKind.USER_OUTPUT]


def difference(expected: Sequence[Any], actual: Sequence[Any]) -> tuple[int, str] | None:
    """The first result that differs by more than rounding, and how."""
    if len(expected) != len(actual):
        return 0, f"there are {len(actual)} results, and not {len(expected)}"
    differences = ((index, _differs(*pair)) for index, pair in enumerate(zip(expected, actual)))
    return next(((index, f"result {index} {how}") for index, how in differences if how), None)


def _differs(expected: Any, actual: Any) -> str | None:
    pair, numbers = (expected, actual), torch.Tensor | int | float | complex
    if not all(isinstance(x, numbers) for x in pair):
        is_same = type(expected) is type(actual) and (type(actual) is not str or expected == actual)
        return None if is_same else f"is {actual!r:.60}, and not {expected!r:.60}"
    a, b = (_dense(x) for x in pair)
    are_tensors = all(isinstance(x, torch.Tensor) for x in pair)
    if a.shape != b.shape or (are_tensors and a.dtype != b.dtype):
        return f"is {b.dtype}{list(b.shape)}, and not {a.dtype}{list(a.shape)}"
    if a.dtype == b.dtype and torch.equal(a, b):
        return None
    tolerance = max(_TOLERANCES.get(x.dtype.to_real(), 0.0) for x in (a, b))
    if tolerance:
        a, b = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (a, b))
        scale = a.abs().nan_to_num(0, 0, 0).square().mean().sqrt().item() if a.numel() else 0
        is_wrong = ~torch.isclose(b, a, tolerance, tolerance * scale, equal_nan=True)
    else:
        is_wrong = a != b
    if not is_wrong.any():
        return None
    return f"has {b[is_wrong][0].item():.6g} in the place of {a[is_wrong][0].item():.6g}"


def _dense(x: object) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
    x = x.dequantize() if x.is_quantized else x.values() if x.is_nested else x.to_dense()
    if x.dtype == torch.complex32:  # few kernels take these, or the floats of one byte
        return x.to(torch.complex64)
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x


def mismatch(
    program: ExportedProgram, reference: Reference, inputs: list[Any], carried: list[Any]
) -> tuple[str, tuple[str, int] | None] | None:
    """How the program differs from the real calls, and on which line. `carried` is its state."""
    for number, expected in enumerate(reference.calls if carried else reference.calls[:1]):
        if expected and isinstance(expected[0], BaseException):
            break  # the model cannot be called twice on the example
        try:
            results = replay(program, [*inputs, *carried])
        except Exception as error:
            said = f"the program raises {failures.summary(error)}"
            return said, failures.line_of(getattr(error, "node", None))
        count = len(results) - len(carried)
        results, carried = results[:count], results[count:]
        if (found := difference(expected, results)) is not None:
            sources: Any = program.graph.output_node().args[0]
            place = failures.line_of(sources[found[0]] if sources else None)
            return SECOND_CALL * bool(number) + found[1], place
    return None
