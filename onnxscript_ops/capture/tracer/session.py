"""What is changed in PyTorch, for the moment, while `torch.export` captures a model."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.export import Dim, _trace, dynamic_shapes
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnxscript_ops.capture.effects import events
from onnxscript_ops.capture.failures import FixedAxis
from onnxscript_ops.capture.tracer import interception, recording, vetting
from onnxscript_ops.capture.tracer.repeats import remembered_results
from onnxscript_ops.capture.tracer.shortcuts import shortcuts
from onnxscript_ops.capture.tracer.sizes import CONSTANT_SIZES, empty_axes, exclusive_or
from onnxscript_ops.torch_compat import Args, Keywords, symbols
from onnxscript_ops.torch_compat.fakes import SYMBOLS, pytree, size_oblivious
from onnxscript_ops.torch_compat.frames import deciding_frame
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import (
    HigherOrderOperator,
    _disable_current_modes,
    _flags,
    hop_utils,
)
from onnxscript_ops.torch_compat.releases import as_in_every_release
from onnxscript_ops.torch_compat.shape_kernels import shape_kernels

#: A key of the `meta` of a program's module, which says that the graph checks all that it assumes.
#: Its value lists the exceptions: the guards in the bodies of explicit control flow.
SELF_CONTAINED = "onnxscript_ops_self_contained"


_copies = itertools.count()


def named_axis(name: str) -> Any:
    """`Dim.DYNAMIC` with a name. A `Dim(name)` would have to equal all others of that name."""
    hint = copy.copy(Dim.DYNAMIC)
    vars(hint)["label"] = name
    return hint


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The settings under which `torch.export` captures a model for ONNX."""
    with (
        as_in_every_release(),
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
    """The patches for one non-strict capture. They are entered inside `capturing`."""
    with (
        remembered_results(this.ledger),
        interception.recording(this),
        interception.other_threads_noticed(this),
        no_solving_of_guards(this),
        assignments_left_to_us(),
        nested_bodies_kept(),
        modules_left_by_errors(),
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
        if (this := interception.active()) is not None:
            vetting.vet(this, node)
        return node

    with (
        mock.patch.object(tracer, "create_node", with_source),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
    ):
        yield


@patch("A failed capture logs tracebacks, and prints the graph so far.")
def quiet_failures() -> Iterator[None]:
    def is_worth_showing(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING  # lower levels show only if the user asked

    logs = [logging.getLogger(name) for name in _TALKATIVE]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_trace, "print", lambda *_, **__: None, create=True))
        for log in logs:
            log.addFilter(is_worth_showing)
            stack.callback(log.removeFilter, is_worth_showing)
        yield


_TALKATIVE = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)


@patch("PyTorch would add assertions for what its kernels assumed, and refuse a Dim as too wide.")
def no_solving_of_guards(this: recording.Recording) -> Iterator[None]:
    make_inputs = _trace.make_fake_inputs

    def note_axes(model: Any, args: Args, kwargs: Keywords, shapes: Any, **options: Any) -> Any:
        made = make_inputs(model, args, kwargs, shapes, **options)
        named = dynamic_shapes._combine_args(model, *made[1:3])
        if shapes:
            by_name = shapes if isinstance(shapes, dict) else dict(zip(named, shapes))
            note = functools.partial(_note_axes, made[0].shape_env)
            dynamic_shapes._tree_map_with_path(note, named, by_name)
        return made

    def check_axes(fake_mode: Any, gm: torch.fx.GraphModule, **unused: object) -> None:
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


def _note_axes(env: ShapeEnv, path: Any, x: object, axes: Any) -> None:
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


@patch("A module that raises stays on the tracer's stack, though its caller may go on.")
def modules_left_by_errors() -> Iterator[None]:
    call_module = torch.fx.Tracer.call_module

    def called(tracer: torch.fx.Tracer, *args: Any, **kwargs: Any) -> Any:
        depth = len(tracer.module_stack)
        try:
            return call_module(tracer, *args, **kwargs)
        finally:
            while len(tracer.module_stack) > depth:
                tracer.module_stack.popitem()

    with mock.patch.object(torch.fx.Tracer, "call_module", called):
        yield


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`'s wrapper, which hides its signature and its names."""
    if not isinstance(model, torch._dynamo.OptimizedModule):
        return model
    return model if model._forward_hooks or model._forward_pre_hooks else model._orig_mod


@patch(
    "`scan` runs only when it is compiled, and nothing is compiled while a real call is watched."
)
def compiled_scans() -> Iterator[None]:
    compiled = hop_utils._hop_compile_and_call

    def call(function: Callable[..., Any], *args: Any) -> Any:
        if "scan" not in function.__name__:
            return compiled(function, *args)
        with events.paused(), _disable_current_modes(), torch.compiler.set_stance("default"):
            return compiled(new_to_dynamo(function), *args)

    with mock.patch.object(hop_utils, "_hop_compile_and_call", call):
        yield


def new_to_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a function under a new name.

    Dynamo caches by code and name, and trying an earlier compilation would fix sizes.
    """
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    parts = function.__globals__, None, function.__defaults__, function.__closure__
    return types.FunctionType(code, *parts)
