"""Runs a translation that was written for `torch.onnx.export`, under that exporter's contract."""

from __future__ import annotations

import collections
import contextvars
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript
import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Refusal
from onnxscript_ops.graph import Complex, Size, Tensor, dtypes
from onnxscript_ops.graph.context import current
from onnxscript_ops.importer import scripts
from onnxscript_ops.importer.foreign import Untyped
from onnxscript_ops.importer.replay import Replay, Scope
from onnxscript_ops.registry.calls import leaves, map_leaves
from onnxscript_ops.translation.conformance import MEND_THE_TRANSLATION, arriving, conform, leaving


class Bridge:
    """Converts between our values and those of the stock exporter's recorder."""

    def __init__(self) -> None:
        self.recorder = torch_compat.stock_recorder(current().opset)
        self._scope: Scope = collections.ChainMap()
        self._replayed = 0

    def as_stock(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return dtypes.to_onnx(x)
        if isinstance(x, torch.device | torch.memory_format | torch.layout):
            return str(x)
        if not isinstance(x, Tensor | Complex | Size):
            return x
        if isinstance(x, Tensor) and x.weak and x.is_float:
            x = x.to(torch.float32)
        tensor = leaving(x)
        tensor.annotate()
        value = torch_compat.stock_value(self.recorder, tensor.ir)
        self._scope[value] = tensor
        return value

    def as_ours(self, x: Any) -> Any:
        """A stock value as ours.

        The nodes recorded so far are imported, and are lowered as ours are.
        """
        nodes, self._replayed = self.recorder.nodes[self._replayed :], len(self.recorder.nodes)
        replay = Replay({}, scripts.definitions(self.recorder.functions.values()))
        replay.nodes(nodes, self._scope)
        return replay.find(x, self._scope) if isinstance(x, ir.Value) else x


bridge: contextvars.ContextVar[Bridge | None] = contextvars.ContextVar("bridge", default=None)


def _recorded(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    own = Bridge()
    args, kwargs = map_leaves(own.as_stock, (args, kwargs))
    token = bridge.set(own)
    try:
        with torch_compat.stock_recording(own.recorder):
            returned = function(*args, **kwargs)
    finally:
        bridge.reset(token)
    return map_leaves(own.as_ours, returned)


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
    kwargs = {name: -1 if name == "dtype" and x is None else x for name, x in kwargs.items()}
    run = scripts.call_script if isinstance(function, onnxscript.OnnxFunction) else _recorded
    results = (x for x in leaves(run(function, args, kwargs)) if x is not None)

    def result(like: Any) -> Any:
        if (value := next(results, None)) is None:
            raise Refusal("", "its translation gives too few results", MEND_THE_TRANSLATION)
        if isinstance(value, Untyped):
            return arriving(value.ir, like)
        is_packed = isinstance(like, torch.Tensor) and like.is_complex()
        return Complex.unpack(value) if is_packed else value

    return conform(map_leaves(result, fake), fake) if fake is not None else None
