"""Work that PyTorch's tracer repeats or does needlessly, and that a capture can do without."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode

from onnxscript_ops.capture.tracer.sizes import twin
from onnxscript_ops.torch_compat import Args, Keywords, symbols
from onnxscript_ops.torch_compat.fakes import OpOverload, fake_mode_of
from onnxscript_ops.torch_compat.patches import patch
from onnxscript_ops.torch_compat.private import (
    FakeTensor,
    FakeTensorMode,
    Max,
    Min,
    _lazy_graph_module,
    export_trace,
    fake_tensor,
    no_python_dispatcher,
)

_ARITHMETIC = "add sub mul int_floordiv eq ne lt le gt ge sym_max sym_min and_ or_".split()
_NESTING = "int_floordiv mod sym_max sym_min ceil floor trunc".split()
_LONGEST_FORMULA = 7
_TRIED_SIZES = (1, 64)
aten = torch.ops.aten
#: Views whose result sizes do not depend on what a kernel has assumed.
_PLAIN_VIEWS = {aten.view.default, aten.permute.default, aten.transpose.int}
_AT_AN_AXIS = {aten.select.int, aten.slice.Tensor, aten.unsqueeze.default}
_SPARED = {*_PLAIN_VIEWS, *_AT_AN_AXIS, aten.copy_.default}


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    with (
        short_formulas(),
        remembered_arithmetic(),
        proofs_not_sought(),
        no_memory_formats(),
        fewer_cache_entries(),
        remembered_views(),
        code_on_demand(),
        plain_bookkeeping(),
    ):
        yield


def _wrapping(names: list[str], wrap: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    methods = {f"_{name}": wrap(getattr(SymNode, f"_{name}")) for name in names}
    return mock.patch.multiple(SymNode, **methods)


@patch("sympy takes exponential time over nested max, min and ceil.", only_saves_time=True)
def short_formulas() -> Iterator[None]:
    def abbreviated(method: Callable[..., Any]) -> Callable[..., SymNode]:
        def abbreviating(*nodes: SymNode) -> SymNode:
            result = method(*nodes)
            if proxy_tensor.get_proxy_mode() or result.pytype is not int or _is_short(result.expr):
                return result
            alias = symbols.alias_of(result.shape_env, result.expr, result.hint)
            return symbols.with_formula(result, alias)

        return abbreviating

    with _wrapping(_NESTING, abbreviated):
        yield


def _is_short(formula: sympy.Basic) -> bool:
    parts = list(sympy.preorder_traversal(formula))
    return len(parts) <= _LONGEST_FORMULA and not any(isinstance(x, Max | Min) for x in parts[1:])


@patch("Every layer asks the same questions about the same sizes.", only_saves_time=True)
def remembered_arithmetic() -> Iterator[None]:
    def remembered(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        answers: dict[Any, Any] = {}

        def remembering(a: Any, b: Any) -> Any:
            # A traced operation must be recorded.
            if not isinstance(b, SymNode) or proxy_tensor.get_proxy_mode():
                return method(a, b)
            key = (a.expr, b.expr, a.hint, b.hint, a.pytype, b.pytype, id(a.shape_env))
            if (answer := answers.get(key)) is None:
                answer = answers[key] = method(a, b)
            return _copied(answer)

        return remembering

    with _wrapping(_ARITHMETIC, remembered):
        yield


def _copied(node: SymNode) -> SymNode:
    """A copy of a node that a tracer tells apart from it.

    Unlike `with_formula`, it keeps the caches.
    """
    copy = object.__new__(SymNode)
    vars(copy).update(vars(node))
    return copy


@patch("sympy seeks a proof of conditions that two examples refute.", only_saves_time=True)
def proofs_not_sought() -> Iterator[None]:
    infer = symbolic_shapes._static_eval_sym_bool

    @functools.cache
    def outcomes(condition: sympy.Basic) -> int:
        sizes = (dict.fromkeys(condition.free_symbols, sympy.Integer(n)) for n in _TRIED_SIZES)
        return len({condition.xreplace(each) for each in sizes})

    def inferred(condition: torch.SymBool) -> bool | None:
        formula, ranges = condition.node.expr, condition.node.shape_env.var_to_range
        if all(ranges.get(axis) == symbols.SIZE_RANGE for axis in formula.free_symbols):
            with contextlib.suppress(ArithmeticError, AssertionError, ValueError):
                if outcomes(formula) > 1:
                    return None
        return infer(condition)

    with mock.patch.object(symbolic_shapes, "_static_eval_sym_bool", inferred):
        yield


@patch("Neither `tensor_meta` nor a key of the cache needs a memory format.", only_saves_time=True)
def no_memory_formats() -> Iterator[None]:
    brief = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
    with (
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", brief),
        mock.patch.object(fake_tensor, "suggest_memory_format", lambda x: torch.contiguous_format),
    ):
        yield


@patch("Dynamic views and the steps of a kernel are sooner run than cached.", only_saves_time=True)
def fewer_cache_entries() -> Iterator[None]:
    cached, is_in_kernel = FakeTensorMode._cached_dispatch_impl, False

    def dispatch(mode: Any, op: Any, types: Sequence[type], args: Args, kwargs: Keywords) -> Any:
        nonlocal is_in_kernel
        if is_in_kernel or (getattr(op, "is_view", False) and _is_dynamic(args[0])):
            return mode._dispatch_impl(op, types, args, kwargs)
        is_in_kernel = isinstance(op, OpOverload)  # the body of a branch is a program, not a kernel
        try:
            return cached(mode, op, types, args, kwargs)
        finally:
            is_in_kernel = False

    with mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", dispatch):
        yield


@patch("Every layer splits and joins its heads in the same way.", only_saves_time=True)
def remembered_views() -> Iterator[None]:
    run, in_kernel = FakeTensorMode._dispatch_impl, fake_tensor.in_kernel_invocation_manager
    layouts: dict[Any, Any] = {}

    def dispatch(
        mode: FakeTensorMode, op: Any, types: Sequence[type], args: Args, kwargs: Keywords
    ) -> Any:
        if op not in _SPARED or kwargs or not _is_dynamic(x := args[0]):
            return run(mode, op, types, args, kwargs)
        if op is aten.copy_.default:
            fits = _is_dynamic(args[1]) and _formulas(x.shape) == _formulas(args[1].shape)
            return x if fits else run(mode, op, types, args, kwargs)
        key = op, mode, _formulas((_layout(x), args[1:]))
        if key not in layouts and (evident := _evident_view(op, *args)):
            layouts[key] = evident
        if key not in layouts and op not in _PLAIN_VIEWS:
            return run(mode, op, types, args, kwargs)
        if key not in layouts:
            view: Any = run(mode, op, types, args, kwargs)
            layouts[key] = _layout(view)
            return view
        shape, strides, offset = layouts[key]
        layout = [*map(twin, shape)], [*map(twin, strides)], twin(offset)
        with no_python_dispatcher(), in_kernel(mode):
            view = aten.as_strided.default(x, *layout)
        return FakeTensor(mode, view, x.device)

    with mock.patch.object(FakeTensorMode, "_dispatch_impl", dispatch):
        yield


def _evident_view(op: OpOverload, x: torch.Tensor, dim: Any = 0, *bounds: Any) -> Any:
    """The layout of a slice or an item of a fixed axis, or of a new axis. Otherwise None."""
    if op not in _AT_AN_AXIS or any(type(n) not in (int, type(None)) for n in (dim, *bounds)):
        return None
    shape, strides, offset = [*x.shape], [*x.stride()], x.storage_offset()
    rank = x.ndim + (op is aten.unsqueeze.default)
    if not -rank <= dim < rank:
        return None
    dim %= rank
    if op is aten.unsqueeze.default:
        strides.insert(dim, shape[dim] * strides[dim] if dim < x.ndim else 1)
        return [*shape[:dim], 1, *shape[dim:]], strides, offset
    if type(size := shape[dim]) is not int:
        return None
    if op is aten.select.int and -size <= bounds[0] < size:
        del shape[dim]
        return shape, strides, offset + bounds[0] % size * strides.pop(dim)
    kept = range(size)[slice(*(*bounds, None, None)[:3])]
    if op is aten.slice.Tensor and kept.step > 0:
        offset += kept.start * strides[dim]
        shape[dim], strides[dim] = len(kept), strides[dim] * kept.step
        return shape, strides, offset
    return None


def _is_dynamic(x: object) -> bool:
    return type(x) is FakeTensor and x._has_symbolic_sizes_strides and x.layout == torch.strided


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.storage_offset()


def _formulas(sizes: Any) -> Any:
    if isinstance(sizes, list | tuple):
        return tuple(map(_formulas, sizes))
    return sizes.node.expr if isinstance(sizes, torch.SymInt) else sizes


@patch("After each iteration PyTorch writes the graph as Python, for nobody.", only_saves_time=True)
def code_on_demand() -> Iterator[None]:
    with _lazy_graph_module._use_lazy_graph_module(True):
        yield


@patch("The tracer reads each size of each weight through all its modes.", only_saves_time=True)
def plain_bookkeeping() -> Iterator[None]:
    track, rebind = proxy_tensor.track_tensor_tree, export_trace._replace_unbacked_bindings

    def tracked(values: Any, *args: Any, **kwargs: Any) -> Any:
        are_plain = type(values) in (list, tuple) and all(type(x) is FakeTensor for x in values)
        with torch._C.DisableTorchFunction() if are_plain else contextlib.nullcontext():
            return track(values, *args, **kwargs)

    def rebound(module: torch.fx.GraphModule) -> None:
        env = fake_mode_of(module.graph).shape_env
        if env is None or not env.var_to_range.keys() <= env.backed_var_to_val.keys():
            rebind(module)

    with (
        mock.patch.object(proxy_tensor, "track_tensor_tree", tracked),
        mock.patch.object(export_trace, "_replace_unbacked_bindings", rebound),
    ):
        yield
