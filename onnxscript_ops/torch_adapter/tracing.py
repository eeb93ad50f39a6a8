"""What is changed in PyTorch, for the moment, while `torch.export` captures a model."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true
from torch.onnx._internal.exporter import _flags

from onnxscript_ops.torch_adapter.fakes import size_oblivious
from onnxscript_ops.torch_adapter.shape_kernels import shape_kernels
from onnxscript_ops.torch_adapter.shortcuts import shortcuts

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_QUANTIZED_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "capture", "quantized")


@contextlib.contextmanager
def capturing() -> Iterator[set[tuple[str, int]]]:
    """The settings under which `torch.export` captures a model for ONNX.

    Yields the files and lines at which Python branched on a dynamic size.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(size_oblivious())
        stack.enter_context(mock.patch.object(_flags, "_is_onnx_exporting", True))
        stack.enter_context(_innermost_source_lines())
        stack.enter_context(shape_kernels())
        stack.enter_context(shortcuts())
        yield stack.enter_context(_branches_on_sizes())


@contextlib.contextmanager
def _innermost_source_lines() -> Iterator[None]:
    """Record the user's very line. PyTorch keeps only frames named `forward`, and slowly."""
    tracer = proxy_tensor._ModuleStackTracer
    create_node = tracer.create_node

    def with_source(self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(self, *args, **kwargs)
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(
            (TORCH_FOLDER, _QUANTIZED_FOLDER, "<frozen", "<eval_with_key")
        ):
            frame = frame.f_back
        if frame and node.op == "call_function":
            code = frame.f_code
            place = f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}\n'
            node.meta.setdefault("stack_trace", place)
        return node

    with (
        mock.patch.object(tracer, "create_node", with_source),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
    ):
        yield


@contextlib.contextmanager
def _branches_on_sizes() -> Iterator[set[tuple[str, int]]]:
    branches: set[tuple[str, int]] = set()
    decide = torch.SymBool.__bool__

    def noted(condition: torch.SymBool) -> bool:
        frame = sys._getframe(1)
        is_generated = "__name__" not in frame.f_globals and frame.f_code.co_name == "guard"
        if not frame.f_code.co_filename.startswith(TORCH_FOLDER) and not is_generated:
            if not (statically_known_true(condition) or statically_known_false(condition)):
                branches.add((frame.f_code.co_filename, frame.f_lineno))
        return decide(condition)

    # Or else PyTorch's errors would give this file as the user's.
    not_the_users = symbolic_shapes.uninteresting_files() | {__file__}
    with (
        mock.patch.object(torch.SymBool, "__bool__", noted),
        mock.patch.object(symbolic_shapes, "uninteresting_files", lambda: not_the_users),
    ):
        yield branches


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, which hides its signature and its names."""
    if not isinstance(model, torch._dynamo.OptimizedModule):
        return model
    return model if model._forward_hooks or model._forward_pre_hooks else model._orig_mod


def fits_its_examples(program: torch.export.ExportedProgram) -> bool:
    """Taking a dynamic size not to be 0 or 1, PyTorch may assume what the example disproves."""
    for node in program.graph.nodes:
        fake = node.meta.get("val")
        if node.op == "placeholder" and isinstance(fake, torch.Tensor):
            shape: Any = fake.shape
            for size in (size.node for size in shape if isinstance(size, torch.SymInt)):
                assumed = size.expr.xreplace(size.shape_env.backed_var_to_val)
                if size.hint is not None and assumed != size.hint:
                    return False
    return True


@contextlib.contextmanager
def small_sizes_fixed() -> Iterator[None]:
    """Inside `capturing`: an example size of 0 or 1 is static, as it is in `torch.export`."""
    with torch.fx.experimental._config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        yield


def is_constraint_violation(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.UserError)
