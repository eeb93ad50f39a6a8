"""`aten`: our translations, for other translations to call."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import onnxscript.tensor
import torch

from onnxscript_ops import targets, torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.exporter import evaluation, table
from onnxscript_ops.graph import Tensor, context, dtypes
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.importer import foreign, scripts
from onnxscript_ops.importer.replay import Replay
from onnxscript_ops.lowering import lower
from onnxscript_ops.registry import declarations
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.torch_compat import direct_calls, pytree
from onnxscript_ops.translation import custom, direct

_DOMAIN = "onnxscript_ops.aten"
_calls = itertools.count()


class Operator(onnxscript.values.Op):
    """An overload, or an operator whose overload is chosen by the arguments."""

    def __init__(self, name: str) -> None:
        super().__init__(aten, name)
        packet, _, overload = name.partition(".")
        self._opoverload: Any = getattr(torch.ops.aten, packet)  # as `implements` finds it
        if overload:
            self._opoverload = getattr(self._opoverload, overload)

    def __getattr__(self, overload: str) -> Operator:
        if overload.startswith("_") or "." in self.name:
            raise AttributeError(overload)
        return Operator(f"{self.name}.{overload}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        op, recorder = self._opoverload, onnxscript.evaluator.default()
        if isinstance(recorder, scripts.Evaluator):
            return direct.call(op, args, kwargs)
        if (bridge := custom.bridge.get()) is not None and bridge.recorder is recorder:
            with scripts.recording(context.current()):
                results = direct.call(op, *map_leaves(bridge.as_ours, (args, kwargs)))
                return pytree.tree_map(bridge.as_stock, results)
        if hasattr(recorder, "nodes"):
            return _inside_the_stock_exporter(recorder, op, args, kwargs)
        return _at_once(op, args, kwargs)

    def __repr__(self) -> str:
        return f"{_DOMAIN}.{self.name}"


class _Aten(onnxscript.values.Opset):
    """Our translation of each ATen operator, as in `aten.glu(x, dim)` or `aten.add.Tensor(x, y)`.

    In a translation it records nodes: under `implements`, in a `@script` function, and in the
    `custom_translation_table` of either exporter. On tensors or arrays it runs at once.
    """

    def __getattr__(self, name: str) -> Operator:  # type: ignore[override]
        return Operator(name)


aten = _Aten(_DOMAIN, 1)
foreign.OUR_DOMAINS[_DOMAIN] = lambda name, *args, **kwargs: direct.call(
    Operator(name)._opoverload, args, kwargs
)


def _at_once(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator now.

    The results are of the kind given: PyTorch's, NumPy's or onnxscript's.
    """
    given = {type(x) for x in leaves((args, kwargs))}

    def as_torch(x: Any) -> Any:
        x = x.value if isinstance(x, onnxscript.tensor.Tensor) else x
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    args, kwargs = map_leaves(as_torch, (args, kwargs))
    op = direct_calls.overload_for(operator, args, kwargs)
    with declarations.only_our_own(op):
        results = evaluation.evaluate(op, *args, **kwargs)
    if onnxscript.tensor.Tensor in given:
        wrap = onnxscript.tensor.Tensor
        return pytree.tree_map_only(torch.Tensor, lambda x: wrap(x.numpy()), results)
    is_numpy = np.ndarray in given and not any(issubclass(kind, torch.Tensor) for kind in given)
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, results) if is_numpy else results


class _Borrowed(dict[ir.Value, Any]):
    """Maps each of the stock exporter's values to a tensor of ours, which is made on demand."""

    def __init__(self) -> None:
        self.originals: dict[ir.Value, ir.Value] = {}
        self._sizes: dict[Any, Any] = {}

    def __missing__(self, value: ir.Value) -> Any:
        if value.dtype is None or value.shape is None:
            raise Refusal(
                "", "it takes a value of unknown type", "set that value's dtype and shape"
            )
        shape = [n if isinstance(n, int) else self._sizes.get(n.value) for n in value.shape]
        twin = self[value] = self.twin(value, dtypes.FROM_ONNX[value.dtype], shape)
        names = (getattr(n, "value", None) for n in value.shape)
        self._sizes.update({name: size for name, size in zip(names, twin.shape) if name})
        return twin

    def twin(self, value: ir.Value, dtype: torch.dtype, shape: Any) -> Tensor:
        twin = context.current().wrap(ir.Value(), dtype, shape)
        self.originals[twin.ir] = value
        return twin


def _inside_the_stock_exporter(recorder: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target = table.for_stock(targets.DEFAULT_TARGET)
    builder = Builder(targets.checked_opset(target, recorder.opset.version))
    borrowed = _Borrowed()
    scope = collections.ChainMap({}, borrowed)
    replay = Replay({}, scripts.definitions(recorder.functions.values()))

    def ours(x: Any) -> Any:
        found = replay.find(x, scope) if isinstance(x, ir.Value) else x
        if isinstance(found, Tensor) and found.ir.producer():  # the stock exporter writes its node
            shape = [n if isinstance(n, int) else None for n in found.shape]
            return borrowed.twin(x, found.dtype, shape)
        return found

    with scripts.recording(builder):
        # The stock exporter gives a type only to the values of the captured program.
        untyped = (n for n in recorder.nodes if any(x.shape is None for x in n.outputs))
        replay.nodes(untyped, scope)
        results, structure = pytree.tree_flatten(direct.call(op, *map_leaves(ours, (args, kwargs))))
        graph = ir.Graph([], table.own_values(results, results), nodes=builder.nodes)
    lower(graph, builder, target)
    outputs, stem = list(graph.outputs), f"{op}.{next(_calls)}"
    recorder.nodes.extend(table.handed_over(graph, builder, borrowed.originals, stem))
    copies = [recorder.opset.Identity(torch_compat.stock_value(recorder, x)) for x in outputs]
    for copy, value in zip(copies, outputs):  # only the recorder's own values have operators
        copy.producer().replace_input_with(0, value)
        copy.type, copy.shape = value.type, value.shape
    return pytree.tree_unflatten(copies, structure)
