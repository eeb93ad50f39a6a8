"""The stock exporter's own machinery, for translations that run in it or were written for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript
import torch
import torch.fx.experimental._config
from torch import _decomp
from torch.onnx._internal.exporter import _building, _registration, _tensors

from onnxscript_ops.torch_compat.fakes import OpOverload
from onnxscript_ops.torch_compat.frames import TORCH_FOLDER


def stock_operators() -> list[Any]:
    """The operators that the stock exporter translates, or decomposes by a table of PyTorch's."""
    from onnxscript._framework_apis.torch_2_9 import get_torchlib_ops

    names = dict.fromkeys(entry.qualified_name for entry in get_torchlib_ops())
    # Asked for torchvision's operators, the stock exporter imports it, or logs that it cannot.
    known = (name for name in names if "torchvision" in sys.modules or "torchvision" not in name)
    ops = (*map(_registration._get_overload, known), *_decomp.decomposition_table)
    return [op for op in ops if isinstance(op, OpOverload) and not op._schema.is_mutable]


def stock_node(op: Any) -> torch.fx.Node:
    """The FX node that the stock exporter is translating, which it does not pass to a table.

    It is the one call of `op` among the arguments, whatever their names, of PyTorch's nearest frame
    that has any.
    """
    frame: Any = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(TORCH_FOLDER):
            arguments = map(
                frame.f_locals.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            )
            nodes = {x for x in arguments if isinstance(x, torch.fx.Node) and x.target is op}
            if len(nodes) == 1:
                return nodes.pop()
        frame = frame.f_back
    raise RuntimeError(
        f"translation_table() cannot find the call of {op} that it is to translate. Pass the table "
        f"to torch.onnx.export, which calls its functions. If you did, PyTorch {torch.__version__} "
        "has changed how it calls them: use onnxscript_ops.export."
    )


def stock_recorder(opset: int) -> Any:
    """The evaluator that functions of a `custom_translation_table` are written for."""
    return _building.OpRecorder(getattr(onnxscript, f"opset{min(opset, 23)}"), {})  # type: ignore[abstract]


def stock_value(recorder: Any, like: ir.Value) -> ir.Value:
    return _tensors.SymbolicTensor(recorder.opset, like.name, like.shape, like.type)


@contextlib.contextmanager
def stock_recording(recorder: Any) -> Iterator[None]:
    from torch.onnx._internal.exporter import _core

    with (
        onnxscript.evaluator.default_as(recorder),
        mock.patch.object(_core, "current_tracer", recorder),
    ):
        yield
