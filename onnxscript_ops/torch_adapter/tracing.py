"""What is changed in PyTorch, for the moment, while `torch.export` captures a model."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator
from torch.export import Dim, _trace, dynamic_shapes
from torch.fx.experimental import proxy_tensor
from torch.onnx._internal.exporter import _flags

from onnxscript_ops.torch_adapter import recording, symbols
from onnxscript_ops.torch_adapter.fakes import SYMBOLS, pytree, size_oblivious
from onnxscript_ops.torch_adapter.frames import deciding_frame
from onnxscript_ops.torch_adapter.patches import patch
from onnxscript_ops.torch_adapter.shape_kernels import shape_kernels
from onnxscript_ops.torch_adapter.shortcuts import shortcuts
from onnxscript_ops.torch_adapter.sizes import CONSTANT_SIZES, empty_axes, exclusive_or

#: In the `meta` of a program's module: all that it assumes is among its nodes, or in this list.
SELF_CONTAINED = "onnxscript_ops_self_contained"


class FixedAxis(Exception):
    """The model holds for one size of an axis that was to be dynamic."""

    def __init__(self, source: str, axis: int, size: int, place: tuple[str, int] | None) -> None:
        super().__init__(f"axis {axis} of {source} is fixed at {size}")
        self.source, self.axis, self.size, self.place = source, axis, size, place


def named_axis(name: str) -> Any:
    """`Dim.DYNAMIC` with a name. A `Dim(name)` would have to equal all others of that name."""
    hint = copy.copy(Dim.DYNAMIC)
    vars(hint)["label"] = name
    return hint


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The settings under which `torch.export` captures a model for ONNX."""
    with (
        size_oblivious(),
        empty_axes(),
        exclusive_or(),
        in_onnx_export(),
        innermost_source_lines(),
        shape_kernels(),
        shortcuts(),
        quiet_failures(),
    ):
        yield


@contextlib.contextmanager
def self_contained(this: recording.Recording) -> Iterator[None]:
    """Inside `capturing`, for one non-strict capture."""
    with (
        recording.recording(this),
        no_solving_of_guards(this),
        assignments_left_to_us(),
        nested_bodies_kept(),
    ):
        yield


@patch("Models ask `torch.onnx.is_in_onnx_export`, which only the stock exporter sets.")
def in_onnx_export() -> Iterator[None]:
    with mock.patch.object(_flags, "_is_onnx_exporting", True):
        yield


@patch("PyTorch gives a node only the frames that are named `forward`, and slowly.")
def innermost_source_lines() -> Iterator[None]:
    tracer = proxy_tensor._ModuleStackTracer
    create_node = tracer.create_node

    def with_source(self: Any, *args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(self, *args, **kwargs)
        if node.op == "call_function":
            frame = deciding_frame(outside_torch=True)
            code = frame.f_code
            place = f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}\n'
            node.meta.setdefault("stack_trace", place)
        if (this := recording.active()) is not None:
            this.vet(node)
        return node

    with (
        mock.patch.object(tracer, "create_node", with_source),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
    ):
        yield


@patch("A failed capture logs tracebacks, and prints the graph so far.")
def quiet_failures() -> Iterator[None]:
    def is_worth_showing(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING  # the user has asked for those

    logs = [logging.getLogger(name) for name in _TALKATIVE]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_trace, "print", lambda *_, **__: None, create=True))
        for log in logs:
            log.addFilter(is_worth_showing)
            stack.callback(log.removeFilter, is_worth_showing)
        yield


@contextlib.contextmanager
def quiet_dynamo() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


_TALKATIVE = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)


@patch("PyTorch would add assertions for what its kernels assumed, and refuse a Dim as too wide.")
def no_solving_of_guards(this: recording.Recording) -> Iterator[None]:
    make_inputs = _trace.make_fake_inputs

    def note_axes(model: Any, args: Any, kwargs: Any, shapes: Any, **options: Any) -> Any:
        made = make_inputs(model, args, kwargs, shapes, **options)
        named = dynamic_shapes._combine_args(model, *made[1:3])
        if shapes:
            by_name = shapes if isinstance(shapes, dict) else dict(zip(named, shapes))
            note = functools.partial(_note_axes, made[0].shape_env)
            dynamic_shapes._tree_map_with_path(note, named, by_name)
        return made

    def check_axes(fake_mode: Any, gm: torch.fx.GraphModule, **unused: Any) -> None:
        for node in gm.graph.find_nodes(op="get_attr"):  # left by regions that were discarded
            if not node.users:
                gm.graph.erase_node(node)
        if any(body._modules for body in gm.children()):  # PyTorch fails to wrap those in no_grad
            for node in gm.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
                gm.graph.erase_node(node)
        env = fake_mode.shape_env
        for symbol, (source, axis) in symbols.required_axes(env).items():
            if symbols.is_settled(env, formula := env.replace(symbol)):
                size = int(env.bound_sympy(formula).lower)
                raise FixedAxis(source, axis, size, this.ledger.fixed.get(symbol))

    def finish(module: torch.fx.GraphModule, signature: Any) -> Any:
        for node in reversed(module.graph.nodes):
            if isinstance(node.meta.get("val"), SYMBOLS) and node.op == "call_function":
                if not node.users:
                    module.graph.erase_node(node)
        module.recompile()
        return module, signature

    with (
        mock.patch.object(_trace, "make_fake_inputs", note_axes),
        mock.patch.object(_trace, "produce_guards_and_solve_constraints", check_axes),
        mock.patch.object(_trace, "apply_runtime_assertion_pass", finish),
    ):
        yield


def _note_axes(env: Any, path: Any, x: Any, axes: Any) -> None:
    if not isinstance(x, torch.Tensor) or not axes:
        return
    for axis, dim in axes.items() if isinstance(axes, dict) else enumerate(axes):
        if isinstance(dim, Dim) or getattr(dim, "type", None) is Dim.DYNAMIC.type:
            if isinstance(size := x.shape[axis], torch.SymInt):
                symbols.required_axes(env)[size.node._expr] = pytree.keystr(path), axis
                if hasattr(dim, "label"):
                    symbols.axis_names(env)[size.node._expr] = dim.label


@patch("PyTorch turns an assignment to a buffer into a write, which an output may then show.")
def assignments_left_to_us() -> Iterator[None]:
    with (
        mock.patch.object(_trace, "register_buffer_assignment_hook", lambda *_: None),
        mock.patch.object(_trace, "_detect_attribute_assignment", contextlib.nullcontext),
    ):
        yield


@patch("Inside a body, PyTorch drops a branch or a loop that only writes or checks.")
def nested_bodies_kept() -> Iterator[None]:
    is_impure = torch.fx.Node.is_impure

    def is_kept(node: torch.fx.Node, *args: Any, **kwargs: Any) -> bool:
        has_bodies = isinstance(node.target, HigherOrderOperator)
        return has_bodies or CONSTANT_SIZES in node.meta or is_impure(node, *args, **kwargs)

    with mock.patch.object(torch.fx.Node, "is_impure", is_kept):
        yield


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, which hides its signature and its names."""
    if not isinstance(model, torch._dynamo.OptimizedModule):
        return model
    return model if model._forward_hooks or model._forward_pre_hooks else model._orig_mod
