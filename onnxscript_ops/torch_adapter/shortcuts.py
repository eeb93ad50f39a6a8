"""Work that PyTorch's tracer repeats or does needlessly, and that a capture can do without."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import Max, Min

from onnxscript_ops.torch_adapter import symbols
from onnxscript_ops.torch_adapter.patches import patch

_ARITHMETIC = "add sub mul int_floordiv eq ne lt le gt ge sym_max sym_min and_ or_".split()
_NESTING = "int_floordiv mod sym_max sym_min ceil floor trunc".split()
_LONGEST_FORMULA = 7


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    with short_formulas(), remembered_arithmetic(), no_memory_formats(), uncached_symbolic_views():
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


def _is_short(formula: Any) -> bool:
    parts = list(sympy.preorder_traversal(formula))
    return len(parts) <= _LONGEST_FORMULA and not any(isinstance(x, Max | Min) for x in parts[1:])


@patch("Every layer asks the same questions about the same sizes.", only_saves_time=True)
def remembered_arithmetic() -> Iterator[None]:
    def remembered(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        answers: dict[Any, Any] = {}

        def remembering(a: Any, b: Any) -> Any:
            if not isinstance(b, SymNode) or proxy_tensor.get_proxy_mode():  # it is to be recorded
                return method(a, b)
            key = (a.expr, b.expr, a.hint, b.hint, a.pytype, b.pytype, id(a.shape_env))
            if key not in answers:
                answers[key] = method(a, b)
            return copy.copy(answers[key])  # a tracer tells nodes apart by identity

        return remembering

    with _wrapping(_ARITHMETIC, remembered):
        yield


@patch("A node's `tensor_meta` need not name a memory format.", only_saves_time=True)
def no_memory_formats() -> Iterator[None]:
    brief = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
    with mock.patch.object(proxy_tensor, "_extract_tensor_metadata", brief):
        yield


@patch("A view with dynamic sizes is sooner made than taken from the cache.", only_saves_time=True)
def uncached_symbolic_views() -> Iterator[None]:
    cached = FakeTensorMode._cached_dispatch_impl

    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if getattr(op, "is_view", False) and getattr(args[0], "_has_symbolic_sizes_strides", False):
            return mode._dispatch_impl(op, types, args, kwargs)
        return cached(mode, op, types, args, kwargs)

    with mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", dispatch):
        yield
